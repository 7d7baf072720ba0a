"""What the estimator `robust` sees of a sky. Stored networks depend on every number."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from hpcsim.bmode.checks import Checks
from hpcsim.bmode.emission import DUST_GHZ
from hpcsim.bmode.harmonics import LMIN, multipoles, spectrum
from hpcsim.bmode.ilc import average, bin_averages, bin_edges, combine, ilc_weights, moment_spectra
from hpcsim.bmode.mask import Mask
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.transforms import directions

EIGENVALUES = 10
SINGLE_MULTIPOLES = 7  # up to this ell, the summary holds each multipole
RECIPE_ILCS = 5  # the first ILCs, whose spectra reach the network multipole by multipole
THRESHOLDS = np.array([3.0, 1.0, 0.3])  # in foreground over noise power, for `deprojecting_weights`
LENSING_LEVEL = 2e-6  # µK²
_SEEN_OFF_PLANE = (0, 9)  # the binned ILC, and the middle one of those that deproject over all multipoles
_NOISE_PRIOR = 0.1  # the variance of a measured noise power over that of the true one about the table's


def _whitened(covariance: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return covariance / np.sqrt(noise[..., :, None] * noise[..., None, :])


def noise_factors(whitened: np.ndarray) -> np.ndarray:
    """Each channel's noise power over the table's, fitted in the half of channel space that is emptiest."""
    channels = whitened.shape[-1]
    values, vectors = np.linalg.eigh(whitened)
    values, vectors = values[..., : channels // 2, None], vectors[..., : channels // 2]
    normal = (vectors @ vectors.swapaxes(-1, -2)) ** 2 + _NOISE_PRIOR * np.eye(channels)
    return np.clip(1 + np.linalg.solve(normal, vectors**2 @ (values - 1))[..., 0], 0.3, None)


def deprojecting_weights(covariance: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Weights (..., threshold, channel) that remove in full each foreground above a threshold.

    Combinations that are free of the CMB serve as templates. An ILC subtracts too little of a noisy template,
    by the factor 1 - 1/eigenvalue, and what it leaves looks like r. These weights undo that, and pay in noise.
    """
    whitened, cmb = _whitened(covariance, noise), noise[..., None] ** -0.5
    length = np.linalg.norm(cmb, axis=-2, keepdims=True)
    cmb = cmb / length
    across = np.eye(noise.shape[-1]) - cmb @ cmb.swapaxes(-1, -2)
    values, templates = np.linalg.eigh(across @ whitened @ across)
    excess = np.maximum(values - 1, 0)[..., None]
    slopes = templates.swapaxes(-1, -2) @ (whitened @ cmb) * excess / (excess**2 + THRESHOLDS**2)
    return ((cmb - templates @ slopes) / length / np.sqrt(noise)[..., None]).swapaxes(-1, -2)


class Features:
    def __init__(self, observatory: Observatory) -> None:
        instrument, lmax, self._observatory = observatory.instrument, observatory.lmax, observatory
        ell, edges = multipoles(lmax), bin_edges(lmax, len(instrument))
        self._edges, self._noise = edges, observatory.noise.T
        self._dust = np.argmin(abs(instrument.frequency_ghz - DUST_GHZ))
        self._nulls = moment_spectra(instrument)
        self._bin_of_ell = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        # Weights fitted to few modes cancel part of the CMB by chance; those fitted to many leave more
        # foreground at low ell. So after the bins come three wide averages: low, all and high multipoles.
        wide = (2 * ell + 1) * np.array([(ell <= 20) / ell**0.5, np.ones(len(ell)), ell**2.0])
        self._averages = np.vstack([bin_averages(edges), wide / wide.sum(axis=1, keepdims=True)])
        broad = np.geomspace(SINGLE_MULTIPOLES + 1, lmax + 1, 7).round().astype(int)
        self._bands = bin_averages([*range(LMIN, SINGLE_MULTIPOLES + 1), *broad])

    @property
    def axes(self) -> dict[str, dict[str, int]]:
        """The axes of each output after the first."""
        (multipoles, channels), bins = self._noise.shape, len(self._averages) - 3
        wide, eigenvalues = 3 + 2 * len(THRESHOLDS), -(-bins // 2) * min(EIGENVALUES, channels)
        features = len(self._bands) * (2 + wide + len(_SEEN_OFF_PLANE)) + 2 * bins + wide + eigenvalues + 1
        return {
            "spectra": {"ell": multipoles, "ilc": RECIPE_ILCS + 1},
            "summary": {"feature": features},
            "checks": {"check": 4 * channels},
        }

    @cached_property
    def _cap(self) -> tuple[Mask, float]:
        """A soft cut of the plane, and the share of isotropic power that it leaves after the job's own mask."""
        weights = np.clip((abs(directions(self._observatory.nside)[:, 2]) - 0.2) / 0.2, 0, 1)
        cap, own = weights**2, self._observatory.mask_weights**2
        return Mask(weights, self._observatory.lmax), float(np.mean(cap * own) / cap.mean() / own.mean())

    def _off_plane(self, alm: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Spectra (sky, ell, map) of two ILCs and of the dust channel, away from the plane.

        The CMB is the same everywhere and residual foregrounds are not, so this tells the two apart.
        """
        binned, wide = (weights[:, :, index] for index in _SEEN_OFF_PLANE)
        bins = [
            combine(binned[:, low - LMIN], alm[..., low**2 - 4 : high**2 - 4])
            for low, high in pairwise(self._edges)
        ]
        maps = np.stack([np.concatenate(bins, axis=1), combine(wide[:, 0], alm), alm[:, self._dust]], axis=1)
        mask, share = self._cap
        return spectrum(mask.apply(maps.astype(np.float32))).swapaxes(1, 2) / share

    def _weights(self, covariances: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """(sky, ell, ILC, channel)"""
        plain, constrained = ilc_weights(covariances), ilc_weights(covariances[:, :-3], self._nulls)
        binned = np.stack([plain[:, :-3], constrained], axis=2)[:, self._bin_of_ell]
        deprojecting = deprojecting_weights(covariances[:, -3:-1], noise[:, -3:-1])
        wide = np.concatenate([plain[:, -3:], *deprojecting.swapaxes(0, 1)], axis=1)
        return np.concatenate([binned, wide[:, None].repeat(len(self._noise), axis=1)], axis=2)

    def __call__(self, alm: np.ndarray, spectra: np.ndarray) -> dict[str, np.ndarray]:
        """From harmonics (sky, channel, mode) in µK without the beam, and their `cross_spectra`.

        Returns `spectra` (sky, ell, ILC), `summary` (sky, feature) and `checks` (sky, check), on log scales.
        """
        covariances, tabled = average(self._averages, spectra), self._averages @ self._noise
        finest = _whitened(covariances[:, -1], tabled[-1])
        factors = noise_factors(finest)[:, None]
        weights = self._weights(covariances, factors * tabled)
        cleaned = np.einsum("slkc,slkc->slk", weights @ spectra, weights)
        noise = (weights**2 @ (factors * self._noise)[..., None])[..., 0]
        eigenvalues = np.linalg.eigvalsh(_whitened(covariances, factors * tabled)[:, :-3:2])
        off_plane = self._off_plane(alm, weights)
        dust = off_plane[..., -1] / spectra[..., self._dust, self._dust]
        concentration = -np.log(dust @ self._averages[-2])[:, None]
        summary = [
            concentration,
            np.arcsinh(self._bands @ (off_plane[..., :-1] - noise[..., _SEEN_OFF_PLANE]) / LENSING_LEVEL),
            np.arcsinh(self._bands @ (cleaned - noise) / LENSING_LEVEL),
            np.log(self._averages[:-3] @ noise[..., :2]),
            np.log(self._averages[-2] @ noise[..., 2:]),
            np.log(eigenvalues[..., -EIGENVALUES:]),
        ]
        return {
            "spectra": np.log(np.concatenate([cleaned[..., :RECIPE_ILCS], off_plane[..., :1]], axis=-1)),
            "summary": np.concatenate([part.reshape(len(spectra), -1) for part in summary], axis=1),
            "checks": Checks.measure(covariances[:, -2], finest, concentration).pack(),
        }

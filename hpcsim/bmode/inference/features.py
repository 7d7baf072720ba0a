"""What the estimator `robust` sees of a sky. Stored networks depend on every number."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpcsim.bmode.emission import DUST_GHZ
from hpcsim.bmode.harmonics import LMIN, multipoles, spectrum
from hpcsim.bmode.ilc import average, bin_averages, bin_edges, combine, ilc_weights, moment_spectra
from hpcsim.bmode.inference.checks import Checks
from hpcsim.bmode.sky.footprint import Mask
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.transforms import directions

EIGENVALUES = 10
SINGLE_MULTIPOLES = 7  # up to this ell, the summary holds each multipole
THRESHOLDS = np.array([3.0, 1.0, 0.3])  # in foreground over noise power, for `deprojecting_weights`
LENSING_LEVEL = 2e-6  # µK²
_BINNED, _WIDE = ("binned", "constrained"), ("low", "whole", "high")
ILCS = (
    *_BINNED,
    *_WIDE,
    *(f"{over} deprojected above {t:g}" for over in ("low", "whole") for t in THRESHOLDS),
)
_IN_RECIPE = (*_BINNED, *_WIDE)  # whose spectra reach the network multipole by multipole
_SEEN_OFF_PLANE = ("binned", "whole deprojected above 1")
_NOISE_PRIOR = 0.1  # the variance of a measured noise power over that of the true one about the table's


def _places(names: Sequence[str]) -> list[int]:
    return [ILCS.index(name) for name in names]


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


class _Averages(NamedTuple):
    """Something by bin of ell, (..., bin, ...), and then for three wide averages over ell.

    Weights fitted to few modes cancel part of the CMB by chance, and those fitted to many leave more foreground
    at low ell. So both kinds are made. They travel along one axis, since one call for all is quicker.
    """

    bins: np.ndarray
    low: np.ndarray
    whole: np.ndarray
    high: np.ndarray

    @classmethod
    def unpack(cls, packed: np.ndarray, axis: int = 1) -> "_Averages":
        bins, wide = np.split(packed, [-len(_WIDE)], axis=axis)
        return cls(bins, *np.moveaxis(wide, axis, 0))


class Features:
    def __init__(self, observatory: Observatory) -> None:
        instrument, lmax, self._observatory = observatory.instrument, observatory.lmax, observatory
        ell, edges = multipoles(lmax), bin_edges(lmax, len(instrument))
        self._edges, self._noise = edges, observatory.noise.T
        self._dust = np.argmin(abs(instrument.frequency_ghz - DUST_GHZ))
        self._nulls = moment_spectra(instrument)
        self._bin_of_ell = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        wide = (2 * ell + 1) * np.array([(ell <= 20) / ell**0.5, np.ones(len(ell)), ell**2.0])
        self._averages = np.vstack([bin_averages(edges), wide / wide.sum(axis=1, keepdims=True)])
        self._over = _Averages.unpack(self._averages, axis=0)
        broad = np.geomspace(SINGLE_MULTIPOLES + 1, lmax + 1, 7).round().astype(int)
        self._bands = bin_averages([*range(LMIN, SINGLE_MULTIPOLES + 1), *broad])

    @property
    def axes(self) -> dict[str, dict[str, int]]:
        """The axes of each output after the first."""
        (multipoles, channels), bins = self._noise.shape, len(self._over.bins)
        spectra = len(self._bands) * (len(ILCS) + len(_SEEN_OFF_PLANE))
        noise = len(_BINNED) * bins + len(ILCS) - len(_BINNED)
        eigenvalues = -(-bins // 2) * min(EIGENVALUES, channels)
        return {
            "spectra": {"ell": multipoles, "ilc": len(_IN_RECIPE) + 1},
            "summary": {"feature": 1 + spectra + noise + eigenvalues},
            "checks": {"check": 4 * channels},
        }

    @cached_property
    def _cap(self) -> tuple[Mask, float]:
        """A soft cut of the plane, and the share of isotropic power that it leaves after the job's own mask."""
        weights = np.clip((abs(directions(self._observatory.nside)[:, 2]) - 0.2) / 0.2, 0, 1)
        cap, own = weights**2, self._observatory.mask_weights**2
        return Mask(weights, self._observatory.lmax), float(np.mean(cap * own) / cap.mean() / own.mean())

    def _off_plane(self, alm: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Away from the plane: spectra (sky, ell, ILC) of _SEEN_OFF_PLANE, and (sky, ell) of the dust channel.

        The CMB is the same everywhere and residual foregrounds are not, so this tells the two apart.
        """
        binned, wide = (weights[:, :, index] for index in _places(_SEEN_OFF_PLANE))
        bins = [
            combine(binned[:, low - LMIN], alm[..., low**2 - LMIN**2 : high**2 - LMIN**2])
            for low, high in pairwise(self._edges)
        ]
        maps = np.stack([np.concatenate(bins, axis=1), combine(wide[:, 0], alm), alm[:, self._dust]], axis=1)
        mask, share = self._cap
        *ilcs, dust = spectrum(mask.apply(maps.astype(np.float32))).swapaxes(0, 1) / share
        return np.stack(ilcs, axis=-1), dust

    def _weights(self, covariances: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """(sky, ell, ILC, channel), in the order of ILCS."""
        plain, by = _Averages.unpack(ilc_weights(covariances)), _Averages.unpack(covariances)
        binned = np.stack([plain.bins, ilc_weights(by.bins, self._nulls)], axis=2)[:, self._bin_of_ell]
        level = _Averages.unpack(noise)
        low, whole = deprojecting_weights(np.stack([by.low, by.whole]), np.stack([level.low, level.whole]))
        wide = np.concatenate([np.stack([plain.low, plain.whole, plain.high], axis=1), low, whole], axis=1)
        return np.concatenate([binned, wide[:, None].repeat(len(self._noise), axis=1)], axis=2)

    def __call__(self, alm: np.ndarray, spectra: np.ndarray) -> dict[str, np.ndarray]:
        """From harmonics (sky, channel, mode) in µK without the beam, and their `cross_spectra`.

        Returns `spectra` (sky, ell, ILC), `summary` (sky, feature) and `checks` (sky, check), on log scales.
        """
        covariances, tabled = average(self._averages, spectra), self._averages @ self._noise
        by = _Averages.unpack(covariances)
        finest = _whitened(by.high, self._over.high @ self._noise)
        factors = noise_factors(finest)[:, None]
        weights = self._weights(covariances, factors * tabled)
        cleaned = np.einsum("slkc,slkc->slk", weights @ spectra, weights)
        noise = (weights**2 @ (factors * self._noise)[..., None])[..., 0]
        every_other_bin = _Averages.unpack(_whitened(covariances, factors * tabled)).bins[:, ::2]
        off_plane, dust = self._off_plane(alm, weights)
        concentration = -np.log(dust / spectra[..., self._dust, self._dust] @ self._over.whole)[:, None]
        binned_noise, wide_noise = np.split(noise, [len(_BINNED)], axis=-1)
        summary = [
            concentration,
            np.arcsinh(self._bands @ (off_plane - noise[..., _places(_SEEN_OFF_PLANE)]) / LENSING_LEVEL),
            np.arcsinh(self._bands @ (cleaned - noise) / LENSING_LEVEL),
            np.log(self._over.bins @ binned_noise),
            np.log(self._over.whole @ wide_noise),
            np.log(np.linalg.eigvalsh(every_other_bin)[..., -EIGENVALUES:]),
        ]
        binned_off_plane = off_plane[..., [_SEEN_OFF_PLANE.index("binned")]]
        return {
            "spectra": np.log(np.concatenate([cleaned[..., _places(_IN_RECIPE)], binned_off_plane], axis=-1)),
            "summary": np.concatenate([part.reshape(len(spectra), -1) for part in summary], axis=1),
            "checks": Checks.measure(by.whole, finest, concentration).pack(),
        }

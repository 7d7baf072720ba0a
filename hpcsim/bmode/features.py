"""What the estimator `robust` sees of a sky, and the checks that tell whether it was trained on its like."""

from itertools import pairwise

import numpy as np

from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.ilc import average, bin_averages, bin_edges, ilc_weights, moment_spectra
from hpcsim.bmode.instrument import Instrument

FEATURES_VERSION = 1
MIN_CHANNELS = 8  # the CMB, five moments, and two to spare
EIGENVALUES = 12
SINGLE_MULTIPOLES = 12  # up to this ell, the summary holds each multipole


class Features:
    """Turns cross spectra (sky, ell, channel, channel) in µK², without the beam, into network inputs."""

    def __init__(self, instrument: Instrument, lmax: int) -> None:
        ell, edges = multipoles(lmax), bin_edges(lmax, len(instrument))
        self._noise = instrument.noise_spectra(lmax).T
        self._nulls = moment_spectra(instrument)
        self._bins = bin_averages(edges)
        self._bin_of_ell = np.repeat(np.arange(len(self._bins)), np.diff(edges))
        # Weights fitted to few modes cancel part of the CMB by chance; those fitted to many leave more
        # foreground at low ell. So ILCs of every reach stand side by side, and the network weighs them.
        reaches = (2 * ell + 1) * np.array([1 / ell**0.5 * (ell <= 20), np.ones(len(ell)), ell**2.0])
        self._averages = np.vstack([self._bins, reaches / reaches.sum(axis=1, keepdims=True)])
        self._whiten = (self._averages @ self._noise) ** -0.5
        single = list(range(LMIN, min(SINGLE_MULTIPOLES, lmax - 1) + 1))
        self._bands = bin_averages(
            [*single, *np.unique(np.geomspace(single[-1] + 1, lmax + 1, 8).round().astype(int))]
        )

    @property
    def axes(self) -> dict[str, dict[str, int]]:
        """The axes of each output after the first, found by trying pure noise."""
        sizes = {
            name: array.shape[-1]
            for name, array in self(self._noise[None, :, :, None] * np.eye(self._noise.shape[1])).items()
        }
        return {
            "spectra": {"ell": len(self._noise), "ilc": sizes["spectra"]},
            "summary": {"feature": sizes["summary"]},
            "checks": {"check": sizes["checks"]},
        }

    def __call__(self, spectra: np.ndarray) -> dict[str, np.ndarray]:
        """`spectra` (sky, ell, ILC) and `summary` (sky, feature) as logarithms, and `checks` (sky, check)."""
        skies, bins = len(spectra), len(self._bins)
        covariances = average(self._averages, spectra)
        weights = np.stack([ilc_weights(covariances, nulls) for nulls in (None, self._nulls)], axis=2)
        wide = weights[:, None, bins:].reshape(skies, 1, -1, weights.shape[-1])
        by_ell = np.concatenate([weights[:, self._bin_of_ell], wide.repeat(len(self._noise), axis=1)], axis=2)
        cleaned = np.einsum("slkc,slkc->slk", by_ell @ spectra, by_ell)
        whitened = covariances * self._whiten[:, :, None] * self._whiten[:, None, :]
        unexplained = 1 / np.diagonal(np.linalg.inv(whitened[:, -1]), axis1=1, axis2=2)
        summary = [
            self._bands @ cleaned,
            np.sum((weights / self._whiten[:, None]) ** 2, axis=-1),  # the noise that each ILC lets through
            np.linalg.eigvalsh(whitened[:, :bins])[..., -EIGENVALUES:],
            unexplained,
        ]
        return {
            "spectra": np.log(cleaned),
            "summary": np.log(np.concatenate([part.reshape(skies, -1) for part in summary], axis=1)),
            "checks": _checks(covariances[:, -2], unexplained),
        }


def _checks(covariance: np.ndarray, unexplained: np.ndarray) -> np.ndarray:
    power = np.log(np.diagonal(covariance, axis1=1, axis2=2))
    neighbours = np.diagonal(covariance, 1, axis1=1, axis2=2) ** 2 / np.exp(power[:, 1:] + power[:, :-1])
    noise = np.log(unexplained)
    parts = [noise, np.median(noise, axis=1, keepdims=True), power, np.diff(power), np.log1p(-neighbours)]
    return np.concatenate(parts, axis=1)


def check_names(instrument: Instrument) -> list[tuple[str, list[int]]]:
    """What each of the checks is the logarithm of, and the channels that it concerns."""
    channels, pairs = list(enumerate(instrument.labels)), list(enumerate(pairwise(instrument.labels)))
    return [
        *((f"the noise power of channel {label}", [c]) for c, label in channels),
        ("the noise power of the median channel", []),
        *((f"the power of channel {label}", [c]) for c, label in channels),
        *((f"the power of channel {high} over that of {low}", [c, c + 1]) for c, (low, high) in pairs),
        *((f"the decorrelation of channels {low} and {high}", [c, c + 1]) for c, (low, high) in pairs),
    ]

"""The noise of spectra (bin, channel): a first-order autoregression along each bin's channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

CORRELATIONS = (0.0, 0.35, 0.65, 0.85)  # between neighbouring channels
_SMOOTH_MHZ = 2.0  # of the band for each term of the smooth curve about which the noise is measured
_PREFERENCE = 2.0  # in ln L: what another shape than the first, or a correlation, must gain
_ROUNDING = 1e-9  # of the sky: the noise of a spectrum that has none


@dataclass(frozen=True)
class Noise:
    """`sigma_k` (bin, channel) is a rough level of what a channel's neighbour does not predict, and inf for no data.

    `steps` are the distances between neighbours, in channel widths.
    """

    sigma_k: np.ndarray
    steps: np.ndarray
    correlation: float = 0.0

    @property
    def count(self) -> int:
        return int(np.isfinite(self.sigma_k).sum())

    @property
    def of_mean_k(self) -> float:
        """A typical channel's `sigma_k` in the mean of the bins."""
        return float(np.mean(np.sum(self.sigma_k**-2.0, axis=0)) ** -0.5)

    def mean_of_bins(self, values: np.ndarray) -> np.ndarray:
        """(..., channel), from (..., bin, channel)."""
        return np.sum(values * self.sigma_k**-2.0, axis=-2) / np.sum(self.sigma_k**-2.0, axis=0)

    @cached_property
    def _recursion(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each value, the last one before it that has data, its share in it, and the rest's inverse scale."""
        has_data, places = np.isfinite(self.sigma_k), np.concatenate([[0], np.cumsum(self.steps)])
        last = np.maximum.accumulate(np.where(has_data, np.arange(len(places)), -1), axis=1)
        before = np.pad(last[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
        share = np.where(has_data & (before >= 0), self.correlation ** abs(places - places[before]), 0)
        return before.clip(0), share, np.sqrt((1 - self.correlation**2) / (1 - share**2))

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """(..., bin x channel), from (..., bin or 1, channel)."""
        (before, share, scale), ratios = self._recursion, values / self.sigma_k
        ratios = ratios.reshape(*values.shape[:-2], self.sigma_k.size)
        earlier = ratios.take((before + before.shape[1] * np.arange(len(before))[:, None]).ravel(), axis=-1)
        return (ratios - share.ravel() * earlier) * scale.ravel()

    @property
    def log_scale(self) -> float:
        """ln of the determinant of `whiten`."""
        return float(np.log((self._recursion[2] / self.sigma_k)[np.isfinite(self.sigma_k)]).sum())


def legendre(frequency_mhz: np.ndarray, count: int) -> np.ndarray:
    """(term, channel), in ln(frequency)."""
    logs = np.log(frequency_mhz)
    return np.polynomial.legendre.legvander(np.interp(logs, logs[[0, -1]], [-1, 1]), count - 1).T


def measured_noise(
    frequency_mhz: np.ndarray, spectra_k: np.ndarray, shapes: Sequence[np.ndarray], width_mhz: float
) -> Noise:
    """The shape (bin, channel), correlation and level with the highest restricted likelihood.

    A smooth curve that can follow any signal or ripple is fitted to each bin, so neither counts as noise.
    """
    used = np.isfinite(shapes[0]).sum(axis=1)
    needed = int(np.ptp(frequency_mhz) / _SMOOTH_MHZ)
    count = max(min(needed, 2 * used.min() // 3), 8)
    # In wide channels, what the curve leaves of a signal would pass for correlated noise.
    correlations = CORRELATIONS if used.min() >= 3 * needed else CORRELATIONS[:1]
    law = frequency_mhz**-2.5
    columns = np.concatenate(
        [(legendre(frequency_mhz, count) * law)[:, None].repeat(len(used), 1), [spectra_k]]
    )
    freedom, found = (used - count).sum(), []
    for index, shape in enumerate(shapes):
        for correlation in correlations:
            noise = Noise(shape, np.diff(frequency_mhz) / width_mhz, correlation)
            design = noise.whiten(columns).reshape(columns.shape).transpose(1, 2, 0)
            diagonal = abs(np.einsum("bii->bi", np.linalg.qr(design, mode="r")))
            level = max(
                np.sqrt(np.sum(diagonal[:, -1] ** 2) / freedom), _ROUNDING * np.max(spectra_k / shape)
            )
            height = noise.log_scale - np.log(diagonal[:, :-1]).sum() - freedom * np.log(level)
            height -= _PREFERENCE * ((index > 0) + (correlation > 0))
            found.append((height, replace(noise, sigma_k=level * shape)))
    return max(found, key=lambda pair: pair[0])[1]

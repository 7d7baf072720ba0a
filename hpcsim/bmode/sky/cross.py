"""The BB cross-spectra of all pairs of channels, and their Gaussian covariance.

Pairs run in the order of `numpy.triu_indices`: 0x0, 0x1, ..., 1x1, ...
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from hpcsim.bmode.harmonics import multipoles
from hpcsim.bmode.instrument import Instrument

_TOP_HAT_SAMPLES = 200  # which integrate a band 30% wide to 1e-6
_LINE_WIDTH = 1e-3  # as a share of the frequency. Any other gives the same integrals


@cache
def pairs(channels: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the second channel of each."""
    first, second = np.triu_indices(channels)
    return first, second


@cache
def pair_index(channels: int) -> np.ndarray:
    """(channel, channel)."""
    (first, second), index = pairs(channels), np.empty((channels, channels), int)
    index[first, second] = index[second, first] = range(len(first))
    return index


def as_matrices(spectra: np.ndarray) -> np.ndarray:
    """(..., channel, channel) from (..., pair)."""
    return spectra[..., pair_index(math.isqrt(2 * spectra.shape[-1]))]


def as_pairs(matrices: np.ndarray) -> np.ndarray:
    return matrices[..., *pairs(matrices.shape[-1])]


def wishart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(..., pair, pair) from two spectra (..., pair): a_ik b_jl + a_il b_jk for the pairs ij and kl, made symmetric."""
    channels = math.isqrt(2 * a.shape[-1])
    (i, j), index = pairs(channels), pair_index(channels)
    ik, jl, il, jk = (index[np.ix_(*axes)] for axes in ((i, i), (j, j), (i, j), (j, i)))
    one = a[..., ik] * b[..., jl] + a[..., il] * b[..., jk]
    return one if a is b else (one + b[..., ik] * a[..., jl] + b[..., il] * a[..., jk]) / 2


def knox_covariance(signal: np.ndarray, noise: np.ndarray, modes: np.ndarray, splits: int = 1) -> np.ndarray:
    """(bin, pair, pair), from spectra (bin, pair) and each bin's number of modes, f_sky sum(2 ell + 1).

    `noise` is that of the coadded maps. Spectra that cross different `splits` alone have more variance from it.
    """
    total = signal + noise
    covariance = wishart(total, total)
    if splits > 1:
        covariance += wishart(noise, noise) / (splits - 1)
    return covariance / modes[:, None, None]


def padded(ghz: np.ndarray, response: np.ndarray) -> np.ndarray:
    """A band with a zero beyond each end, so that the trapezoid rule gives every sample its whole cell."""
    ghz, response = ghz[~(ghz <= 0)], response[~(ghz <= 0)]
    if not len(ghz):
        return np.zeros((2, 1))
    steps = np.diff(ghz)[[0, -1]] if len(ghz) > 1 else np.repeat(ghz * _LINE_WIDTH, 2)
    return np.array([[max(ghz[0] - steps[0], ghz[0] / 2), *ghz, ghz[-1] + steps[1]], [0, *response, 0]])


def bands_of(instrument: Instrument) -> tuple[np.ndarray, ...]:
    """As `CrossSpectra` holds them."""

    def band(channel: int) -> np.ndarray:
        if (measured := instrument.measured("band", channel)) is not None:
            return measured
        count = _TOP_HAT_SAMPLES if (width := instrument.bandwidth_ghz[channel]) else 1
        ghz = instrument.frequency_ghz[channel] + width * ((np.arange(count) + 0.5) / count - 0.5)
        return padded(ghz, np.ones(count))

    return tuple(map(band, range(len(instrument))))


@dataclass(frozen=True, kw_only=True, eq=False)
class CrossSpectra:
    """Band powers in µK_CMB², with no noise bias and no beam. The windows say whether they are C_ell or D_ell."""

    labels: tuple[str, ...]
    bands: tuple[np.ndarray, ...]  # each (GHz and the response to spectral radiance, sample)
    bandpowers: np.ndarray  # (bin, pair)
    windows: np.ndarray  # (bin, pair or 1 for all, ell), which act on C_ell from ell = 2
    covariance: np.ndarray  # (bin, pair, pair) if bins are independent, or else (bin x pair, bin x pair)
    noise: np.ndarray | None = None  # (bin, pair): the bias that was taken out
    fiducial: np.ndarray | None = None  # (bin, pair): the signal for which the covariance holds
    centres: np.ndarray | None = None  # each bin's ell, where a file states it

    @property
    def multipoles(self) -> np.ndarray:
        return multipoles(self.windows.shape[-1] + 1)

    @property
    def ell(self) -> np.ndarray:
        """Each bin's centre: as stated, or the mean of ell under its windows, for a flat D_ell."""
        if self.centres is not None:
            return self.centres
        weights = abs(self.windows.mean(axis=1)) / (self.multipoles * (self.multipoles + 1))
        return weights @ self.multipoles / weights.sum(axis=1)

    @property
    def pair_labels(self) -> list[str]:
        return [f"{self.labels[i]} x {self.labels[j]}" for i, j in zip(*pairs(len(self.labels)), strict=True)]

    @property
    def sigma(self) -> np.ndarray:
        """(bin, pair)."""
        return np.sqrt(self.covariance.diagonal(axis1=-2, axis2=-1)).reshape(self.bandpowers.shape)

    def binned(self, cl: np.ndarray) -> np.ndarray:
        """(..., bin, pair or 1) of C_ell (..., ell), which may go on beyond the windows."""
        *shape, count = self.windows.shape
        return (cl[..., :count] @ self.windows.reshape(-1, count).T).reshape(*cl.shape[:-1], *shape)

    def select(self, channels: Sequence[int], bins: Sequence[int]) -> CrossSpectra:
        own = as_pairs(pair_index(len(self.labels))[np.ix_(channels, channels)])
        kept = np.ix_(bins, own)
        rows = np.arange(self.bandpowers.size).reshape(self.bandpowers.shape)[kept].ravel()
        return CrossSpectra(
            labels=tuple(self.labels[channel] for channel in channels),
            bands=tuple(self.bands[channel] for channel in channels),
            bandpowers=self.bandpowers[kept],
            windows=self.windows[list(bins) if self.windows.shape[1] == 1 else kept],
            covariance=self.covariance[
                np.ix_(bins, own, own) if self.covariance.ndim == 3 else np.ix_(rows, rows)
            ],
            noise=None if self.noise is None else self.noise[kept],
            fiducial=None if self.fiducial is None else self.fiducial[kept],
            centres=None if self.centres is None else self.centres[list(bins)],
        )

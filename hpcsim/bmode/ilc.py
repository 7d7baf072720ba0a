"""Internal linear combinations of channels in µK_CMB. Any leading axes are a batch.

Covariances have condition numbers near 1e12: they are summed and solved in float64.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hpcsim.bmode.emission import moments
from hpcsim.bmode.harmonics import LMIN, cross_spectra, lmax_of, multipoles, per_mode
from hpcsim.bmode.instrument import Instrument


def covariance(samples: np.ndarray) -> np.ndarray:
    """The mean product of channels, from (..., channel, sample). No mean is subtracted."""
    samples = samples.astype(np.float64, copy=False)
    return samples @ samples.swapaxes(-1, -2) / samples.shape[-1]


def ilc_weights(covariance: np.ndarray, nulls: np.ndarray | None = None) -> np.ndarray:
    """The weights (..., channel) of least variance that keep the CMB and null each spectrum of `nulls`."""
    scale = np.diagonal(covariance, axis1=-2, axis2=-1) ** -0.5
    correlation = covariance * scale[..., :, None] * scale[..., None, :]
    spectra = np.ones((1, scale.shape[-1])) if nulls is None else np.vstack([np.ones(scale.shape[-1]), nulls])
    mixing = scale[..., :, None] * spectra.T
    solved = np.linalg.solve(correlation, mixing)
    response = np.linalg.solve(mixing.swapaxes(-1, -2) @ solved, np.eye(len(spectra), 1))
    weights = (solved @ response)[..., 0] * scale
    return weights / weights.sum(axis=-1, keepdims=True)


def combine(weights: np.ndarray, samples: np.ndarray) -> np.ndarray:
    return (weights[..., None, :] @ samples)[..., 0, :]


def pixel_ilc(maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The paper's ILC, with one weight a channel: the cleaned map (..., pixel), and the weights."""
    maps = maps.astype(np.float64, copy=False)
    weights = ilc_weights(covariance(maps))
    return combine(weights, maps), weights


def moment_spectra(instrument: Instrument) -> np.ndarray:
    """Dust, synchrotron and their first moments as the channels see them, (5, channel)."""
    return np.stack([instrument.observe(moments, channel) for channel in range(len(instrument))], axis=1)


def bin_edges(lmax: int, channels: int) -> list[int]:
    """Bins [low, high) that widen with ell, each with at least five modes for every channel."""
    edges = [LMIN]
    while (
        edge := max(int(np.ceil(np.sqrt(edges[-1] ** 2 + 5 * channels))), edges[-1] * 3 // 2)
    ) <= 0.85 * lmax:
        edges.append(edge)
    return [*edges, lmax + 1]


def bin_averages(edges: Sequence[int]) -> np.ndarray:
    """The matrix (bin, ell) that averages over the modes of each bin."""
    ell = multipoles(edges[-1] - 1)
    modes = np.array([(2 * ell + 1) * ((low <= ell) & (ell < high)) for low, high in pairwise(edges)])
    return modes / modes.sum(axis=1, keepdims=True)


def average(matrix: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Apply a matrix (bin, ell) to cross spectra (..., ell, channel, channel)."""
    flat = matrix @ spectra.reshape(*spectra.shape[:-2], -1)
    return flat.reshape(*flat.shape[:-1], *spectra.shape[-2:])


def harmonic_weights(
    spectra: np.ndarray, edges: Sequence[int], nulls: np.ndarray | None = None
) -> np.ndarray:
    """Weights (..., ell, channel), constant in each bin, from the channels' cross spectra."""
    return np.repeat(ilc_weights(average(bin_averages(edges), spectra), nulls), np.diff(edges), axis=-2)


def harmonic_ilc(
    alm: np.ndarray, edges: Sequence[int] | None = None, *, nulls: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Binned harmonic ILC of (..., channel, mode): the cleaned harmonics, and weights (..., ell, channel)."""
    edges = bin_edges(lmax_of(alm), alm.shape[-2]) if edges is None else edges
    weights = harmonic_weights(cross_spectra(alm.astype(np.float64, copy=False)), edges, nulls)
    return np.einsum("...cm,...cm->...m", per_mode(weights.swapaxes(-1, -2)), alm), weights


def constrained_ilc(
    alm: np.ndarray, instrument: Instrument, edges: Sequence[int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The harmonic ILC that also nulls dust, synchrotron and their first moments."""
    return harmonic_ilc(alm, edges, nulls=moment_spectra(instrument))

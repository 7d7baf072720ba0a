"""The combinations of pure harmonics that hold what a footprint knows of the lowest multipoles.

A window's edge mixes much small-scale power into its lowest harmonics. The higher ones measure that, and take it out.
"""

from typing import NamedTuple

import numpy as np

from hpcsim.bmode.harmonics import LMIN, count_modes, degrees_and_orders, multipoles, per_mode
from hpcsim.bmode.sky.survey.purity import Quadrature, derivative, gain
from hpcsim.bmode.sky.survey.scales import Scales

_DENSE_LMAX, _SKY_LMAX, _REACH = 32, 96, 47
_DAMPING = 1e-4  # so that the window's faint tail is not undone
_LEAST_LOW = 0.3  # of a combination's power, in the low multipoles


class LowModes(NamedTuple):
    """Orthonormal on the sky, and in the order of their scale, the largest first."""

    weights: np.ndarray  # (low mode, pure mode)
    on_sky: np.ndarray  # (low mode, mode): what they take of the sky's B
    response: np.ndarray  # (low mode, column): the same for the low multipoles, and then all others in brief
    spread: np.ndarray  # (column, ell): the variance of a column, from C_ell


def count_dense(scales: Scales, *, is_cut: bool) -> int:
    """The pure modes that low modes are made of. It is 1 where there are none, since a store has no empty axis."""
    return count_modes(min(_DENSE_LMAX, scales.lmax) if is_cut else scales.last_low) if scales.has_low else 1


def whole_sky(scales: Scales) -> LowModes:
    count = count_dense(scales, is_cut=False)
    own = np.eye(count)[count_modes(scales.lmin - 1) :]
    return LowModes(own, own, own, np.eye(scales.lmax - 1)[degrees_and_orders(scales.lmax)[0][:count] - LMIN])


def under_window(window: np.ndarray, boost: np.ndarray, scales: Scales) -> LowModes:
    """For pure harmonics that are divided by the root of `boost` (ell)."""
    if not scales.has_low:
        return whole_sky(scales)
    dense, low, ell = count_dense(scales, is_cut=True), count_modes(scales.last_low), multipoles(scales.lmax)
    rings = Quadrature(_DENSE_LMAX + _SKY_LMAX + 1)
    values = derivative(window, 0, rings.geometry, lmax=_DENSE_LMAX + _SKY_LMAX)
    probes = np.diag(per_mode(1 / gain(ell) / np.sqrt(boost))[:dense])
    pure = rings.multiply(probes, values, _SKY_LMAX, 0) * per_mode(gain(multipoles(_SKY_LMAX)))
    gram = pure @ pure.T
    weights = np.linalg.inv(np.linalg.cholesky(gram + _DAMPING * np.eye(dense)))
    if unused := count_modes(scales.lmin - 1):
        weights = np.linalg.svd(weights @ pure[:, :unused])[0][:, unused:].T @ weights
    vectors, overlaps, _ = np.linalg.svd(weights @ pure[:, :low], full_matrices=False)
    weights = vectors[:, overlaps**2 >= min(_LEAST_LOW, overlaps[len(overlaps) // 8] ** 2)].T @ weights
    weights = np.linalg.solve(np.linalg.cholesky(weights @ gram @ weights.T), weights)
    degrees = degrees_and_orders(_SKY_LMAX)[0]
    red = weights @ pure / degrees
    weights = np.linalg.eigh(red @ red.T)[1].T[::-1] @ weights
    on_sky = weights @ pure
    # Each combination of low modes sees the higher multipoles through a column of its own.
    vectors, sizes, above = np.linalg.svd(on_sky[:, low:], full_matrices=False)
    by_ell = np.eye(len(ell))[degrees.clip(max=scales.lmax) - LMIN]
    return LowModes(
        weights,
        on_sky[:, : count_modes(min(_REACH, scales.lmax))],
        np.hstack([on_sky[:, :low], vectors * sizes]),
        np.vstack([by_ell[:low], above**2 @ by_ell[low:]]),
    )

"""One spectrum from many of one antenna, which differ in their foreground, their noise and their flags.

A plain mean would step wherever a bright day is flagged. So each day is the common spectrum plus a smooth departure
of its own. The least departures that fit are taken, which leaves the pieces of one spectrum as they are.
"""

from typing import NamedTuple

import numpy as np

from hpcsim.global21.inference.noise import legendre

_SMOOTH_TERMS, _ROUNDS = 5, 5
_OUTLIER = 5.0  # sigmas of a day, beyond which a channel is left out
_SCATTER = 1.4  # of ln(noise) as measured from the median of n values, times the root of n


class Stack(NamedTuple):
    spectrum_k: np.ndarray  # (channel), NaN where no day has data
    weights: np.ndarray  # the sum of those given, with each day scaled to the noise of the typical one
    shares: np.ndarray  # (day): of the weight


def _spread(values: np.ndarray) -> np.ndarray:
    """(day, 1), from the median, so that a spike does not hide itself."""
    return 1.4826 * np.nanmedian(abs(values), axis=1, keepdims=True)


def _roughness(ratios: np.ndarray, weights: np.ndarray, law: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each day's noise (day, 1) from channel to channel, and the shape that all days' follows: the sky's, or even."""
    jumps = np.full(ratios.shape, np.nan)
    for row, own in enumerate(weights):
        used = np.flatnonzero(own)
        jumps[row, used[1:-1]] = np.diff(ratios[row, used], 2) * np.sqrt(own[used[1:-1]] / 6)
    jumps = np.where(np.isnan(jumps), np.nan, np.maximum(abs(jumps), 1e-12))
    costs = {}
    for power in (0, -1):
        level = _spread(jumps / law**power)
        costs[power] = np.nansum(
            np.log(level * law**power) + np.minimum(jumps / (level * law**power), _OUTLIER) ** 2 / 2
        )
    shape = law ** min(costs, key=costs.__getitem__)
    return _spread(jumps / shape), shape


def _departures(ratios: np.ndarray, weights: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """(day, channel). The pseudo-inverse leaves out what every day could share, or a piece could take on alone."""
    total, roots = np.maximum(weights.sum(axis=0), 1e-300), np.sqrt(weights)
    basis, factor = np.linalg.qr(roots[..., None] * powers.T)
    pull = np.vecmat(roots * (ratios - np.sum(weights * ratios, axis=0) / total), basis).ravel()
    axes, shared, _ = np.linalg.svd(
        (basis.mT * (roots / np.sqrt(total))[:, None]).reshape(len(pull), -1), False
    )
    gains = np.divide(1, 1 - shared**2, out=np.zeros_like(shared), where=1 - shared**2 > 1e-10)
    amounts = pull + axes @ ((gains - 1) * (pull @ axes))
    return np.matvec(np.linalg.pinv(factor), amounts.reshape(len(ratios), -1)) @ powers


def stack(frequency_mhz: np.ndarray, spectra_k: np.ndarray, weights: np.ndarray) -> Stack:
    """Of (day, channel). A weight of 0 is no data."""
    has_data, unit = weights > 0, weights[weights > 0].mean()
    if len(spectra_k) == 1:
        return Stack(np.where(has_data[0], spectra_k[0], np.nan), weights[0], np.ones(1))
    weights = weights / unit
    law, powers = (frequency_mhz / frequency_mhz.mean()) ** -2.5, legendre(frequency_mhz, _SMOOTH_TERMS)
    ratios = np.where(has_data, spectra_k, 0) / law
    own = np.matvec(np.linalg.pinv(has_data[..., None] * powers.T), ratios) @ powers
    rough, shape = _roughness(ratios - own, weights, law)
    sigma, kept, doubt = rough, weights, 3 * _SCATTER / np.sqrt(has_data.sum(axis=1, keepdims=True))
    for _ in range(_ROUNDS if len(ratios) > 2 else 1):  # of two that differ, neither is the odd one
        # Days whose noise cannot be told from the typical day's count alike.
        typical = np.exp(np.median(np.log(sigma)))
        total = kept * np.where(abs(np.log(sigma / typical)) < doubt, 1, typical / sigma) ** 2
        left, summed = ratios - _departures(ratios, total, powers), total.sum(axis=0)
        common = np.sum(total * left, axis=0) / np.maximum(summed, 1e-300)
        # About the median, which a spike does not move.
        middle = np.ma.median(np.ma.array(left, mask=~has_data), axis=0).filled(0)
        misses = np.where(has_data, (left - middle) * np.sqrt(weights) / shape, np.nan)
        sigma = np.maximum(rough, _spread(misses))
        is_near = abs(misses) < _OUTLIER * np.maximum(sigma, np.median(sigma))
        kept = np.where(is_near | (has_data.sum(axis=0) < 3), weights, 0)
    return Stack(np.where(summed > 0, common * law, np.nan), summed * unit, total.sum(axis=1) / total.sum())

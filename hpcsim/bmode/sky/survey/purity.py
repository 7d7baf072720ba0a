"""E and B under a smooth window that vanishes with its gradient at the edge of a footprint.

Two derivatives turn Q and U into two scalar fields, with the harmonics `gain` x E and `gain` x B. That is local, so
their windowed harmonics are pure: B holds no E (Smith 2006). A window is a healpy array of complex harmonics.
"""

import math
from typing import Any

import ducc0
import numpy as np

from hpcsim.bmode.harmonics import LMIN, count_modes, from_complex, lmax_of, multipoles, per_mode, to_complex

Scale = float | np.ndarray
Geometry = dict[str, Any]  # rings, as ducc0 takes them


def gain(ell: np.ndarray) -> np.ndarray:
    return np.sqrt((ell - 1.0) * ell * (ell + 1) * (ell + 2))


def band_limit(window: np.ndarray) -> int:
    return (math.isqrt(8 * len(window) + 1) - 3) // 2


def _degrees(window: np.ndarray) -> np.ndarray:
    return np.concatenate([np.arange(m, band_limit(window) + 1) for m in range(band_limit(window) + 1)])


def derivative(window: np.ndarray, order: int, geometry: Geometry, *, lmax: int | None = None) -> np.ndarray:
    """The window raised to the spin `order`, as a complex map. `lmax` leaves out the multipoles above it."""
    ell = _degrees(window)
    factor = [1, -np.sqrt(ell * (ell + 1.0)), gain(ell)][order] * (ell <= (lmax or ell.max()))
    alm = np.array([window * factor, 0 * window][: 1 + bool(order)])
    maps = ducc0.sht.synthesis(alm=alm, lmax=band_limit(window), spin=order, **geometry)
    return maps[0] + 1j * maps[1] if order else maps[0]


def edge_shares(ell: np.ndarray) -> np.ndarray:
    """(order, ell): the factor on each derivative of the window in a pure harmonic."""
    return np.array([np.ones(len(ell)), 2 / np.sqrt((ell - 1.0) * (ell + 2)), 1 / gain(ell)])


def summed_modes(field: np.ndarray, geometry: Geometry, lmax: int, spin: int = 2) -> np.ndarray:
    """(2, mode): the sum over a complex map's pixels of map x harmonic."""
    maps = field.view(float).reshape(-1, 2).T
    alm = ducc0.sht.adjoint_synthesis(map=maps if spin else maps[:, None], lmax=lmax, spin=spin, **geometry)
    return from_complex(alm.reshape(2, -1), lmax)


def pure_modes(field: np.ndarray, conjugates: list[np.ndarray], geometry: Geometry, lmax: int) -> np.ndarray:
    """The same for the pure E and B of Q + iU, from the conjugates of the window's derivatives.

    By parts, the derivatives fall on the window and not on the map.
    """
    terms = [summed_modes(field * own, geometry, lmax, 2 - order) for order, own in enumerate(conjugates)]
    return np.sum(per_mode(edge_shares(multipoles(lmax)))[:, None] * terms, axis=0)


def coupling(window: np.ndarray, lmax: int) -> np.ndarray:
    """(ell, ell'): the mean pure spectrum of unit power at each ell', up to the last that reaches lmax."""
    import healpy as hp

    last = lmax + band_limit(window)
    x, weights = np.polynomial.legendre.leggauss(last + 1)
    legendre, ell = np.polynomial.legendre.legvander(x, last).T, multipoles(last)
    power = hp.alm2cl(window) * (2 * np.arange(band_limit(window) + 1) + 1) / (4 * np.pi)
    scalar = (legendre[LMIN : lmax + 1] * (power @ legendre[: len(power)] * weights)) @ legendre[LMIN:].T
    return scalar * (ell + 0.5) * (gain(ell) / gain(ell[: lmax - 1, None])) ** 2


class Quadrature:
    """Gauss-Legendre rings, on which a sky that is given by its harmonics is multiplied by a map."""

    def __init__(self, count: int) -> None:
        height, weights = np.polynomial.legendre.leggauss(count)
        around = ducc0.fft.good_size(2 * count, True)
        self.theta, self.phi = np.arccos(-height), np.arange(around) * 2 * np.pi / around
        self.geometry = ring_geometry(self.theta, around)
        self._area = np.repeat(weights * 2 * np.pi / around, around)

    def multiply(
        self, alm: np.ndarray, factor: np.ndarray, lmax: int, spin: int, before: Scale = 1, after: Scale = 1
    ) -> np.ndarray:
        """For harmonics (..., mode), or with spin 2 for (..., E and B, mode).

        `before` and `after` are factors on the harmonics, which broadcast against them.
        """
        shape = alm.shape[: -1 - bool(spin)]
        weights, own, found = (
            factor * self._area,
            lmax_of(alm),
            np.empty((*alm.shape[:-1], count_modes(lmax))),
        )
        first, last = np.broadcast_to(before, alm.shape), np.broadcast_to(after, found.shape)
        for index in np.ndindex(shape):  # a map at a time stays in cache
            field = to_complex(np.atleast_2d(alm[index] * first[index]))
            maps = ducc0.sht.synthesis(alm=field, lmax=own, spin=spin, **self.geometry)
            maps *= weights
            field = ducc0.sht.adjoint_synthesis(map=maps, lmax=lmax, spin=spin, **self.geometry)
            found[index] = from_complex(field, lmax) * last[index]
        return found


def ring_geometry(theta: np.ndarray, around: int) -> Geometry:
    """Rings of `around` pixels each, from longitude 0."""
    return {
        "theta": theta,
        "nphi": np.full(len(theta), around, np.uint64),
        "phi0": np.zeros(len(theta)),
        "ringstart": np.arange(len(theta), dtype=np.uint64) * around,
    }

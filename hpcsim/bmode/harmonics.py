"""Real spherical harmonics of E and B, from ell = 2, and their spectra.

The last axis of `alm` holds the modes in the order of ell, then m from -ell to ell. For m > 0 a mode is
sqrt(2) Re a_lm, and for m < 0 it is -sqrt(2) Im a_l|m|, so every mode of a Gaussian sky has the variance C_ell.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

LMIN = 2


class Modes(NamedTuple):
    """The B harmonics of a polarized sky, and its E harmonics where they are known."""

    b: np.ndarray
    e: np.ndarray | None = None

    @staticmethod
    def combine(function: Callable[..., np.ndarray], *skies: Modes) -> Modes:
        """A function of the skies' B, and of their E if all have one."""
        fields = [sky.e for sky in skies if sky.e is not None]
        return Modes(
            function(*(sky.b for sky in skies)), function(*fields) if len(fields) == len(skies) else None
        )

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Modes:
        return Modes.combine(function, self)

    def only(self, *, e: bool) -> Modes:
        return self if e else Modes(self.b)


def multipoles(lmax: int) -> np.ndarray:
    return np.arange(LMIN, lmax + 1)


def count_modes(lmax: int) -> int:
    return (lmax + 1) ** 2 - LMIN**2


def lmax_of(alm: np.ndarray) -> int:
    return math.isqrt(alm.shape[-1] + LMIN**2) - 1


def per_mode(values: np.ndarray) -> np.ndarray:
    """Spread (..., ell) over (..., mode)."""
    return np.repeat(values, 2 * multipoles(values.shape[-1] + LMIN - 1) + 1, axis=-1)


@cache
def degrees_and_orders(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    ell = per_mode(multipoles(lmax))
    return ell, np.arange(LMIN**2, (lmax + 1) ** 2) - ell * (ell + 1)


def spectrum(alm: np.ndarray) -> np.ndarray:
    """C_ell (..., ell)."""
    ell = multipoles(lmax_of(alm))
    return np.add.reduceat(np.square(alm, dtype=np.float64), ell**2 - LMIN**2, axis=-1) / (2 * ell + 1)


def cross_spectra(alm: np.ndarray) -> np.ndarray:
    """C_ell between all channels, (..., ell, channel, channel), from (..., channel, mode)."""
    ells, channels = multipoles(lmax_of(alm)), alm.shape[-2]
    out = np.empty((*alm.shape[:-2], len(ells), channels, channels))
    for ell in ells:
        modes = alm[..., ell**2 - LMIN**2 : (ell + 1) ** 2 - LMIN**2]
        np.matmul(modes, modes.swapaxes(-1, -2), out=out[..., ell - LMIN, :, :])
    out /= (2 * ells + 1)[:, None, None]
    return out


@cache
def _healpy_layout(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """Each mode's place in healpy's coefficients, seen as (real, imaginary) pairs, and its factor."""
    ell, m = degrees_and_orders(lmax)
    place = 2 * (abs(m) * (2 * lmax + 1 - abs(m)) // 2 + ell) + (m < 0)
    return place, np.where(m == 0, 1, np.sign(m) * math.sqrt(2))


def from_complex(alm: np.ndarray, lmax: int) -> np.ndarray:
    """From the coefficients of healpy or ducc0, which must end at this lmax."""
    place, factor = _healpy_layout(lmax)
    return np.ascontiguousarray(alm, np.complex128).view(np.float64).take(place, axis=-1) * factor


@cache
def _mode_sources(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """The reverse, since gathering is faster than scattering. What no mode fills has an infinite factor."""
    place, factor = _healpy_layout(lmax)
    source, divisor = np.zeros((lmax + 1) * (lmax + 2), int), np.full((lmax + 1) * (lmax + 2), np.inf)
    source[place], divisor[place] = np.arange(len(place)), factor
    return source, divisor


def to_complex(alm: np.ndarray) -> np.ndarray:
    source, divisor = _mode_sources(lmax_of(alm))
    return (alm.take(source, axis=-1) / divisor).view(np.complex128)

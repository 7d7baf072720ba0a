"""The random fields that Galaxies are made of, in float32 for speed. Its rounding stays below the noise."""

import math
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from hpcsim.bmode.harmonics import count_modes, multipoles, per_mode
from hpcsim.bmode.transforms import directions, rough_transform
from hpcsim.engine.device import Array, namespace, put

Later = Callable[[], Array]  # a map, once everything has been drawn


def rms_of(values: Array) -> Array:
    flat = values.reshape(-1)
    return (flat @ flat / len(flat)) ** 0.5


def unit_rms(values: Array) -> Array:
    return values / rms_of(values)


@cache
def _coordinates(nside: int) -> np.ndarray:
    """The cosine of the angle from the Galactic centre, and the absolute latitude with its sine."""
    towards_centre, _, height = directions(nside).T
    return np.array([towards_centre, abs(np.arcsin(height)), abs(height)], np.float32)


def nside_for(lmax: int) -> int:
    return 1 << int(np.ceil(np.log2(lmax / 2)))


class FieldBatch:
    """Of a batch of Galaxies. All fields are drawn before any is painted, so they take one transform of each spin."""

    def __init__(self, lmax: int) -> None:
        self.nside = nside_for(lmax)
        self.lmax, self.coordinates = min(lmax * 4 // 3, 2 * self.nside), put(_coordinates(self.nside))
        self._drawn: dict[int, list[np.ndarray]] = {0: [], 2: []}

    @cached_property
    def _maps(self) -> dict[int, Array]:
        return {
            spin: rough_transform(self.nside, self.lmax, spin).synthesize(put(np.array(drawn, np.float32)))
            for spin, drawn in self._drawn.items()
        }

    def later(self, alm: np.ndarray, spin: int) -> Later:
        """The map (field, pixel) of harmonics (field, mode), with unit rms."""
        index = len(self._drawn[spin])
        self._drawn[spin].append(alm.ravel())
        return lambda: unit_rms(self._maps[spin][index].reshape(len(alm), -1))


class FieldSampler:
    """Of one Galaxy. `draw` gives a number from the family's range of that name."""

    def __init__(self, canvas: FieldBatch, rng: np.random.Generator, draw: Callable[[str], float]) -> None:
        self._canvas, self.rng, self.draw, self.xp = canvas, rng, draw, namespace(canvas.coordinates)
        self.towards_centre, self.latitude, self.height = canvas.coordinates

    def _harmonics(self, slope: float, rows: int) -> np.ndarray:
        alm = self.rng.standard_normal((rows, count_modes(lmax := self._canvas.lmax)))
        alm *= per_mode(multipoles(lmax) ** (slope / 2))
        return alm

    def field(self, slope: float) -> Later:
        return self._canvas.later(self._harmonics(slope, 1), 0)

    def variation(self, slope: float) -> Later:
        """How a spectral parameter varies, with unit rms: a random field and a trend with latitude."""
        trend, field = self.rng.normal(0, 0.5) * math.sqrt(12), self.field(slope)
        return lambda: unit_rms(field() + trend * (self.height - 0.5)).clip(-3, 3)

    def envelope(self, component: str) -> Array:
        """A halo, and a plane that is brighter towards the centre."""
        plane = self.xp.exp(-self.latitude / math.radians(self.draw(f"{component}_thickness_deg")))
        bulge = self.xp.exp(self.draw("bulge") * self.towards_centre)
        return 1 + self.draw(f"{component}_contrast") * plane * bulge

    def clumps(self) -> Later:
        rms, field = self.draw("clumps"), self.field(-2.4)
        return lambda: self.xp.exp(rms * field())

    def pattern(self, slope: float) -> Later:
        """Gaussian Q and U with unit rms."""
        return self._canvas.later(self._harmonics(slope, 2) * np.sqrt([[1.0], [self.draw("b_over_e")]]), 2)

    def blend(self, common: Later, correlation: float, slope: float) -> Later:
        own = self.pattern(slope)
        return lambda: correlation * common() + math.sqrt(1 - correlation**2) * own()

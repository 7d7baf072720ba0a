"""A family of random polarized Galaxies, made of Gaussian fields and no template.

docs/robust.md lists the ranges and their reasons.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from hpcsim.bmode.emission import (
    DUST_GHZ,
    ame_spectrum,
    dust_spectrum,
    modified_black_body,
    synchrotron_spectrum,
)
from hpcsim.bmode.harmonics import count_modes, multipoles, per_mode
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.transforms import directions, rough_b_modes, stokes_maps, transform

FAMILY_VERSION = 1
DUST_RMS = 11.7  # µK_RJ in Q or U at 353 GHz, over the full sky
SYNCHROTRON_RMS = 30.5  # the same at 23 GHz

Emission = Callable[[float], np.ndarray]  # GHz -> Q and U (2, pixel) in µK_RJ


def _unit_rms(values: np.ndarray) -> np.ndarray:
    return (values / np.sqrt(np.mean(values**2))).astype(np.float32)


@cache
def _coordinates(nside: int) -> np.ndarray:
    """The cosine of the angle from the Galactic centre, and the absolute latitude with its sine."""
    towards_centre, _, height = directions(nside).T
    return np.array([towards_centre, abs(np.arcsin(height)), abs(height)], np.float32)


class _Painter:
    """Random fields on one grid, in float32 for speed. Its rounding is far below the noise."""

    def __init__(self, rng: np.random.Generator, lmax: int) -> None:
        self.rng, self.nside = rng, 1 << int(np.ceil(np.log2(lmax / 2)))
        self.lmax = min(lmax * 4 // 3, 2 * self.nside)
        self.towards_centre, self.latitude, self.height = _coordinates(self.nside)

    def log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.rng.random()

    def _harmonics(self, slope: float, rows: int) -> np.ndarray:
        amplitude = per_mode(multipoles(self.lmax) ** (slope / 2))
        return self.rng.standard_normal((rows, count_modes(self.lmax))) * amplitude

    def field(self, slope: float) -> np.ndarray:
        return _unit_rms(transform(self.nside, self.lmax).synthesize(self._harmonics(slope, 1))[0])

    def variation(self, slope: float) -> np.ndarray:
        """How a spectral parameter varies, with unit rms: a random field and a trend with latitude."""
        trend = self.rng.normal(0, 0.5) * (self.height - 0.5) * math.sqrt(12)
        return np.clip(_unit_rms(self.field(slope) + trend), -3, 3)

    def envelope(self, thickness_deg: tuple[float, float], contrast: tuple[float, float]) -> np.ndarray:
        """A halo, and a plane that is brighter towards the centre."""
        plane = np.exp(-self.latitude / math.radians(self.log_uniform(*thickness_deg)))
        bulge = np.exp(self.rng.uniform(0, 1.2) * self.towards_centre)
        return 1 + self.log_uniform(*contrast) * plane * bulge

    def clumps(self) -> np.ndarray:
        return np.exp(self.rng.uniform(0.2, 0.7) * self.field(-2.4))

    def pattern(self, slope: float) -> np.ndarray:
        """Gaussian Q and U with unit rms, and B/E between 0.3 and 0.8 in power."""
        e_and_b = self._harmonics(slope, 2) * np.sqrt([[1.0], [self.rng.uniform(0.3, 0.8)]])
        return _unit_rms(stokes_maps(e_and_b, self.nside))

    def blend(self, common: np.ndarray, correlation: float, slope: float) -> np.ndarray:
        return correlation * common + math.sqrt(1 - correlation**2) * self.pattern(slope)


def _dust_layer(paint: _Painter, stokes: np.ndarray, beta_scatter: float) -> Emission:
    rng, slope = paint.rng, paint.rng.uniform(-3, 0)
    pattern = paint.variation(slope)
    beta = rng.uniform(1.35, 1.8) + beta_scatter * pattern
    link = rng.uniform(-0.8, 0.2)  # fitted temperatures fall where beta rises
    warmth = link * pattern + math.sqrt(1 - link**2) * paint.variation(slope)
    kelvin = rng.uniform(15, 23) * np.exp(rng.uniform(0, 0.17) * warmth)
    amplitude = stokes / modified_black_body(DUST_GHZ, beta, kelvin)
    return lambda ghz: amplitude * modified_black_body(ghz, beta, kelvin)


def _decorrelation(paint: _Painter, brightness: np.ndarray, slope: float) -> Emission:
    """Dust with other angles, which makes the correlation with 353 GHz about 1 - x²/2, x = ln(nu/353)/length."""
    length = paint.log_uniform(5, 500)
    first, second = brightness * paint.pattern(slope), brightness * paint.pattern(slope)

    def emission(ghz: float) -> np.ndarray:
        x, mean = math.log(ghz / DUST_GHZ) / length, dust_spectrum(ghz)
        return first * (x * mean) + second * (x**2 / math.sqrt(2) * mean)

    return emission


def _components(paint: _Painter) -> list[Emission]:
    rng = paint.rng
    slope, dusty = rng.uniform(-2.9, -2.0), paint.envelope((2, 12), (5, 80)) * paint.clumps()
    angles = paint.pattern(slope)
    shares = rng.dirichlet(np.ones(rng.integers(1, 4)))
    layers = [math.sqrt(share) * dusty * paint.blend(angles, rng.uniform(0.3, 1), slope) for share in shares]
    scale = DUST_RMS * paint.log_uniform(0.5, 2) / math.sqrt(np.mean(np.sum(layers, axis=0) ** 2))
    scatter = 0.35 * rng.random() ** 2
    components = [_dust_layer(paint, scale * layer, scatter) for layer in layers]
    if rng.random() < 0.3:
        components.append(_decorrelation(paint, scale * dusty, slope))

    shape = paint.envelope((3, 20), (2, 20)) * paint.clumps()
    shape = shape * paint.blend(angles, rng.uniform(0, 0.4), rng.uniform(-3.2, -2.2))
    synchrotron = SYNCHROTRON_RMS * paint.log_uniform(0.5, 2) * _unit_rms(shape)
    index = rng.uniform(-3.2, -2.85) + 0.25 * rng.random() ** 2 * paint.variation(rng.uniform(-3.5, -1))
    curvature = rng.uniform(-0.1, 0.05)
    components.append(lambda ghz: synchrotron * synchrotron_spectrum(ghz, index, curvature))

    ame = paint.log_uniform(0.5, 30) * _unit_rms(layers[0] * paint.clumps())
    log_peak = math.log(rng.uniform(18, 32)) + rng.uniform(0, 0.2) * paint.variation(rng.uniform(-3, -1))
    width = rng.uniform(0.35, 0.6)
    components.append(lambda ghz: ame * ame_spectrum(ghz, log_peak, width))
    return components


def random_galaxy(rng: np.random.Generator, instrument: Instrument, lmax: int) -> np.ndarray:
    """B harmonics (channel, mode) in µK_CMB, with no beam."""
    components = _components(_Painter(rng, lmax))

    def emission(ghz: float) -> np.ndarray:
        total = components[0](ghz)
        for component in components[1:]:
            total += component(ghz)
        return total

    return np.stack([rough_b_modes(instrument.observe(emission, c), lmax) for c in range(len(instrument))])

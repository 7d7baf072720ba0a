"""The components of a random Galaxy.

FAMILY holds its ranges. docs/galaxies.md shows that table, and a run records it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import iadd
from types import MappingProxyType
from typing import Literal

import numpy as np

from hpcsim.bmode.emission import (
    DUST_GHZ,
    ame_spectrum,
    dust_spectrum,
    modified_black_body,
    synchrotron_spectrum,
)
from hpcsim.bmode.galaxy.fields import FieldBatch, FieldSampler, Later, nside_for, rms_of, unit_rms
from hpcsim.bmode.harmonics import Modes
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.transforms import rough_transform
from hpcsim.engine.device import Array, fetch, namespace

FAMILY_VERSION = 1  # of how a Galaxy is drawn from the ranges, which runs record too
DUST_RMS = 11.7  # µK_RJ in Q or U at 353 GHz, over the full sky
SYNCHROTRON_RMS = 30.5  # the same at 23 GHz


@dataclass(frozen=True)
class Range:
    """Uniform, uniform in the logarithm, or the square of a uniform, which favours the low end."""

    low: float
    high: float
    meaning: str
    law: Literal["uniform", "log", "squared"] = "uniform"

    def __post_init__(self) -> None:
        if not self.low <= self.high or (self.law == "log" and self.low <= 0):
            raise ValueError(f"[{self.low}, {self.high}] is no range for: {self.meaning}")

    def draw(self, rng: np.random.Generator) -> float:
        if self.law == "log":
            return self.low * (self.high / self.low) ** rng.random()
        return self.low + (self.high - self.low) * rng.random() ** (2 if self.law == "squared" else 1)


FAMILY = MappingProxyType(
    {
        "b_over_e": Range(0.3, 0.8, "Power in B over that in E, of each pattern"),
        "bulge": Range(0, 1.2, "The plane is exp of this brighter at the centre"),
        "clumps": Range(0.2, 0.7, "The rms of the log-normal clumps' logarithm"),
        "dust_amplitude": Range(
            0.5, 2, "Times 11.7 µK_RJ rms at 353 GHz, the level of the Planck-based templates", "log"
        ),
        "dust_slope": Range(-2.9, -2.0, "Of C_ell; Planck finds about -2.5"),
        "dust_thickness_deg": Range(2, 12, "Of the plane", "log"),
        "dust_contrast": Range(5, 80, "The plane over the halo", "log"),
        "dust_layers": Range(1, 3, "Clouds along a line of sight, each with its own angles and spectrum"),
        "dust_alignment": Range(0.3, 1, "A layer's correlation with the common angles"),
        "dust_beta": Range(1.35, 1.8, "Of each layer, about Planck's mean of 1.54"),
        "dust_kelvin": Range(15, 23, "Of each layer, about Planck's mean of 19.6 K"),
        "dust_beta_scatter": Range(0, 0.35, "Its rms over the sky; poorly measured, so wide", "squared"),
        "dust_kelvin_scatter": Range(0, 0.17, "The same, as a share"),
        "dust_variation_slope": Range(-3, 0, "Of the C_ell of both"),
        "dust_kelvin_link": Range(-0.8, 0.2, "Their correlation: fitted temperatures fall where beta rises"),
        "decorrelated_share": Range(
            0, 0.3, "The share of skies with dust that no few layers describe is the high end"
        ),
        "decorrelation_length": Range(5, 500, "Of that dust, in ln(frequency)", "log"),
        "synchrotron_amplitude": Range(
            0.5, 2, "Times 30.5 µK_RJ rms at 23 GHz, the level of the WMAP-based templates", "log"
        ),
        "synchrotron_slope": Range(-3.2, -2.2, "Of C_ell"),
        "synchrotron_thickness_deg": Range(3, 20, "Of the plane", "log"),
        "synchrotron_contrast": Range(2, 20, "The plane over the halo", "log"),
        "synchrotron_alignment": Range(0, 0.4, "Its correlation with dust: both follow one magnetic field"),
        "synchrotron_index": Range(-3.2, -2.85, "Of its spectrum"),
        "synchrotron_index_scatter": Range(0, 0.25, "Its rms over the sky", "squared"),
        "synchrotron_variation_slope": Range(-3.5, -1, "Of the C_ell of the index"),
        "synchrotron_curvature": Range(-0.1, 0.05, "Ageing electrons steepen the spectrum"),
        "ame_amplitude": Range(
            0.5, 30, "µK_RJ rms at 23 GHz, with the dust's angles; only upper limits are known", "log"
        ),
        "ame_peak_ghz": Range(18, 32, "In intensity"),
        "ame_peak_scatter": Range(0, 0.2, "Its rms over the sky, as a share"),
        "ame_variation_slope": Range(-3, -1, "Of the C_ell of the peak"),
        "ame_width": Range(0.35, 0.6, "In ln(frequency)"),
    }
)

Emission = Callable[[float], Array]  # GHz -> Q and U (2, pixel) in µK_RJ
_BATCH_PIXELS = 50_000  # of the Galaxies that are painted at once


# Each component draws its numbers, and returns the function that paints it.


def _dust_layer(paint: FieldSampler, beta_scatter: float) -> Callable[[Array], Emission]:
    pattern = paint.variation(slope := paint.draw("dust_variation_slope"))
    mean_beta, link, other = paint.draw("dust_beta"), paint.draw("dust_kelvin_link"), paint.variation(slope)
    mean_kelvin, kelvin_scatter = paint.draw("dust_kelvin"), paint.draw("dust_kelvin_scatter")

    def painted(stokes: Array) -> Emission:
        beta = mean_beta + beta_scatter * (shared := pattern())
        kelvin = mean_kelvin * paint.xp.exp(
            kelvin_scatter * (link * shared + math.sqrt(1 - link**2) * other())
        )
        amplitude = stokes / modified_black_body(DUST_GHZ, beta, kelvin)
        return lambda ghz: amplitude * modified_black_body(ghz, beta, kelvin)

    return painted


def _decorrelation(paint: FieldSampler, slope: float) -> Callable[[Array], Emission]:
    """Dust with other angles, which makes the correlation with 353 GHz about 1 - x²/2, x = ln(nu/353)/length."""
    length, patterns = paint.draw("decorrelation_length"), [paint.pattern(slope) for _ in range(2)]

    def painted(brightness: Array) -> Emission:
        first, second = (brightness * pattern() for pattern in patterns)

        def emission(ghz: float) -> Array:
            x, mean = math.log(ghz / DUST_GHZ) / length, dust_spectrum(ghz)
            return first * (x * mean) + second * (x**2 / math.sqrt(2) * mean)

        return emission

    return painted


def _synchrotron(paint: FieldSampler, angles: Later) -> Callable[[], Emission]:
    draw, envelope, clumps = paint.draw, paint.envelope("synchrotron"), paint.clumps()
    own = paint.blend(angles, draw("synchrotron_alignment"), draw("synchrotron_slope"))
    rms = SYNCHROTRON_RMS * draw("synchrotron_amplitude")
    mean, scatter = draw("synchrotron_index"), draw("synchrotron_index_scatter")
    variation, curvature = paint.variation(draw("synchrotron_variation_slope")), draw("synchrotron_curvature")

    def painted() -> Emission:
        stokes, index = rms * unit_rms(envelope * clumps() * own()), mean + scatter * variation()
        return lambda ghz: stokes * synchrotron_spectrum(ghz, index, curvature)

    return painted


def _ame(paint: FieldSampler) -> Callable[[Array], Emission]:
    draw, rms, clumps = paint.draw, paint.draw("ame_amplitude"), paint.clumps()
    mean, scatter = math.log(draw("ame_peak_ghz")), draw("ame_peak_scatter")
    variation, width = paint.variation(draw("ame_variation_slope")), draw("ame_width")

    def painted(dust: Array) -> Emission:
        stokes, log_peak = rms * unit_rms(dust * clumps()), mean + scatter * variation()
        return lambda ghz: stokes * ame_spectrum(ghz, log_peak, width)

    return painted


def _galaxy(
    canvas: FieldBatch, rng: np.random.Generator, family: Mapping[str, Range]
) -> Callable[[], Emission]:
    paint = FieldSampler(canvas, rng, lambda name: family[name].draw(rng))
    draw, count = paint.draw, family["dust_layers"]
    slope, envelope, clumps = draw("dust_slope"), paint.envelope("dust"), paint.clumps()
    angles = cache(paint.pattern(slope))
    shares = rng.dirichlet(np.ones(rng.integers(int(count.low), int(count.high) + 1)))
    blends = [paint.blend(angles, draw("dust_alignment"), slope) for _ in shares]
    rms, scatter = DUST_RMS * draw("dust_amplitude"), draw("dust_beta_scatter")
    dust = [_dust_layer(paint, scatter) for _ in shares]
    further = [_decorrelation(paint, slope)] if rng.random() < family["decorrelated_share"].high else []
    synchrotron, ame = _synchrotron(paint, angles), _ame(paint)

    def painted() -> Emission:
        dusty = envelope * clumps()
        layers = [math.sqrt(share) * dusty * blend() for share, blend in zip(shares, blends, strict=True)]
        scale = rms / rms_of(sum(layers[1:], start=layers[0]))
        first, *others = [one(scale * layer) for one, layer in zip(dust, layers, strict=True)]
        others += [*(one(scale * dusty) for one in further), synchrotron(), ame(layers[0])]
        return lambda ghz: reduce(iadd, (other(ghz) for other in others), first(ghz))

    return painted


def paint_galaxies(
    rngs: Sequence[np.random.Generator],
    instrument: Instrument,
    lmax: int,
    family: Mapping[str, Range] = FAMILY,
) -> Array:
    """Harmonics (Galaxy, channel, E and B, mode) in µK_CMB with no beam, on the current device."""
    canvas = FieldBatch(lmax)
    galaxies, like = [_galaxy(canvas, rng, family) for rng in rngs], canvas.coordinates
    shape = len(rngs), len(instrument), 2
    maps = namespace(like).empty((*shape, like.shape[1]), dtype=like.dtype, device=like.device)
    for own, emission in zip(maps, (painted() for painted in galaxies), strict=True):
        for channel in range(len(instrument)):
            own[channel] = instrument.observe(emission, channel)
    return rough_transform(canvas.nside, lmax, 2).integrate(maps.reshape(*shape[:2], -1)).reshape(*shape, -1)


def galaxy_modes(
    rngs: Sequence[np.random.Generator],
    instrument: Instrument,
    lmax: int,
    family: Mapping[str, Range] = FAMILY,
) -> Iterator[Modes]:
    """The same on the host, as (channel, mode) in float64, a few at a time."""
    step = max(_BATCH_PIXELS // (12 * nside_for(lmax) ** 2), 1)
    for start in range(0, len(rngs), step):
        for alm in fetch(paint_galaxies(rngs[start : start + step], instrument, lmax, family)):
            yield Modes(alm[:, 1].astype(float), alm[:, 0].astype(float))


def random_galaxy(rng: np.random.Generator, instrument: Instrument, lmax: int) -> np.ndarray:
    """B alone."""
    return next(galaxy_modes([rng], instrument, lmax)).b

"""The forward model: observed = effects(CMB + foreground) + noise, as harmonics under the common window."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcsim.bmode.harmonics import LMIN, Modes, per_mode
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.sky.foregrounds import RandomGalaxy
from hpcsim.bmode.sky.noise import WhiteNoise
from hpcsim.bmode.sky.parts import Effect, Foreground, Noise
from hpcsim.bmode.sky.sets import SkySet
from hpcsim.bmode.theory import Theory
from hpcsim.engine.streams import normals, stream

BLOCK = 10  # realizations that share a random stream; part of the stored format

Term = tuple[Foreground, np.random.Generator]  # one of the foregrounds that add up to a Galaxy


def blocks(rows: range) -> list[range]:
    """Rows that start at a multiple of BLOCK, a stream's worth at a time."""
    assert rows.start % BLOCK == 0
    return [range(start, min(start + BLOCK, rows.stop)) for start in range(rows.start, rows.stop, BLOCK)]


def first_blocks(sky_set: SkySet, most: int) -> list[range]:
    """Those that hold the first skies of each r of a grid."""
    each = sky_set.size // len(sky_set.grid)
    return [block for block in blocks(range(sky_set.size)) if any(row % each < most for row in block)]


@dataclass(frozen=True, kw_only=True)
class ForwardModel:
    """Of one set of realizations, a block at a time. `window` is from ell = 0, and `effects` are by name.

    E is drawn only `with_e`, and never changes B.
    """

    instrument: Instrument
    window: np.ndarray
    theory: Theory
    set: SkySet
    noise: Noise
    effects: Mapping[str, Effect]
    with_e: bool = False
    uneven: Callable[[Modes], Modes] | None = None  # gives even noise the pattern of the hits

    @property
    def lmax(self) -> int:
        return len(self.window) - 1

    @cached_property
    def _mode_window(self) -> np.ndarray:
        return per_mode(self.window[LMIN:])

    def _stream(self, component: str, block: range) -> np.random.Generator:
        return stream(self.set.seed, self.set.name, component, block.start // BLOCK)

    def draw_cmb(self, block: range, r: np.ndarray) -> Modes:
        """(realization, mode) in float32."""

        def field(component: str, cl: np.ndarray) -> np.ndarray:
            sigma = per_mode((np.sqrt(cl) * self.window[LMIN:]).astype(np.float32))
            return normals(self._stream(component, block), *sigma.shape) * sigma

        is_family = self.set.flaws and self.set.flaws.is_family
        lensing = self._stream("lensing", block).uniform(0, 2, (len(block), 1)) if is_family else 1.0
        b = field("cmb", self.set.spectrum(self.theory, r, lensing))
        return Modes(b, field("cmb e", self.theory.e_spectrum(r) * self.set.has_cmb) if self.with_e else None)

    def draw_noise(self, block: range, component: str = "noise") -> Modes:
        """(realization, channel, mode) in float32."""
        noise = self.noise.draw(
            self._stream(component, block), self.instrument, self.lmax, len(block), with_e=self.with_e
        )
        window = self._mode_window.astype(np.float32)
        scale = np.ones_like(window) if self.uneven else window
        if scatter := self.set.noise_scatter:
            depth = self._stream("depth", block).uniform(1 - scatter, 1 + scatter, (*noise.b.shape[:2], 1))
            scale = scale * depth.astype(np.float32)
        if flaws := self.set.flaws:
            factors = flaws.noise_factors(
                self._stream("noise flaws", block), self.instrument, self.lmax, len(block)
            )
            scale = scale * per_mode(factors.astype(np.float32))
        is_ours = type(self.noise) is WhiteNoise  # a user's part may keep its arrays
        noise = noise.only(e=self.with_e).map(
            lambda field: np.multiply(field, scale, dtype=np.float32, out=field if is_ours else None)
        )
        return self.uneven(noise).map(lambda field: field * window) if self.uneven else noise

    def draw_nulls(self, block: range, splits: int) -> Modes | None:
        """(realization, null, channel, mode): the differences of splits, scaled to have the noise of their mean."""
        nulls = [self.draw_noise(block, f"null {number}") for number in range(1, splits)]
        return Modes.combine(lambda *fields: np.stack(fields, axis=1), *nulls) if nulls else None

    def draw_foregrounds(self, sums: Sequence[Sequence[Term]]) -> Iterator[Modes]:
        """Each (channel, mode) in float64. The random Galaxies among their terms are painted in batches."""
        terms = [term for own in sums for term in own]
        batches = {
            id(galaxy): galaxy.draw_many(
                [rng for part, rng in terms if part is galaxy], self.instrument, self.lmax
            )
            for galaxy in {part for part, _ in terms if type(part) is RandomGalaxy}
        }
        for own in sums:
            drawn = [
                next(batches[id(part)])
                if id(part) in batches
                else part.draw(rng, self.instrument, self.lmax, with_e=self.with_e)
                for part, rng in own
            ]
            yield Modes.combine(lambda *fields: sum(fields) * self._mode_window, *drawn).only(e=self.with_e)

    def observe(self, block: range, cmb: Modes, foregrounds: Sequence[Modes], noise: Modes) -> Modes:
        """(realization, channel, mode) in float64, with a foreground for each. Without effects, maps add up too."""
        from hpcsim.bmode.sky.total import add_up

        effects = {f"effect {name}": effect for name, effect in self.effects.items()}
        if self.set.flaws and self.set.flaws.calibration:
            effects["calibration flaws"] = self.set.flaws.calibration

        def total(cmb: np.ndarray, noise: np.ndarray, *foregrounds: np.ndarray) -> np.ndarray:
            return add_up(cmb, foregrounds, None if effects else noise)

        sky = Modes.combine(total, cmb, noise, *foregrounds)
        for name, effect in effects.items():
            sky = effect.apply(self._stream(name, block), self.instrument, sky)
        return Modes.combine(np.add, sky, noise) if effects else sky

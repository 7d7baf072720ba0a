"""The built-in foregrounds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpcsim.bmode.galaxy import FAMILY, galaxy_modes
from hpcsim.bmode.harmonics import Modes
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.sky.pysm import pysm_sky

MAX_DRAWS = 200  # of d6. A set with more Galaxies takes them in turn


class RandomGalaxy:
    """The family of hpcsim.bmode.galaxy. Each keyword replaces the ends of the range of that name."""

    def __init__(self, **ends: tuple[float, float]) -> None:
        if unknown := sorted(set(ends) - set(FAMILY)):
            raise ValueError(f"{unknown[0]} is none of the ranges: {', '.join(FAMILY)}")
        self.family = FAMILY | {
            name: replace(FAMILY[name], low=low, high=high) for name, (low, high) in ends.items()
        }

    def draw(self, rng: np.random.Generator, instrument: Instrument, lmax: int, *, with_e: bool) -> Modes:
        return next(self.draw_many([rng], instrument, lmax))

    def draw_many(
        self, rngs: Sequence[np.random.Generator], instrument: Instrument, lmax: int
    ) -> Iterator[Modes]:
        return galaxy_modes(rngs, instrument, lmax, self.family)


@dataclass(frozen=True, kw_only=True)
class PySMSky:
    """Presets such as d1s1a2. Only d6 is random: pysm3 is slow, so all its `draws` are made and cached at once."""

    preset: str
    nside: int | None = None
    seed: int = 0
    draws: int = 1
    index: int = 0

    def _computed(self, instrument: Instrument, lmax: int) -> tuple[Modes, dict[str, str]]:
        draws = min(self.draws, MAX_DRAWS)
        return pysm_sky(self.preset, instrument, lmax, nside=self.nside, seed=self.seed, draws=draws)

    def checksums(self, instrument: Instrument, lmax: int) -> dict[str, str]:
        return self._computed(instrument, lmax)[1]

    def draw(self, rng: np.random.Generator, instrument: Instrument, lmax: int, *, with_e: bool) -> Modes:
        return self._computed(instrument, lmax)[0].map(lambda field: field[self.index % MAX_DRAWS])

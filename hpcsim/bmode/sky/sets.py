"""A set of realizations: which r, which foreground and which split each one has."""

from dataclasses import dataclass

import numpy as np

from hpcsim.bmode.harmonics import LMIN
from hpcsim.bmode.sky.priors import Prior
from hpcsim.bmode.sky.systematics import Systematics
from hpcsim.bmode.theory import Theory
from hpcsim.engine.streams import stream

TRAIN, VALIDATION, TEST = 0, 1, 2
CALIBRATION_LIMITS = (0.1, 0.003)
_VALUES_PER_STREAM = 1000


@dataclass(frozen=True, kw_only=True)
class SkySet:
    """One group of the stores. r is drawn from `prior`, or else takes each of `grid` in turn."""

    name: str
    seed: int
    size: int
    foregrounds: tuple[str, ...]
    draws: int = 1  # of each foreground
    crossed: bool = False  # every realization is observed through every foreground
    prior: Prior | None = None
    grid: tuple[float, ...] = ()
    lensing: float
    noise_scatter: float = 0.0
    label: str = ""
    as_maps: bool = False  # how its CMB and noise are stored
    flaws: Systematics | None = None
    has_cmb: bool = True
    bump: tuple[int, int, float] | None = None  # a factor on BB, from one multipole to another

    @property
    def needs_e(self) -> bool:
        return bool(self.flaws and self.flaws.calibration and self.flaws.calibration.needs_e)

    def spectrum(
        self, theory: Theory, r: float | np.ndarray, lensing: float | np.ndarray = 1.0
    ) -> np.ndarray:
        """BB (..., ell), with a further factor on the set's lensing."""
        cl = theory.spectrum(r, lensing=self.lensing * lensing) * self.has_cmb
        if self.bump:
            first, last, factor = self.bump
            cl[..., first - LMIN : last + 1 - LMIN] *= factor
        return cl

    @property
    def models(self) -> int:
        return len(self.foregrounds) * self.draws

    @property
    def terms(self) -> list[str]:
        """The names in its foregrounds, each of which may be a sum such as mydust+s1."""
        return sorted({name for foreground in self.foregrounds for name in foreground.split("+")})

    def _value(self, rows: range) -> tuple[np.ndarray, int]:
        """Which value of r each realization has, and how many there are."""
        repeats = repeats_of(self.prior, self.size) if self.prior else self.size // len(self.grid)
        return np.arange(rows.start, rows.stop) // repeats, -(-self.size // repeats)

    def r(self, rows: range) -> np.ndarray:
        value = self._value(rows)[0]
        if self.prior is None:
            return np.array(self.grid)[value]
        blocks = range(value[0] // _VALUES_PER_STREAM, value[-1] // _VALUES_PER_STREAM + 1)
        uniform = np.concatenate(
            [stream(self.seed, self.name, "r", b).random(_VALUES_PER_STREAM) for b in blocks]
        )
        return self.prior.draw(value, uniform[value - blocks[0] * _VALUES_PER_STREAM])

    def foreground_index(self, rows: range) -> np.ndarray:
        if self.prior is None:
            return np.arange(rows.start, rows.stop) % self.models
        value, values = self._value(rows)
        return value * self.models // values

    def split(self, rows: range) -> np.ndarray:
        """80/10/10, keeping together the realizations of one r, and of one Galaxy where there are many."""
        unit = self.foreground_index(rows) if self.models > 1 else self._value(rows)[0]
        turn = (unit + unit // 20) % 10  # the shift gives each piece of the prior its turn
        return np.select([turn == 8, turn == 9], [VALIDATION, TEST], TRAIN)


def repeats_of(prior: Prior, size: int) -> int:
    return max(min(prior.repeats, size // 10), 1)  # a small set still needs ten values to split

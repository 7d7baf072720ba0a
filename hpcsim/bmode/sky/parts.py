"""The three kinds of part from which a sky is observed. docs/parts.md shows how to write one.

All work on real harmonics in µK_CMB, and take every random number from `rng`. With `with_e` false, E may be left
out. B must be the same either way: draw what it needs first, or always draw both.
"""

from typing import Protocol

import numpy as np

from hpcsim.bmode.harmonics import Modes
from hpcsim.bmode.instrument import Instrument


class Foreground(Protocol):
    def draw(self, rng: np.random.Generator, instrument: Instrument, lmax: int, *, with_e: bool) -> Modes:
        """One Galaxy (channel, mode), with no beam."""


class Noise(Protocol):
    def draw(
        self, rng: np.random.Generator, instrument: Instrument, lmax: int, count: int, *, with_e: bool
    ) -> Modes:
        """(realization, channel, mode), with each channel's own beam divided out."""


class Effect(Protocol):
    """What the instrument does to the sky before noise is added. One that sets `needs_e = False` gets no E."""

    def apply(self, rng: np.random.Generator, instrument: Instrument, sky: Modes) -> Modes:
        """To the CMB plus the foreground (realization, channel, mode), under the common window."""

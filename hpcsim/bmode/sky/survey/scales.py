"""Which multipoles a survey measures, and in which bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcsim.bmode.harmonics import LMIN
from hpcsim.bmode.ilc import bin_averages

LAST_LOW = 12


@dataclass(frozen=True)
class Scales:
    """`width` is the narrowest bin that the footprint resolves. A step is one multipole if that is 1, or else a band.

    Edges are [low, high), and an axis `ell` always starts at 2.
    """

    lmin: int
    lmax: int
    width: int = 1

    @property
    def last_low(self) -> int:
        """Up to it, the data are kept as modes with a dense covariance. Above it, they are a spectrum."""
        return max(min(LAST_LOW, self.lmax // 3) * (self.width == 1), self.lmin - 1)

    @property
    def has_low(self) -> bool:
        return self.last_low >= self.lmin

    @property
    def high(self) -> slice:
        """Of an axis `ell`."""
        return slice(self.last_low + 1 - LMIN, None)

    @cached_property
    def edges(self) -> list[int]:
        """Of the band powers. One is where the high multipoles begin."""
        inner = (edge for edge in (4, 7, 10) if self.lmin + 1 < edge < self.last_low)
        edges, end = sorted({self.lmin, *inner, self.last_low + 1}), self.lmax - max(3, 2 * self.width // 3)
        while (edge := max(edges[-1] * 5 // 4, edges[-1] // 8 * 8 + 8, edges[-1] + self.width)) < end:
            edges.append(edge)
        return [*edges, self.lmax + 1]

    @property
    def steps(self) -> Sequence[int]:
        return range(self.lmin, self.lmax + 2) if self.width == 1 else self.edges

    @property
    def low_steps(self) -> int:
        return self.last_low + 1 - self.lmin

    @cached_property
    def step_averages(self) -> np.ndarray:
        """(step, ell): the mean over each step's modes."""
        return bin_averages(self.steps)

    @cached_property
    def step_modes(self) -> np.ndarray:
        """On the whole sky."""
        return np.diff(np.square(self.steps))

    @cached_property
    def step_bands(self) -> np.ndarray:
        """The band that each step lies in."""
        return np.searchsorted(self.edges, self.steps[:-1], side="right") - 1

    @cached_property
    def band_averages(self) -> np.ndarray:
        """(band, step)."""
        modes = self.step_modes * (self.step_bands == np.arange(len(self.edges) - 1)[:, None])
        return modes / modes.sum(axis=1, keepdims=True)

    @cached_property
    def members(self) -> np.ndarray:
        """(ell, step): 1 for each multipole's step. Those below lmin count as the first."""
        step = np.searchsorted(self.steps, np.arange(LMIN, self.lmax + 1), side="right") - 1
        return np.eye(len(self.step_modes))[step.clip(0)]

    @property
    def ell(self) -> np.ndarray:
        """Of each step."""
        ell = np.arange(LMIN, self.lmax + 1)
        return ell[self.lmin - LMIN :] if self.width == 1 else self.step_averages @ ell

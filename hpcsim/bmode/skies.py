"""The stored skies of a set, whether they were kept as maps or as seeds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from hpcsim.bmode.harmonics import LMIN, per_mode
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.sets import SkySet
from hpcsim.bmode.simulation import BLOCK, Simulator, blocks
from hpcsim.bmode.theory import Theory
from hpcsim.engine.study import Reader


@dataclass(frozen=True)
class Batch:
    """A block of realizations under the common window. The last axis is pixels or modes, as stored."""

    rows: range
    cmb: np.ndarray  # (realization, sample)
    noise: np.ndarray  # (realization, channel, sample)
    views: list[
        list[np.ndarray]
    ]  # for each foreground of a crossed set, or once: one foreground a realization

    def observed(self, view: int) -> np.ndarray:
        """(realization, channel, sample) in float64."""
        total = np.empty(self.noise.shape)
        parts = zip(total, self.noise, self.cmb.astype(np.float64), self.views[view], strict=True)
        for sky, noise, cmb, foreground in parts:  # a sky at a time stays in cache
            sky[:] = noise
            sky += cmb
            sky += foreground
        return total


class Skies:
    def __init__(self, observatory: Observatory, sky_set: SkySet, sims: Reader) -> None:
        self.observatory, self.set, self._sims = observatory, sky_set, sims
        self.are_maps = observatory.job.simulation.storage == "maps"

    def read(self, name: str, rows: range | None = None) -> np.ndarray:
        return self._sims.read(self.set.name, name, rows)

    def _read_model(self, model: int) -> np.ndarray:
        name = "foreground" if self.are_maps else "foreground_alm"
        return self.read(name, range(model, model + 1))[0].copy()

    @cached_property
    def window(self) -> np.ndarray:
        return self.read("window")

    @cached_property
    def theory(self) -> Theory:
        return Theory(self.read("theory"))

    def batches(self, rows: range) -> Iterator[Batch]:
        simulator = Simulator(self.observatory, self.set, self.theory, self.window)
        # Not an attribute: that would be a reference cycle, and each task's Galaxies would outlive it.
        foreground = lru_cache(self.set.models if self.set.prior is None else BLOCK)(self._read_model)
        for block in blocks(rows):
            if self.set.crossed:
                views = [[foreground(model)] * len(block) for model in range(self.set.models)]
            else:
                views = [[foreground(model) for model in self.read("foreground_index", block).tolist()]]
            if self.are_maps:
                yield Batch(block, self.read("cmb", block), self.read("noise", block), views)
            else:
                yield Batch(block, simulator.cmb(block, self.read("r", block)), simulator.noise(block), views)

    def harmonics(self, samples: np.ndarray) -> np.ndarray:
        """Of any part of a batch, still under the window."""
        return self.observatory.sphere.analyze(samples) if self.are_maps else samples

    def one(self, realization: int, view: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The harmonics of the observed channels and of the CMB, with the window divided out."""
        batch = next(self.batches(range(realization - realization % BLOCK, realization + 1)))
        window = per_mode(self.window[LMIN:])
        return self.harmonics(batch.observed(view)[-1]) / window, self.harmonics(batch.cmb[-1]) / window

"""The stored skies of a set, whether they were kept as maps or as seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcsim.bmode.harmonics import LMIN, Modes, per_mode
from hpcsim.bmode.pipeline.assembly import Assembly
from hpcsim.bmode.sky.observe import BLOCK, blocks
from hpcsim.bmode.sky.sets import SkySet
from hpcsim.bmode.sky.survey.coverage import ObservedAlm
from hpcsim.bmode.theory import Theory
from hpcsim.engine.study import Reader

if TYPE_CHECKING:
    from hpcsim.bmode.inference.likelihood.posterior import Priors


@dataclass(frozen=True)
class Batch:
    """A block of realizations under the common window. The last axis is pixels or modes, as stored."""

    rows: range
    cmb: Modes  # (realization, sample)
    noise: Modes  # (realization, channel, sample)
    views: list[list[Modes]]  # for each foreground of a crossed set, or once: one foreground a realization


def stacked_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


class Skies:
    def __init__(self, assembly: Assembly, sky_set: SkySet, sims: Reader, *, with_e: bool) -> None:
        self.observatory, self.set, self._sims = assembly.observatory, sky_set, sims
        self.are_maps, self._job = sky_set.as_maps, assembly.job
        self._galaxies: dict[bool, list[ObservedAlm]] = {}
        theory = Theory(self.read("theory"), self.read("theory_e") if with_e else None)
        self.model = assembly.forward_model(sky_set, theory, self.read("window"), with_e=with_e)

    def read(self, name: str, rows: range | None = None) -> np.ndarray:
        return self._sims.read(self.set.name, name, rows)

    def priors(self) -> Priors:
        from hpcsim.bmode.inference.likelihood.posterior import Priors

        return Priors(
            theory=self.model.theory.up_to(self.observatory.lmax),
            tau_slope=self.read("tau_slope")[self.observatory.ell],
            lensing=self._job.sky.lensing,
            **self._job.priors.model_dump(),
        )

    def _read_foreground(self, model: int) -> Modes:
        names = (
            ["foreground"] if self.are_maps else ["foreground_alm", *["foreground_e_alm"] * self.model.with_e]
        )
        return Modes(*(self.read(name, range(model, model + 1))[0].copy() for name in names))

    def batches(self, rows: range) -> Iterator[Batch]:
        # Not an attribute: that would be a reference cycle, and each task's Galaxies would outlive it.
        foreground = lru_cache(self.set.models if self.set.prior is None else BLOCK)(self._read_foreground)
        for block in blocks(rows):
            if self.set.crossed:
                views = [[foreground(model)] * len(block) for model in range(self.set.models)]
            else:
                views = [[foreground(model) for model in self.read("foreground_index", block).tolist()]]
            if self.are_maps:
                yield Batch(block, Modes(self.read("cmb", block)), Modes(self.read("noise", block)), views)
            else:
                yield Batch(
                    block,
                    self.model.draw_cmb(block, self.read("r", block)),
                    self.model.draw_noise(block),
                    views,
                )

    def observed(self, batch: Batch, view: int) -> Modes:
        return self.model.observe(batch.rows, batch.cmb, batch.views[view], batch.noise)

    def harmonics(self, samples: np.ndarray) -> np.ndarray:
        """Of any part of a batch, still under the window."""
        return self.observatory.sphere.analyze(samples) if self.are_maps else samples

    def _bare(self, modes: Modes) -> Modes:
        """With the window divided out."""
        window = per_mode(self.model.window[LMIN:])
        return modes.map(lambda field: self.harmonics(field) / window)

    def nulls(self, block: range) -> Modes | None:
        nulls = self.model.draw_nulls(block, self.observatory.splits)
        return nulls and self._bare(nulls)

    def _pure(self, sky: Modes) -> Modes:
        return self._bare(sky).map(
            lambda field: self.observatory.coverage.pure(field, self.observatory.beams)
        )

    def _see(self, sky: Modes, plain: bool) -> ObservedAlm:
        return self.observatory.see(self._bare(sky)) if plain else ObservedAlm(*[self._pure(sky)] * 2)

    def views(self, batch: Batch, *, plain: bool) -> list[ObservedAlm]:
        """Without `plain`, the pure harmonics stand in for the plain ones."""
        if not (self.observatory.coverage.is_cut and self.set.crossed and not self.model.effects):
            return [self._see(self.observed(batch, view), plain) for view in range(len(batch.views))]
        # Windowing is linear and slow, so the skies of a test grid share it for their CMB and noise.
        if plain not in self._galaxies:
            self._galaxies[plain] = [self._see(own[0].map(itemgetter(None)), plain) for own in batch.views]
        rest = Modes.combine(lambda cmb, noise: cmb[:, None].astype(float) + noise, batch.cmb, batch.noise)
        return list(map(self._see(rest, plain).plus, self._galaxies[plain]))

    def see(self, batch: Batch, *, plain: bool = True) -> tuple[np.ndarray, list[ObservedAlm]]:
        """The true CMB's pure B, and each view with the differences of its splits."""
        nulls = self.model.draw_nulls(batch.rows, self.observatory.splits)
        nulls = nulls and self._pure(nulls)
        cmb = self.observatory.coverage.pure(self._bare(batch.cmb.only(e=False)).b)
        return cmb, [view._replace(nulls=nulls) for view in self.views(batch, plain=plain)]

    def seen(self, rows: range, *, plain: bool = True) -> Iterator[tuple[np.ndarray, list[ObservedAlm]]]:
        """The same for each block."""
        return (self.see(batch, plain=plain) for batch in self.batches(rows))

    def one(self, realization: int, view: int = 0) -> tuple[Modes, Modes, Modes | None]:
        """The harmonics of the observed channels, of the CMB and of the nulls, on the whole sky and with no window."""
        row = realization % BLOCK
        batch = next(self.batches(range(realization - row, min(realization - row + BLOCK, self.set.size))))
        observed, cmb = (
            self._bare(modes.map(itemgetter(row))) for modes in (self.observed(batch, view), batch.cmb)
        )
        nulls = None if self.are_maps else self.nulls(batch.rows)
        return observed, cmb, nulls and nulls.map(itemgetter(row))

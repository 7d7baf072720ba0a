"""Plugs the B-mode study into the engine."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcsim.bmode import layout
from hpcsim.bmode.instrument import read_instrument
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.pysm import peak_bytes, pysm_sky
from hpcsim.bmode.reduction import Reducer, reduce_rows
from hpcsim.bmode.sets import SkySet, sky_sets
from hpcsim.bmode.settings import BModeJob
from hpcsim.bmode.simulation import Simulator, blocks, foreground
from hpcsim.bmode.skies import Skies
from hpcsim.bmode.theory import Theory, compute_theory
from hpcsim.engine.arrays import cached
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import did_you_mean, plain
from hpcsim.engine.product import recorded

if TYPE_CHECKING:
    from hpcsim.engine.lesson import Lesson
    from hpcsim.engine.page import Page
    from hpcsim.engine.study import Group, Reader, Results


class BModeStudy:
    job_type = BModeJob

    def __init__(self, job: BModeJob) -> None:
        self.job, self.observatory, self.sets = job, Observatory(job), sky_sets(job)
        self._reducers: dict[str, Reducer] = {}

    @staticmethod
    def as_stored(job: BModeJob, record: Mapping[str, Any]) -> BModeJob:
        """Format 1 left out a table's last channel if its row held the word total. That channel stays out."""
        if record.get("format_version") != 1 or job.instrument.file is None:
            return job
        labels = read_instrument(job.instrument.file.path).labels
        lost = [
            label
            for label in labels
            if f"instrument.{label}" not in record and label not in job.instrument.drop
        ]
        instrument = job.instrument.model_copy(update={"drop": job.instrument.drop + lost})
        return job.model_copy(update={"instrument": instrument}) if len(lost) == 1 else job

    @cached_property
    def theory(self) -> Theory:
        cosmology, lmax = plain(self.job.cosmology), self.job.sky.lmax
        key = cosmology | {"lmax": lmax, "camb": importlib.metadata.version("camb")}
        return Theory(
            cached("theory", key, lambda: {"terms": compute_theory(lmax, **cosmology).terms})["terms"]
        )

    def check_files(self) -> None:
        if self.job.mask.file:
            _ = self.observatory.mask_weights
        if unknown := [
            name for name in self.observatory.unused_columns if name not in self.job.instrument.ignore
        ]:
            raise UserError(
                f"The instrument table has the columns {', '.join(map(repr, unknown))}, which the simulations "
                "cannot model. Remove them, or accept that by listing them in instrument.ignore."
            )

    def preparation_bytes(self) -> int:
        presets = {preset for sky_set in self.sets.values() for preset in sky_set.presets}
        return max((peak_bytes(preset, self.job.sky.pysm_nside) for preset in presets), default=0)

    def prepare(self, group: str) -> dict[str, str]:
        sky, sky_set, checksums = self.job.sky, self.sets[group], dict[str, str]()
        for preset in sky_set.presets:
            options = {"nside": sky.pysm_nside, "seed": self.job.seed, "draws": sky_set.draws}
            checksums |= pysm_sky(preset, self.observatory.instrument, sky.lmax, **options)[1]
        _ = self.theory
        return checksums

    def simulated(self) -> list[Group]:
        return [layout.simulated_group(self.observatory, sky_set) for sky_set in self.sets.values()]

    def simulate(self, group: str, axis: str, rows: range) -> dict[str, np.ndarray]:
        observatory, sky_set, as_maps = (
            self.observatory,
            self.sets[group],
            self.job.simulation.storage == "maps",
        )
        if axis == "ell":
            return {"window": observatory.window}
        if axis == "power":
            return {"theory": self.theory.terms}
        if axis == "model":
            alm = np.stack([foreground(observatory, sky_set, model) for model in rows])
            return {"foreground": observatory.sphere.synthesize(alm)} if as_maps else {"foreground_alm": alm}
        out = {"r": sky_set.r(rows), "foreground_index": sky_set.foreground_index(rows)}
        return out | (self._maps(sky_set, rows, out["r"]) if as_maps else {})

    def _maps(self, sky_set: SkySet, rows: range, r: np.ndarray) -> dict[str, np.ndarray]:
        observatory, pixels = self.observatory, 12 * self.observatory.nside**2
        simulator = Simulator(observatory, sky_set, self.theory, observatory.window)
        noise, cmb = np.empty((len(rows), len(observatory.instrument), pixels), np.float32), []
        for block in blocks(rows):
            part = slice(block.start - rows.start, block.stop - rows.start)
            noise[part] = observatory.sphere.synthesize(simulator.noise(block))
            cmb.append(simulator.cmb(block, r[part]))
        return {"cmb": observatory.sphere.synthesize(np.concatenate(cmb)), "noise": noise}

    def skies(self, group: str, sims: Reader) -> Skies:
        if group not in self.sets:
            raise UserError(f"The run has no group {group!r}. {did_you_mean(group, list(self.sets))}")
        return Skies(self.observatory, self.sets[group], sims)

    def reduced(self) -> list[Group]:
        return [layout.reduced_group(self.observatory, sky_set) for sky_set in self.sets.values()]

    def reduce(self, group: str, axis: str, rows: range, sims: Reader) -> dict[str, np.ndarray]:
        skies = self.skies(group, sims)
        if group not in self._reducers:
            methods = layout.further_ilcs(self.observatory, skies.set)
            self._reducers[group] = Reducer(self.observatory, skies.window, methods)
        return reduce_rows(self._reducers[group], skies, rows)

    def task_name(self, group: str, axis: str) -> str:
        # The dashboard shows the first twelve letters.
        return f"{'training' if group == 'train' else group.partition('-')[0]}-skies-ilc"

    def models(self) -> dict[str, dict[str, Any]]:
        training = self.job.training
        own = {
            "paper": recorded(training.paper) | {"max_epochs": training.max_epochs},
            "robust": recorded(training.robust)
            | {"epochs": min(training.robust.epochs, training.max_epochs)},
        }
        return {name: own[name] | {"training.seed": training.seed} for name in training.estimators}

    def lesson(self, model: str, reduced: Reader) -> Lesson:
        from hpcsim.bmode.estimators import lesson

        return lesson(model, self.observatory, partial(reduced.read, "train"))

    def report(self, results: Results) -> Page:
        from hpcsim.bmode.assessment import Assessment
        from hpcsim.bmode.report import report

        return report(
            Assessment(self.observatory, self.sets, results), self.skies("evaluation", results.sims)
        )

    def apply(self, results: Results, files: Sequence[Path], options: Mapping[str, str]) -> Page:
        from hpcsim.bmode.apply import Analyst, result_page

        if other := [name for name in options if name != "manifest"]:
            raise UserError(f"--{other[0].replace('_', '-')} is for 21-cm spectra. Maps take --manifest.")
        analyst = Analyst(self.observatory, results)
        manifest = Path(options["manifest"]) if "manifest" in options else None
        return result_page(analyst, analyst.from_files(files, manifest))

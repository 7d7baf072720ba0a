"""Plugs the B-mode study into the engine."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcsim.bmode.inference.reduction import Reducer
from hpcsim.bmode.pipeline import layout
from hpcsim.bmode.pipeline.assembly import Assembly
from hpcsim.bmode.pipeline.settings import BModeJob
from hpcsim.bmode.pipeline.stages import reduce_rows, simulate_rows
from hpcsim.bmode.pipeline.stored import Skies
from hpcsim.bmode.sky.priors import PRIORS
from hpcsim.bmode.sky.pysm import peak_bytes
from hpcsim.bmode.theory import Theory, compute_theory
from hpcsim.engine.arrays import cached
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import did_you_mean, plain, recorded
from hpcsim.engine.study import Group, Reader, Results, Study
from hpcsim.engine.training.model import Context, Model

if TYPE_CHECKING:
    import xarray as xr

    from hpcsim.bmode.pipeline.apply import Analyst
    from hpcsim.engine.parts import Source
    from hpcsim.engine.report.page import Page
    from hpcsim.engine.training.lesson import Lesson

_ONLY_ROBUST = "paper is right only on the sky it was trained on. Apply a run of bmode-robust."


class BModeStudy(Study):
    job_type = BModeJob

    def __init__(self, job: BModeJob) -> None:
        self.job, self.assembly, self.sets = job, Assembly(job), layout.sky_sets(job)
        self.observatory = self.assembly.observatory
        self._reducers: dict[str, Reducer] = {}

    @staticmethod
    def as_stored(job: BModeJob, record: Mapping[str, Any]) -> BModeJob:
        """Format 1 read tables by other rules. Its record holds the channels that it found."""
        if record.get("format_version") != 1 or job.instrument.file is None:
            return job
        prefix = "instrument."
        channels = {key.removeprefix(prefix): row for key, row in record.items() if key.startswith(prefix)}
        return job.model_copy(update={"instrument": job.instrument.as_stored(channels)})

    @cached_property
    def theory(self) -> Theory:
        cosmology, lmax = plain(self.job.cosmology), self.job.sky.lmax
        key = cosmology | {"lmax": lmax, "camb": importlib.metadata.version("camb")}
        return Theory(**cached("spectra", key, lambda: vars(compute_theory(lmax, **cosmology))))

    def check_files(self) -> None:
        if self.job.mask.file:
            _ = self.observatory.mask_weights
        if unknown := [
            name for name in self.assembly.unused_columns if name not in self.job.instrument.ignore
        ]:
            raise UserError(
                f"The instrument table has the columns {', '.join(map(repr, unknown))}, which the simulations "
                "cannot model. Remove them, or accept that by listing them in instrument.ignore."
            )
        self.assembly.try_parts(list(self.sets.values()))

    def preparation_bytes(self) -> int:
        presets = {preset for sky_set in self.sets.values() for preset in layout.presets(self.job, sky_set)}
        return max((peak_bytes(preset, self.job.sky.pysm_nside) for preset in presets), default=0)

    def prepare(self, group: str) -> dict[str, str]:
        sky_set, checksums = self.sets[group], dict[str, str]()
        for name in sky_set.terms:
            if read := getattr(self.assembly.foreground(name, sky_set), "checksums", None):
                prefix = f"{name}/" * (name in self.job.parts)
                checksums |= {
                    prefix + k: v for k, v in read(self.observatory.instrument, self.job.sky.lmax).items()
                }
        _ = self.theory
        return checksums

    def simulated(self) -> list[Group]:
        return [layout.simulated_group(self.job, self.observatory, sky_set) for sky_set in self.sets.values()]

    def simulate(self, group: str, axis: str, rows: range) -> dict[str, np.ndarray]:
        return simulate_rows(self.assembly, self.sets[group], self.theory, axis, rows)

    def skies(self, group: str, sims: Reader, *, with_e: bool = False) -> Skies:
        if group not in self.sets:
            raise UserError(f"The run has no group {group!r}. {did_you_mean(group, list(self.sets))}")
        return Skies(self.assembly, self.sets[group], sims, with_e=with_e or self.assembly.effects_need_e)

    def reduced(self) -> list[Group]:
        return [layout.reduced_group(self.job, self.observatory, sky_set) for sky_set in self.sets.values()]

    def reduce(self, group: str, axis: str, rows: range, sims: Reader) -> dict[str, np.ndarray]:
        skies = self.skies(group, sims)
        if group not in self._reducers:
            self._reducers[group] = Reducer(
                self.observatory,
                skies.model.window,
                with_features=self.job.has_robust,
                methods=layout.further_ilcs(self.job, skies.set),
                needlet_bias=self.job.ilc.needlet_bias,
            )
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
        from hpcsim.bmode.pipeline.lessons import paper_lesson, robust_lesson

        return (paper_lesson if model == "paper" else robust_lesson)(self.job, self.observatory, reduced)

    def context(self, model: str, sims: Reader) -> Context:
        """The mask and the ranges of the checks are among the weights."""
        job, instrument = self.job, self.observatory.instrument
        arrays = {
            f"instrument.{name}": values for name, values in vars(instrument).items() if name != "labels"
        }
        notes = {
            "labels": list(instrument.labels),
            "dropped": job.instrument.drop,
            "resolution": job.sky.model_dump(include={"nside", "lmax", "beam_fwhm_deg"}),
            "is_masked": self.observatory.is_masked,
            "lensing": job.sky.lensing,
            "prior": PRIORS[job.simulation.r_prior].description,
            "assumptions": self.assembly.assumptions,
        }
        return Context(arrays | {name: sims.read("train", name) for name in ("window", "theory")}, notes)

    def report(self, results: Results) -> Page:
        from hpcsim.bmode.report.assessment import Assessment
        from hpcsim.bmode.report.page import report

        methods = layout.further_ilcs(self.job, self.sets["evaluation"])
        assessment = Assessment(self.observatory, self.sets, results, self.job.training.estimators, methods)
        channels, cmb = self.skies("evaluation", results.sims).one(0)
        return report(assessment, channels.b, cmb.b, self.assembly.assumptions)

    def export(
        self, sims: Reader, realization: int, *, group: str, foreground: str | None, nside: int | None
    ) -> Iterator[tuple[str, bytes]]:
        """The name and content of each channel's file."""
        from hpcsim.bmode.io.export import channel_files

        skies = self.skies(group, sims, with_e=self.job.simulation.e_modes)
        names, size = skies.set.foregrounds, skies.set.size
        if foreground is not None and foreground not in names:
            raise UserError(
                f"The group {group} has no foreground {foreground!r}. {did_you_mean(foreground, names)}"
            )
        if not 0 <= realization < size:
            raise UserError(f"There is no realization {realization}: {group} has 0 to {size - 1}.")
        cards = {
            "TRUE_R": (
                float(skies.read("r", range(realization, realization + 1))[0]),
                "tensor-to-scalar ratio",
            ),
            "SEED": (self.job.seed, "of the hpcsim job"),
            "SIMGROUP": group,
            "SIMINDEX": realization,
        }
        sky = skies.one(realization, names.index(foreground) if foreground else 0)[0]
        return channel_files(
            sky, self.observatory.instrument, 2 * self.job.sky.nside if nside is None else nside, cards
        )

    def model_for(self, instrument: str | None) -> str:
        if instrument is not None:
            raise UserError("--instrument is for 21-cm spectra. Maps take --manifest.")
        if not self.job.has_robust:
            raise UserError(f"This run has no estimator robust, and {_ONLY_ROBUST}")
        return "robust"

    @staticmethod
    def estimator(model: Model, sources: Mapping[str, Source]) -> Analyst:
        from hpcsim.bmode.pipeline.apply import Analyst

        if model.name != "robust":
            raise UserError(f"This is not the model robust, and {_ONLY_ROBUST}")
        return Analyst(model)

    @staticmethod
    def page(result: xr.Dataset) -> Page:
        from hpcsim.bmode.report.result import result_page

        return result_page(result)

"""Plugs the B-mode study into the engine."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcsim.bmode.inference.cleaning.reduction import Reducer
from hpcsim.bmode.pipeline import layout, shared_model
from hpcsim.bmode.pipeline.assembly import Assembly
from hpcsim.bmode.pipeline.estimators import needlet
from hpcsim.bmode.pipeline.estimators.parametric import PREFIX, ParametricStages
from hpcsim.bmode.pipeline.estimators.robust import RobustStages
from hpcsim.bmode.pipeline.settings import METHOD, BModeJob, Made
from hpcsim.bmode.pipeline.shared_model import RETIRED, context_of
from hpcsim.bmode.pipeline.stages import reduce_rows, simulate_rows
from hpcsim.bmode.pipeline.stored import Skies
from hpcsim.bmode.pipeline.surveys import as_recorded
from hpcsim.bmode.sky.pysm import peak_bytes
from hpcsim.bmode.sky.survey.coverage import CutSky
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import did_you_mean, plain, recorded
from hpcsim.engine.study import Group, Reader, Results, Study
from hpcsim.engine.training.model import Context, Model

if TYPE_CHECKING:
    import xarray as xr

    from hpcsim.bmode.pipeline.apply import MapEstimator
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
    def as_stored(job: BModeJob, record: Callable[[str], Mapping[str, Any]]) -> BModeJob:
        if (sims := record("sims/train")).get("format_version") == 1 and job.instrument.file:
            prefix = (
                "instrument."  # format 1 read tables by other rules, and recorded the channels that it found
            )
            channels = {key.removeprefix(prefix): row for key, row in sims.items() if key.startswith(prefix)}
            job = job.model_copy(update={"instrument": job.instrument.as_stored(channels)})
        trained, has_first_mask = record("models/robust"), job.is_cut and bool(sims) and "reach" not in sims
        groups = {"parametric": f"{PREFIX}evaluation", "needlet": needlet.GROUP}
        made = Made(
            robust_method=1 if has_first_mask else trained.get("method", 1) if trained else METHOD,
            has_first_mask=has_first_mask,
            unscored=frozenset(
                name for name, group in groups.items() if sims and not record(f"scored/{group}")
            ),
        )
        return as_recorded(job, sims, record("reduced/train")).as_made(made)

    @staticmethod
    def job_changes(model: Model, path: Path) -> Mapping[str, Any]:
        return shared_model.job_changes(model, path)

    @cached_property
    def _needlet(self) -> needlet.NeedletStages:
        return needlet.NeedletStages(self.assembly, self.sets["evaluation"])

    @property
    def _scores_needlet(self) -> bool:
        return self.job.uses_robust and "needlet" in self.job.ilc.methods and self.job.scores("needlet")

    def _refuse_retired(self, is_retired: bool) -> None:
        if is_retired:
            raise UserError(
                "That work is of a method which is gone, and cannot be made again. Restore it from a copy, or run "
                "the folder's job.toml with --redo."
            )

    @cached_property
    def _robust(self) -> RobustStages:
        return RobustStages(self.assembly, self.sets)

    @cached_property
    def _parametric(self) -> ParametricStages:
        return ParametricStages(self.assembly, self.sets)

    def check_files(self) -> None:
        _ = self.observatory.coverage, self.observatory.beams
        if self.job.answers_with_parametric and (reason := self._parametric.why_not):
            raise UserError(f"parametric cannot answer, since {reason}. Or train robust.")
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
                    prefix + k: v
                    for k, v in read(self.observatory.instrument, self.observatory.reach).items()
                }
        _ = self.assembly.theory, self.job.uses_robust and self.assembly.tau_slope
        return checksums

    def rehearse(self) -> None:
        presets = {name for sky_set in self.sets.values() for name in layout.presets(self.job, sky_set)}
        self.assembly.stand_in_for(presets)

    def simulated(self) -> list[Group]:
        return [layout.simulated_group(self.job, self.observatory, sky_set) for sky_set in self.sets.values()]

    def simulate(self, group: str, axis: str, rows: range) -> dict[str, np.ndarray]:
        return simulate_rows(self.assembly, self.sets[group], axis, rows)

    def skies(self, group: str, sims: Reader, *, with_e: bool = False) -> Skies:
        if group not in self.sets:
            raise UserError(f"The run has no group {group!r}. {did_you_mean(group, list(self.sets))}")
        sky_set = (
            replace(self.sets[group], as_maps=False) if with_e else self.sets[group]
        )  # maps hold B alone
        return Skies(self.assembly, sky_set, sims, with_e=with_e or sky_set.needs_e or self.assembly.needs_e)

    def reduced(self) -> list[Group]:
        groups = [layout.reduced_group(self.job, self.observatory, sky_set) for sky_set in self.sets.values()]
        return [*groups, self._robust.samples_group()] if self.job.uses_robust else groups

    def reduce(self, group: str, axis: str, rows: range, sims: Reader) -> dict[str, np.ndarray]:
        self._refuse_retired(self.job.is_retired if group == "robust" else self.job.has_first_mask)
        if group == "robust":
            return self._robust.samples(rows, sims)
        skies = self.skies(group, sims)
        if group not in self._reducers:
            self._reducers[group] = Reducer(
                self.observatory,
                skies.model.window,
                methods=layout.further_ilcs(self.job, skies.set),
                needlet_bias=self.job.ilc.needlet_bias,
            )
        return reduce_rows(self._reducers[group], skies, rows)

    def task_name(self, group: str, axis: str) -> str:
        # The dashboard shows the first twelve letters.
        if group.startswith(PREFIX):
            return "cross-spectra-parametric"
        if group == needlet.GROUP:
            return "needlet-ilc-limits"
        name = {"train": "training", "robust": "robust-training"}.get(group, group.partition("-")[0])
        return f"{name}-skies-{'ilc' if axis == 'realization' else 'robust'}"

    def scored(self) -> list[Group]:
        groups = self._robust.scored_groups() if self.job.uses_robust else []
        groups += [self._needlet.group()] if self._scores_needlet else []
        serves = self.job.is_cut and self.job.scores("parametric") and not self._parametric.why_not
        return groups + (self._parametric.groups() if serves else [])

    def score(self, group: str, axis: str, rows: range, results: Results) -> dict[str, np.ndarray]:
        if group.startswith(PREFIX):
            return self._parametric.scores(group, rows, results.sims)
        if group == needlet.GROUP:
            return self._needlet.scores(rows, results.sims)
        self._refuse_retired(self.job.is_retired)
        return self._robust.scores(group, rows, results)

    def models(self) -> dict[str, dict[str, Any]]:
        training = self.job.training
        own = {
            "paper": recorded(training.paper) | {"max_epochs": training.max_epochs},
            "robust": recorded(training.robust, without={"skies"})
            | {"epochs": min(training.robust.epochs, training.max_epochs)},
        }
        names = [name for name in self.job.networks if name == "paper" or self.job.uses_robust]
        networks = {name: own[name] | {"training.seed": training.seed} for name in names}
        return networks | ({"parametric": {}} if self.job.answers_with_parametric else {})

    def has_weights(self, model: str) -> bool:
        return model != "parametric"

    def lesson(self, model: str, reduced: Reader) -> Lesson:
        from hpcsim.bmode.pipeline.lessons import paper_lesson, robust_lesson

        return (paper_lesson if model == "paper" else robust_lesson)(self.job, self.observatory, reduced)

    def context(self, model: str, sims: Reader) -> Context:
        job, observatory = self.job, self.observatory
        notes = {
            "channels": observatory.instrument.rows(),
            "dropped": context_of(job.experiment).notes["dropped"] if job.experiment else job.instrument.drop,
            "resolution": job.sky.model_dump(include={"nside", "lmin", "lmax", "beam_fwhm_deg"}),
        }
        for_apply = {
            "splits": job.noise.splits,
            "lensing": job.sky.lensing,
            "tau": job.cosmology.tau,
            "errors": plain(job.errors),
            "priors": plain(job.priors),
            "assumptions": self.assembly.assumptions,
        }
        names = ["window", "theory", *["theory_e"] * (model != "paper"), *["tau_slope"] * (model == "robust")]
        arrays = {name: sims.read("train", name) for name in names}
        if model == "paper":
            return Context(arrays, notes)
        cut = observatory.coverage.arrays() if isinstance(observatory.coverage, CutSky) else {}
        for folder, own in {"footprint": cut, "curves": observatory.instrument.curves}.items():
            arrays |= {f"{folder}/{name}": array for name, array in own.items()}
        return Context(arrays, notes | for_apply)

    def report(self, results: Results) -> Page:
        from hpcsim.bmode.report.assessment import Assessment
        from hpcsim.bmode.report.page import report

        assessment = Assessment(
            self.observatory,
            self.sets,
            results,
            estimators=self.job.networks,
            parametric_groups={name: PREFIX + name for name, one in self.sets.items() if one.grid},
            why_not_parametric=self._parametric.why_not,
            methods=layout.further_ilcs(self.job, self.sets["evaluation"]),
            needlet_bias=self.job.ilc.needlet_bias,
            needlet_group=needlet.GROUP * self._scores_needlet,
            robust_map=self._robust.first_map(results) if self.job.uses_robust else None,
            draw=self.skies("evaluation", results.sims).one,
        )
        return report(assessment, self.assembly.assumptions)

    def export(
        self, sims: Reader, realization: int, *, group: str, foreground: str | None, nside: int | None
    ) -> Iterator[tuple[str, bytes]]:
        """The name and content of each channel's file."""
        from hpcsim.bmode.io.export import channel_files
        from hpcsim.bmode.io.windowing import MIN_CUT_NSIDE

        skies = self.skies(group, sims, with_e=self.job.has_e)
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
        sky, _, nulls = skies.one(realization, names.index(foreground) if foreground else 0)
        coverage = self.observatory.coverage
        kept = coverage.footprint.kept if isinstance(coverage, CutSky) else None
        nside = max(2 * self.job.sky.nside, MIN_CUT_NSIDE * coverage.is_cut) if nside is None else nside
        return channel_files(sky, self.observatory.instrument, nside, cards, nulls=nulls, kept=kept)

    def model_for(self, instrument: str | None, folder: Path) -> str:
        if instrument is not None:
            raise UserError("--instrument is for 21-cm spectra. Maps take --manifest.")
        if self.job.answers_with_parametric:
            return "parametric"
        if not self.job.has_robust:
            raise UserError(f"This run has no estimator robust, and {_ONLY_ROBUST}")
        if self.job.is_retired:
            command = ["hpcsim", "run", f"{folder}/job.toml", "--out", str(folder), "--redo"]
            command += ["--set", "training.robust={}"] * (self.job.robust_method == 1)
            cost = "keeps the simulations and paper"
            if self.job.has_first_mask or not self.assembly.reads_as_stored:
                changed = "mask" if self.job.has_first_mask else "instrument table"
                cost = (
                    f"discards all its work, since its {changed} is now read differently (see CHANGELOG.md)"
                )
            raise UserError(f"{RETIRED} Train today's, which {cost}: {shlex.join(command)}")
        return "robust"

    @staticmethod
    def estimator(model: Model, sources: Mapping[str, Source]) -> MapEstimator:
        from hpcsim.bmode.pipeline.apply import MapEstimator

        if model.name == "paper":
            raise UserError(f"This is not the model robust, and {_ONLY_ROBUST}")
        return MapEstimator(model)

    @staticmethod
    def page(result: xr.Dataset) -> Page:
        from hpcsim.bmode.report.result import result_page

        return result_page(result)

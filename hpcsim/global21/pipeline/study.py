"""The 21-cm study, as the engine sees it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import Job, plain, recorded
from hpcsim.engine.study import Group, Reader, Results, Study, Table, Variable
from hpcsim.engine.training.model import Context, Model
from hpcsim.global21.inference.likelihood import FEATURES, compress
from hpcsim.global21.inference.modes import SignalModes, signal_modes
from hpcsim.global21.io.reflection import unused_columns
from hpcsim.global21.pipeline import scoring, verdicts
from hpcsim.global21.pipeline.cases import (
    curve_arrays,
    job_cases,
    job_grid,
    refuse_signal_outside_band,
    try_parts,
    without_files,
)
from hpcsim.global21.pipeline.settings import Global21Job
from hpcsim.global21.sky.flaws import GROUP
from hpcsim.global21.sky.simulation import BLOCK, draw_noise, draw_parameters

if TYPE_CHECKING:
    import xarray as xr

    from hpcsim.engine.parts import Source
    from hpcsim.engine.report.page import Page
    from hpcsim.engine.training.lesson import Lesson
    from hpcsim.global21.pipeline.apply import Analyst

_NO_POSTERIOR = (
    "This follows the paper's recipe, whose network gives no posterior, so any spectrum is refused. "
    "Apply a run of global21-robust, global21-quick or global21-edges."
)
_CHUNK_VALUES = 2**21


class Global21Study(Study):
    job_type: ClassVar[type[Job]] = Global21Job
    as_stored = staticmethod(verdicts.as_stored)

    def __init__(self, job: Global21Job) -> None:
        self.job = job
        self.grid = job_grid(job)
        self.cases = job_cases(job, self.grid)
        # The antennas' parameters come last and share their order, so every case's names start this list.
        self.names = max((case.experiment.names for case in self.cases["train"]), key=len)
        for case in self.cases["train"]:
            if case.experiment.names != self.names[: len(case.experiment.names)]:
                raise UserError(
                    f"The instrument {case.instrument} has other parameters than the rest. Give it a job of its own."
                )
        self.channels = int(self.grid.used.sum())

    @cached_property
    def modes(self) -> SignalModes:
        return signal_modes(self.cases["train"][0].experiment)

    def check_files(self) -> None:
        for case in self.cases["train"] if self.job.parts else ():
            try_parts(case.experiment)
        refuse_signal_outside_band(self.cases["train"][0].experiment)

    def simulated(self) -> list[Group]:
        stored = ["spectrum"] if self.job.simulation.storage == "maps" else []
        return [self._group(group, stored) for group in self.cases]

    def simulate(self, group: str, axis: str, rows: range) -> Mapping[str, np.ndarray]:
        parameters = np.full((len(rows), len(self.cases[group]), len(self.names)), np.nan)
        for index, case in enumerate(self.cases[group]):
            parameters[:, index, : len(case.experiment.names)] = draw_parameters(
                case.experiment, rows, seed=self.job.seed, group=group, along_line=case.along_line
            )
        if self.job.simulation.storage == "seeds":
            return {"parameters": parameters}
        return {"parameters": parameters, "spectrum": self._spectra(group, rows, parameters)}

    def reduced(self) -> list[Group]:
        return [self._group(group, [self._reduced_variable(group)]) for group in self.cases]

    def reduce(self, group: str, axis: str, rows: range, sims: Reader) -> Mapping[str, np.ndarray]:
        parameters = sims.read(group, "parameters", rows)
        stored = self.job.simulation.storage == "maps"
        spectra = sims.read(group, "spectrum", rows) if stored else self._spectra(group, rows, parameters)
        if self._reduced_variable(group) == "spectrum":
            return {"parameters": parameters, "spectrum": spectra}
        features = [
            compress(case.experiment, self.modes, spectra[:, index], for_features=True).features()
            for index, case in enumerate(self.cases[group])
        ]
        return {"parameters": parameters, "features": np.stack(features, axis=1)}

    def task_name(self, group: str, axis: str) -> str:
        if group not in self.cases:
            return "sample-posteriors"
        return "fit-foregrounds" if self._reduced_variable(group) == "features" else "gather-spectra"

    def models(self) -> Mapping[str, Mapping[str, Any]]:
        settings = recorded(self.job.training)
        models = {case.model: settings for case in self.cases["train"]}
        for name, (_, epochs) in self.shorter_trainings().items():
            models[name] = settings | {"max_epochs": epochs}
        return models

    def shorter_trainings(self) -> dict[str, tuple[int, int]]:
        """For the paper's figure of error against epochs: more networks, as name: (case, epochs)."""
        epochs = sorted({self.job.training.max_epochs // divisor for divisor in (10, 4, 2)} - {0})
        return {
            f"{case.model}-{count}-epochs": (index, count)
            for index, case in enumerate(self.cases["train"])
            for count in epochs
            if case.estimator in ("paper", "paper-line") and case.instrument == self.job.instrument.cases[0]
        }

    def lesson(self, model: str, reduced: Reader) -> Lesson:
        from hpcsim.global21.pipeline.lessons import paper_lesson, robust_lesson

        cases = self.cases["train"]
        full = {case.model: (index, self.job.training.max_epochs) for index, case in enumerate(cases)}
        index, epochs = (full | self.shorter_trainings())[model]
        make = paper_lesson if self.job.recipe == "paper" else robust_lesson
        return make(self.job, cases[index].experiment, reduced, case=index, epochs=epochs)

    def _assumptions(self, instrument: str) -> list[str]:
        job, file = self.job, self.job.instrument.reflection_file
        unused = unused_columns(file.path) if file and instrument == "measured" else []
        return [
            f"The instrument is {instrument}, and the foreground is {job.foreground.model} with further smooth terms.",
            *[f"The reflection table's columns {', '.join(map(repr, unused))} are not used."] * bool(unused),
        ]

    def context(self, model: str, sims: Reader) -> Context:
        """The job of this one case, with arrays in place of its files."""
        if self.job.recipe == "paper":
            return Context()
        case = next(case for case in self.cases["train"] if case.model == model)
        arrays = dict(vars(self.grid)) | curve_arrays(case.experiment)
        job = without_files(plain(self.job, without={"channels", "simulation", "evaluation", "training"}))
        job["instrument"] = {"cases": [case.instrument], "variation": self.job.instrument.variation}
        if case.instrument == "measured":
            job["instrument"]["cases"], arrays["gain"] = ["perfect"], case.experiment.gain(np.empty(0))
        others = set(self.job.instrument.cases) - {case.instrument}
        job["parts"] = {name: part for name, part in job["parts"].items() if name not in others}
        return Context(
            arrays,
            {"job": job, "instrument": case.instrument, "assumptions": self._assumptions(case.instrument)},
        )

    def scored(self) -> list[Group]:
        """For each instrument, the verdicts of `apply`, and the posteriors of the paper's problem."""
        settings, cases = recorded(self.job.evaluation, without={"verdicts"}), self.cases["evaluation"]
        if self.job.recipe == "paper":
            return []
        tested = [
            verdicts.group(self.job, f"{case.instrument}-{GROUP}", case.model, {})
            for case in cases
            if self.job.evaluation.verdicts
        ]
        return tested + [
            Group(
                case.instrument,
                settings,
                [scoring.table(case, self.job.evaluation)],
                source="evaluation",
                model=case.model,
            )
            for case in cases
        ]

    def score(self, group: str, axis: str, rows: range, results: Results) -> Mapping[str, np.ndarray]:
        names = [case.instrument for case in self.cases["evaluation"]]
        case = self.cases["evaluation"][
            index := names.index(group if group in names else group.rpartition("-")[0])
        ]
        if group in names:
            return scoring.scores(self.job, case, index, self.modes, rows, results)
        experiment = case.experiment
        truth = results.reduced.read("evaluation", "parameters", rows)[:, index, : len(experiment.names)]
        spectra = results.reduced.read("evaluation", "spectrum", rows)[:, index]
        signals = experiment.signal_k(truth, dtype=np.float64)
        pairs = np.stack(
            [spectra - signals * experiment.gain(truth[:, experiment.target_count :]), spectra], axis=1
        )
        mocks = verdicts.Mocks(
            pairs[:, :, None], experiment.noise_k(truth)[:, None], -signals.min(axis=1).clip(None, 0)
        )
        return verdicts.scores(
            verdicts.analyst(self, self.job, case.model, results), mocks, rows, with_flaws=True
        )

    def report(self, results: Results) -> Page:
        from hpcsim.global21.report.paper import Predictions, paper_report
        from hpcsim.global21.report.robust import robust_report

        job = self.job
        if job.recipe == "paper":
            lengths = {
                case.model: (index, job.training.max_epochs) for index, case in enumerate(self.cases["train"])
            }
            return paper_report(
                Predictions(self.cases, self.shorter_trainings() | lengths, job.noise.hours, results)
            )
        cases = self.cases["evaluation"]
        examples = [
            scoring.examples(job, case, index, self.modes, results) for index, case in enumerate(cases)
        ]
        return robust_report(cases, examples, results, has_verdicts=bool(job.evaluation.verdicts))

    def model_for(self, instrument: str | None, folder: Path) -> str:
        if self.job.recipe == "paper":
            raise UserError(_NO_POSTERIOR)
        models = {case.instrument: case.model for case in self.cases["train"]}
        if instrument is None and len(models) == 1:
            return self.cases["train"][0].model
        if instrument not in models:
            problem = "several instruments" if instrument is None else f"no instrument {instrument!r}"
            raise UserError(f"This run has {problem}. Give --instrument as one of: {', '.join(models)}.")
        return models[instrument]

    @staticmethod
    def estimator(model: Model, sources: Mapping[str, Source]) -> Analyst:
        from hpcsim.global21.pipeline.apply import Analyst

        if not model.name.startswith("robust"):
            raise UserError(_NO_POSTERIOR)
        return Analyst(model, sources)

    @staticmethod
    def page(result: xr.Dataset) -> Page:
        from hpcsim.global21.report.result import result_page

        return result_page(result)

    def _reduced_variable(self, group: str) -> str:
        """Test spectra stay whole, so that they take the same path as a user's."""
        return "features" if (self.job.recipe, group) == ("robust", "train") else "spectrum"

    def _spectra(self, group: str, rows: range, parameters: np.ndarray) -> np.ndarray:
        noisy = (self.job.recipe, group) != ("paper", "train")  # eqs. 21 and 22 train without noise
        noise = draw_noise(self.channels, rows, seed=self.job.seed, group=group) if noisy else 0
        spectra = np.empty((len(rows), len(self.cases[group]), self.channels))
        for index, case in enumerate(self.cases[group]):
            values = parameters[:, index, : len(case.experiment.names)]
            spectra[:, index] = case.experiment.observe(values, noise, with_signal=case.with_signal)
        return spectra

    def _group(self, group: str, stored: list[str]) -> Group:
        job, cases = self.job, self.cases[group]
        variables = {
            "parameters": Variable({"case": len(cases), "parameter": len(self.names)}, "float64", "various"),
            # Radiometer noise is a millionth of the sky, which single precision would round.
            "spectrum": Variable({"case": len(cases), "channel": self.channels}, "float64", "K"),
            "features": Variable({"case": len(cases), "feature": FEATURES}, "float32", "1"),
        }
        length = (job.simulation if group == "train" else job.evaluation).realizations
        chunk = BLOCK * min(10, max(1, _CHUNK_VALUES // (BLOCK * len(cases) * self.channels)))
        table = Table(
            "realization", length, chunk, {name: variables[name] for name in ["parameters", *stored]}
        )
        labels: dict[str, Sequence[Any]] = {"case": [case.label for case in cases], "parameter": self.names}
        if "spectrum" in stored:
            labels["channel"] = self.grid.frequency_mhz[self.grid.used].tolist()
        unrelated = {"simulation", "evaluation", "training"} | (set() if job.channels.file else {"columns"})
        settings = recorded(job, without=unrelated)
        settings |= {"realizations": length, "storage": job.simulation.storage, "cases": labels["case"]}
        return Group(group, settings, [table], labels)

"""The 21-cm study, as the engine sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hpcsim.engine.job import Job
from hpcsim.engine.product import recorded
from hpcsim.engine.study import Group, Reader, Results, Table, Variable
from hpcsim.global21.cases import job_cases, job_grid
from hpcsim.global21.likelihood import FEATURES, compress
from hpcsim.global21.modes import SignalModes, signal_modes
from hpcsim.global21.settings import Global21Job
from hpcsim.global21.simulation import BLOCK, draw_noise, draw_parameters

if TYPE_CHECKING:
    from hpcsim.engine.lesson import Lesson
    from hpcsim.engine.page import Page

_CHUNK_VALUES = 2**21


class Global21Study:
    job_type: ClassVar[type[Job]] = Global21Job

    def __init__(self, job: Global21Job) -> None:
        self.job = job
        self.grid = job_grid(job)
        self.cases = job_cases(job, self.grid)
        # The antennas' parameters come last and share their order, so every case's names start this list.
        self.names = max((case.experiment.names for case in self.cases["train"]), key=len)
        self.channels = int(self.grid.used.sum())

    @staticmethod
    def as_stored(job: Global21Job, record: Mapping[str, Any]) -> Global21Job:
        return job

    @cached_property
    def modes(self) -> SignalModes:
        return signal_modes(self.cases["train"][0].experiment)

    def check_files(self) -> None:
        """Making the study has read them."""

    def prepare(self, group: str) -> dict[str, str]:
        return {}

    def preparation_bytes(self) -> int:
        return 0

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
            compress(case.experiment, self.modes, spectra[:, index]).features()
            for index, case in enumerate(self.cases[group])
        ]
        return {"parameters": parameters, "features": np.stack(features, axis=1)}

    def task_name(self, group: str, axis: str) -> str:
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
        from hpcsim.global21.lessons import paper_lesson, robust_lesson

        cases = self.cases["train"]
        full = {case.model: (index, self.job.training.max_epochs) for index, case in enumerate(cases)}
        index, epochs = (full | self.shorter_trainings())[model]
        inputs = reduced.read("train", self._reduced_variable("train"))[:, index]
        parameters = reduced.read("train", "parameters")[:, index]
        make = paper_lesson if self.job.recipe == "paper" else robust_lesson
        return make(self.job, cases[index].experiment, inputs, parameters, epochs=epochs)

    def report(self, results: Results) -> Page:
        from hpcsim.global21.paper_report import paper_report
        from hpcsim.global21.robust_report import robust_report

        return (paper_report if self.job.recipe == "paper" else robust_report)(self, results)

    def apply(self, results: Results, files: Sequence[Path], options: Mapping[str, str]) -> Page:
        from hpcsim.global21.apply import apply

        return apply(self, results, files, options)

    def _reduced_variable(self, group: str) -> str:
        """Test spectra stay whole, so that they take the same path as a user's."""
        return "features" if (self.job.recipe, group) == ("robust", "train") else "spectrum"

    def _spectra(self, group: str, rows: range, parameters: np.ndarray) -> np.ndarray:
        noisy = (self.job.recipe, group) != ("paper", "train")  # eqs. 21 and 22 train without noise
        noise = draw_noise(self.channels, rows, seed=self.job.seed, group=group) if noisy else 0
        spectra = np.empty((len(rows), len(self.cases[group]), self.channels))
        for index, case in enumerate(self.cases[group]):
            values = parameters[:, index, : len(case.experiment.names)]
            spectra[:, index] = case.experiment.spectrum_k(values, with_signal=case.with_signal)
            spectra[:, index] += case.experiment.noise_k(values) * noise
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

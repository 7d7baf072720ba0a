"""The study of drift scans, as the engine sees it."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hpcsim.engine.arrays import Arrays, cached
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import InputFile, Job, plain, recorded
from hpcsim.engine.streams import stream
from hpcsim.engine.study import Group, Reader, Results, Study, Table, Variable
from hpcsim.engine.training.model import Context, Model
from hpcsim.global21.beam import dipole
from hpcsim.global21.pipeline import verdicts
from hpcsim.global21.pipeline.cases import (
    curve_arrays,
    job_grid,
    refuse_signal_outside_band,
    scan_experiment,
    try_parts,
    without_files,
)
from hpcsim.global21.pipeline.drift_settings import DriftJob
from hpcsim.global21.pipeline.verdicts import CASES
from hpcsim.global21.sky.drift import (
    DRIFT_VERSION,
    Doubts,
    Sky,
    Telescope,
    bin_centres,
    sky_of,
    synthetic_sky,
    transmission,
)
from hpcsim.global21.sky.flaws import GROUP

if TYPE_CHECKING:
    import xarray as xr

    from hpcsim.engine.parts import Source
    from hpcsim.engine.report.page import Page
    from hpcsim.engine.training.lesson import Lesson
    from hpcsim.global21.pipeline.apply import Analyst

MODEL = "drift"
_CHUNK = 250


def _sky(files: Mapping[str, InputFile], number: int) -> Sky:
    if not files:
        return synthetic_sky(number)
    from hpcsim.global21.io.skies import read_sky

    return sky_of({float(mhz): read_sky(file.path, float(mhz)) for mhz, file in files.items()})


class DriftStudy(Study):
    job_type: ClassVar[type[Job]] = DriftJob
    as_stored = staticmethod(verdicts.as_stored)

    def __init__(self, job: DriftJob) -> None:
        self.job, self.grid = job, job_grid(job)
        self.experiment = scan_experiment(job, self.grid, job.noise.level_mk)
        self.frequency, self.doubts = self.experiment.frequency_mhz, Doubts(**job.errors.model_dump())
        self.gain = transmission(self.frequency, job.errors.ionosphere)
        self._axes = {"lst": job.site.bins, "channel": len(self.frequency)}
        self._analyst: Analyst | None = None

    @cached_property
    def telescope(self) -> Telescope:
        job, file = self.job, self.job.beam.file

        def compute() -> Arrays:
            from hpcsim.global21.io.beams import read_beam

            copies = {name: copy.path for name, copy in (job.beam.copies or {}).items()}
            beam = read_beam(file.path, self.frequency, copies) if file else dipole(*self.frequency[[0, -1]])
            return Telescope.of(
                beam, self.frequency, azimuth_deg=job.beam.azimuth_deg, **job.site.model_dump()
            )._asdict()

        key = job.model_dump(mode="json", include={"beam", "site"}, context="content")
        return Telescope(
            **cached("telescope", [DRIFT_VERSION, key, self.frequency[[0, -1]].tolist()], compute)
        )

    @cached_property
    def skies(self) -> dict[str, Sky]:
        """By group. Without maps of their own, the tests draw other skies about the training's."""
        train, test = self.job.sky.maps, self.job.evaluation.maps
        return {"train": _sky(train, 0), "evaluation": _sky(test or train, 1)}

    @cached_property
    def unit_k(self) -> np.ndarray:
        """The noise (bin, channel): that of a radiometer, with the job's level on the bins' mean in mid-band."""
        none = Doubts(**dict.fromkeys(vars(self.doubts), 0.0))
        scan = self.telescope.scan(self.skies["train"], self.frequency, none, np.random.default_rng(0))
        level = self.job.noise.level_mk / 1000 * np.sqrt(len(scan) / self.grid.weights[self.grid.used])
        return level * scan / np.interp(self.frequency[[0, -1]].mean(), self.frequency, scan.mean(axis=0))

    @cached_property
    def test_signal(self) -> np.ndarray:
        ranges, chosen = self.experiment.signal_ranges, self.job.evaluation.signal
        if strays := [
            name
            for name, value in chosen.items()
            if not (name in ranges and ranges[name][0] <= value <= ranges[name][1])
        ]:
            raise UserError(
                f"evaluation.signal.{strays[0]} is none of the signal's parameters, or lies outside its range."
            )
        return np.array([chosen.get(name, np.mean(ends)) for name, ends in ranges.items()])

    def check_files(self) -> None:
        if self.job.parts:
            try_parts(self.experiment)
        refuse_signal_outside_band(self.experiment)
        _ = self.unit_k, self.test_signal

    def _group(self, name: str, variables: Mapping[str, Variable], more: Mapping[str, Any]) -> Group:
        job = self.job
        length = (job.simulation if name == "train" else job.evaluation).realizations
        settings = {key: recorded(getattr(job, key)) for key in ("channels", "site", "beam", "sky", "errors")}
        settings |= {"seed": job.seed, "drift": DRIFT_VERSION, "realizations": length}  # type: ignore[dict-item]
        settings |= {"columns": recorded(job.columns)} if job.channels.file else {}
        settings |= (
            {"evaluation": recorded(job.evaluation, without={"signal", "verdicts"})}
            if name == "evaluation"
            else {}
        )
        labels: dict[str, Any] = {
            "lst": bin_centres(job.site.bins).tolist(),
            "channel": self.frequency.tolist(),
        }
        labels |= {"case": CASES} if "case" in next(iter(variables.values())).axes else {}
        return Group(name, settings | dict(more), [Table("realization", length, _CHUNK, variables)], labels)

    def simulated(self) -> list[Group]:
        return [
            self._group(name, {"foreground": Variable(self._axes, "float64", "K")}, {})
            for name in ("train", "evaluation")
        ]

    def simulate(self, group: str, axis: str, rows: range) -> Mapping[str, np.ndarray]:
        draw = partial(self.telescope.scan, self.skies[group], self.frequency, self.doubts)
        return {"foreground": np.array([draw(stream(self.job.seed, group, "scan", row)) for row in rows])}

    @property
    def _observing(self) -> dict[str, Any]:
        job = self.job
        return {
            "noise": recorded(job.noise),
            "signal": recorded(job.signal),
            "test signal": sorted(job.evaluation.signal.items()),
            "parts": {name: recorded(part) for name, part in job.parts.items()},
        }

    def reduced(self) -> list[Group]:
        scans = {"scan": Variable({"case": len(CASES)} | self._axes, "float64", "K")}
        return [
            self._group(
                "train",
                {"whitened": Variable(self._axes, "float64", "1")},
                {"noise": recorded(self.job.noise)},
            ),
            self._group("evaluation", scans, self._observing),
        ]

    def reduce(self, group: str, axis: str, rows: range, sims: Reader) -> Mapping[str, np.ndarray]:
        foreground = sims.read(group, "foreground", rows)
        if group == "train":
            return {"whitened": foreground / self.unit_k}
        noise = [
            stream(self.job.seed, group, "noise", row).standard_normal(self.unit_k.shape) for row in rows
        ]
        signal = self.experiment.signal_k(self.test_signal, dtype=np.float64) * self.gain
        return {"scan": (foreground + noise * self.unit_k)[:, None] + np.array([0 * signal, signal])[:, None]}

    def models(self) -> Mapping[str, Mapping[str, Any]]:
        return {MODEL: recorded(self.job.training)}

    def lesson(self, model: str, reduced: Reader) -> Lesson:
        from hpcsim.engine.training.lesson import Lesson, Schedule, statistics
        from hpcsim.global21.inference.networks import ScanNetwork

        def pieces(low: int, high: int) -> Iterator[list[np.ndarray]]:
            """Those from one tenth of the scans to another."""
            for rows in reduced.spans("train", "whitened"):
                chosen = (low <= (turn := np.array(rows) % 10)) & (turn < high)
                yield [
                    reduced.read("train", "whitened", rows)[chosen].reshape(chosen.sum(), self.unit_k.size)
                ]

        network = ScanNetwork.of(statistics(pieces(0, 6), cross=True)[0])
        schedule = Schedule(seed=self.job.seed, anneal=True, **self.job.training.model_dump())
        return Lesson(
            network=network,
            loss=network.loss,
            train=partial(pieces, 6, 9),
            validation=partial(pieces, 9, 10),
            schedule=schedule,
        )

    @property
    def instrument(self) -> str:
        return self.job.beam.file.path.name if self.job.beam.file else "dipole"

    @property
    def assumptions(self) -> list[str]:
        job, errors = self.job, self.job.errors
        sky = f"the maps at {', '.join(job.sky.maps)} MHz" if job.sky.maps else "a synthetic one"
        return [
            f"The beam is {self.instrument}, at latitude {job.site.latitude_deg:g}, and right to "
            f"{errors.stretch:.1%} in "
            f"frequency and {errors.pattern:.1%} in its smooth shape. It has no ripple beyond its polynomial "
            "in frequency.",
            f"The sky is like {sky}, within {errors.sky:.0%} and {errors.index:g} in index. Each spectrum is "
            "the mean over "
            f"the whole of one of {job.site.bins} bins of sidereal time.",
        ]

    def context(self, model: str, sims: Reader) -> Context:
        arrays = (
            dict(vars(self.grid)) | {"unit_k": self.unit_k, "gain": self.gain} | curve_arrays(self.experiment)
        )
        job = without_files(
            plain(self.job, without={"channels", "beam", "sky", "simulation", "evaluation", "training"})
        )
        return Context(arrays, {"job": job, "instrument": self.instrument, "assumptions": self.assumptions})

    def scored(self) -> list[Group]:
        """Every test scan as it is, and the first few with a flaw."""
        evaluation, settings, flawed = self.job.evaluation, self._observing, []
        if evaluation.verdicts:  # so that the scores of format 2, from another likelihood, never join these
            settings |= {"likelihood": "with a process for flaws"}
            flawed = [verdicts.group(self.job, GROUP, MODEL, settings)]
        table = verdicts.table(evaluation.realizations)
        return [Group("evaluation", settings, [table], verdicts.LABELS, model=MODEL), *flawed]

    @property
    def test_depth_k(self) -> float:
        return float(-self.experiment.signal_k(self.test_signal).min())

    def score(self, group: str, axis: str, rows: range, results: Results) -> Mapping[str, np.ndarray]:
        self._analyst = self._analyst or verdicts.analyst(self, self.job, MODEL, results)
        noise = np.broadcast_to(self.unit_k, (len(rows), *self.unit_k.shape))
        mocks = verdicts.Mocks(
            results.reduced.read("evaluation", "scan", rows), noise, np.full(len(rows), self.test_depth_k)
        )
        return verdicts.scores(self._analyst, mocks, rows, with_flaws=group == GROUP)

    def report(self, results: Results) -> Page:
        from hpcsim.global21.report.drift import drift_report

        return drift_report(
            results,
            MODEL,
            self.frequency,
            self.test_depth_k,
            self.instrument,
            self.assumptions,
            has_verdicts=bool(self.job.evaluation.verdicts),
        )

    def model_for(self, instrument: str | None, folder: Path) -> str:
        if instrument not in (None, self.instrument):
            raise UserError(f"This run has the one beam {self.instrument}. Leave out --instrument.")
        return MODEL

    @staticmethod
    def estimator(model: Model, sources: Mapping[str, Source]) -> Analyst:
        from hpcsim.global21.pipeline.apply import Analyst

        return Analyst(model, sources)

    @staticmethod
    def page(result: xr.Dataset) -> Page:
        from hpcsim.global21.report.result import result_page

        return result_page(result)

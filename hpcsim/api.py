"""The whole product from Python. The command line calls these functions, and docs/python.md has examples."""

import json
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcsim.engine import stages as _stages
from hpcsim.engine.cluster import slurm
from hpcsim.engine.cluster import submit as _submit
from hpcsim.engine.cluster.launch import Resources, available_cores
from hpcsim.engine.cluster.site import Site
from hpcsim.engine.errors import RetrainError, UserError
from hpcsim.engine.job import Changes, Job, afresh, check, did_you_mean, read_toml
from hpcsim.engine.parts import named_sources, sources_in
from hpcsim.engine.runs import plan as _plan
from hpcsim.engine.runs import status as _status
from hpcsim.engine.runs.outputs import delivering
from hpcsim.engine.runs.run import STAGES, Run
from hpcsim.engine.store import Store
from hpcsim.engine.study import Estimator
from hpcsim.engine.training.model import Model, read_lone_model
from hpcsim.studies import FIT, checked_job, existing_run, run_of, study_type

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

__all__ = [
    "FinishedRun",
    "TrainedModel",
    "UserError",
    "apply",
    "export",
    "fit",
    "load_job",
    "open_model",
    "open_run",
    "plan",
    "run_job",
    "run_stages",
    "status",
    "submit",
    "verify",
    "write_fit",
]

Place = str | Path
JobLike = Job | Place | Mapping[str, Any]
Code = Sequence[Place]  # the files or modules of a run's parts, for which the caller vouches


def _path(place: Place) -> Path:
    return Path(place).expanduser()


def _paths(files: Iterable[Place]) -> list[Path]:
    if isinstance(files, Place):
        raise UserError(f"Give a list of files, and not the one path {files}.")
    return list(map(_path, files))


def load_job(job: Place | Mapping[str, Any], changes: Changes = ()) -> Job:
    """A checked job, from a ready job's name, a TOML or B-mode model file, or a dict such as `{"study": "bmode"}`.

    `changes` is a dict by dotted key, such as `{"sky.lmax": 32}`, in which a dict as a value replaces its whole
    section. Any parts that the job names are imported.
    """
    return checked_job(_path(job) if isinstance(job, Place) else job, changes, trusted=True)


def _run(job: JobLike, out: Place) -> Run:
    return run_of(afresh(job) if isinstance(job, Job) else load_job(job), _path(out))


def _ranks(ranks: int | None) -> int:
    if ranks is not None and ranks < 1:
        raise UserError(f"ranks = {ranks}: it should be 1 or more.")
    return ranks or available_cores()


def plan(job: JobLike, *, ranks: int | None = None, trial: bool = True) -> _plan.Plan:
    """Disk and file count, and from a `trial` of a few seconds the time and memory. No run is stored.

    Without the trial, memory is that of the chunks alone, which is too low for a fine cut sky.

    Among the result's attributes are `disk_bytes`, `files`, `rank_bytes`, `training_bytes`, and
    `memory` and `durations` by stage.
    """
    resources = Resources(ranks=_ranks(ranks))
    return _plan.plan(_run(job, ""), resources.ranks, training_ranks=resources.training_ranks, trial=trial)


def run_stages(
    job: JobLike,
    out: Place,
    stages: Sequence[str] = STAGES,
    *,
    ranks: int | None = None,
    redo: bool = False,
    launcher: str | None = None,
    interface: str | None = None,
) -> None:
    """Do what is left of these stages in the folder `out`. The options are those of `hpcsim run`.

    `ranks` is the number of cores for each stage, by default all. `redo` discards the work that changed settings
    have made stale. `launcher` starts the ranks on other hosts, and `interface` is the Dask scheduler's network.
    """
    if not set(stages) <= set(STAGES):
        raise UserError(f"stages = {stages!r}: it should be a list from {', '.join(STAGES)}.")
    resources = Resources(ranks=_ranks(ranks), launcher=launcher, interface=interface)
    _stages.execute(_run(job, out), [stage for stage in STAGES if stage in stages], resources, redo=redo)


def run_job(job: JobLike, out: Place, **options: Any) -> FinishedRun:
    """All four stages, with the options of `run_stages`. The run can use the job's parts."""
    run = _run(job, out)
    run_stages(run.job, out, **options)
    return FinishedRun(run)


def submit(job: JobLike, out: Place, site: Place, *, dry_run: bool = False, redo: bool = False) -> list[str]:
    """Submit the stages to SLURM as a chain. Returns a line for each."""
    return _submit.submit(_run(job, out), check(Site, read_toml(_path(site))), dry_run=dry_run, redo=redo)


def status(folder: Place) -> str:
    """What is done, what is left and what failed."""
    run = existing_run(_path(folder))
    return "\n".join(_status.describe(run, slurm.job_states(run.folder)))


def verify(folder: Place, *, code: Code = ()) -> None:
    """Check every stored chunk, and make the damaged ones again."""
    _stages.verify(existing_run(_path(folder), code))


def _export(run: Run, out: Place, realization: int, redo: bool, **options: Any) -> list[Path]:
    if not hasattr(run.study, "export"):
        raise UserError(
            f"{run.folder} is a {run.job.study} run, which has no maps. Open its stores with xarray."
        )
    run.refuse_stale("Restore its job.toml.")
    run.require("reduce")
    paths = []
    with delivering(_path(out), "export", request=repr((realization, options)), redo=redo) as staged:
        for name, content in run.study.export(run.sims, realization, **options):
            (staged / name).write_bytes(content)
            paths.append(_path(out) / name)
    return paths


def export(
    folder: Place,
    out: Place,
    realization: int = 0,
    *,
    group: str = "train",
    foreground: str | None = None,
    nside: int | None = None,
    redo: bool = False,
    code: Code = (),
) -> list[Path]:
    """Write one simulated B-mode sky as a FITS file for each channel. The run need not be trained."""
    run = existing_run(_path(folder), code)
    return _export(run, out, realization, redo, group=group, foreground=foreground, nside=nside)


class TrainedModel:
    """A network with all that applying it needs. Its results draw themselves, as `result.hpcsim`."""

    def __init__(self, model: Model, estimator: Estimator, source: Path) -> None:
        self.study, self.name, self.origin, self._estimator = model.study, model.name, model.origin, estimator
        self.tests, self._source = model.tests, source  # its run or its file

    def _signed(self, measure: Callable[[], xr.Dataset]) -> xr.Dataset:
        import hpcsim.results  # noqa: F401 (it registers the accessor)

        try:
            result = measure()
        except RetrainError as error:
            source, changes = self._source, ["--set", error.change] * bool(error.change)
            job, out = f"{source}/job.toml", f"{source}-2"
            if source.is_file():  # which holds its experiment, but not the files that made it
                job, out = (
                    ("RUN/job.toml", "RUN-2") if changes else (str(source), f"{source.with_suffix('')}-run")
                )
            raise UserError(
                f"{error}: {shlex.join(['hpcsim', 'run', job, '--out', out, *changes])}"
            ) from None
        stated = [f"The model's own tests: {self.tests.summary}"]
        return result.assign_attrs(
            study=self.study,
            model=self.name,
            origin=json.dumps(self.origin, indent=1),
            calibration=json.dumps(vars(self.tests)),
            assumptions=[*result.assumptions, *stated * self.tests.passed],
            cautions=[*stated * (not self.tests.passed), *result.cautions],
        )

    def apply_files(self, files: Iterable[Place] = (), **options: Any) -> xr.Dataset:
        """What `hpcsim apply` finds in these files. `options` are its flags, such as `manifest` or `column`."""
        given = {name: value for name, value in options.items() if value is not None}
        given |= {"manifest": _path(given["manifest"])} if "manifest" in given else {}
        return self._signed(lambda: self._estimator.apply_files(_paths(files), given))

    def apply(self, *arrays: Any, **options: Any) -> xr.Dataset:
        """What `hpcsim apply` would find in these arrays.

        B modes: `apply(maps, unit=..., band_limit=None, polcconv=None, coordsys=None, r_max=None)`, with QU or
        IQU in RING order by channel label, or a list of such splits.

        21 cm: `apply(frequency_mhz, temperature_k, weights=None, lst_hours=None, band=None, others=())`, with a row for
        each spectrum if there are several. Each of `others` is a further measurement: a dict of those keywords, and
        of its `model` file if it has its own.
        """
        return self._signed(lambda: self._estimator.apply(*arrays, **options))


def open_model(path: Place, *, code: Code = ()) -> TrainedModel:
    """A file from a run's folder `models`, wherever it lies now."""
    model = read_lone_model(_path(path))
    return TrainedModel(
        model, study_type(model.study, path).estimator(model, named_sources(code)), _path(path)
    )


class FinishedRun:
    """A run whose networks are trained. Refusals raise UserError."""

    def __init__(self, run: Run) -> None:
        run.refuse_stale("Restore its job.toml, or run that job with --redo.")
        run.require("report")
        self._run, self.folder, self.job = run, run.folder, run.job
        self._models: dict[str, TrainedModel] = {}

    def _open(self, store: Store, group: str) -> xr.Dataset:
        import xarray as xr

        if group not in store.groups:
            raise UserError(f"The run has no group {group!r}. {did_you_mean(group, list(store.groups))}")
        if missing := [chunk for chunk in store.pending() if chunk[0] == group]:  # Zarr would read NaN
            raise UserError(f"{store.describe(missing[0])} is missing. hpcsim verify makes it again.")
        return xr.open_zarr(store.path, group=group)

    def sims(self, group: str = "train") -> xr.Dataset:
        """A group of sims.zarr, read lazily."""
        return self._open(self._run.sims, group)

    def reduced(self, group: str = "train") -> xr.Dataset:
        """A group of reduced.zarr, read lazily."""
        return self._open(self._run.reduced, group)

    def scored(self, group: str = "evaluation") -> xr.Dataset:
        """A group of scored.zarr, read lazily."""
        return self._open(self._run.scored, group)

    @property
    def metrics(self) -> pd.DataFrame:
        """The scores of report/metrics.csv."""
        import pandas as pd

        if not (path := self.folder / "report" / "metrics.csv").exists():
            raise UserError(f"There is no {path} yet. hpcsim report writes it.")
        return pd.read_csv(path)

    def export(
        self,
        out: Place,
        realization: int = 0,
        *,
        group: str = "train",
        foreground: str | None = None,
        nside: int | None = None,
        redo: bool = False,
    ) -> list[Path]:
        """Write one simulated B-mode sky as a FITS file for each channel."""
        return _export(self._run, out, realization, redo, group=group, foreground=foreground, nside=nside)

    def model(self, instrument: str | None = None) -> TrainedModel:
        """The one to apply. A 21-cm run with several instruments needs to be told which."""
        run, name = self._run, self._run.study.model_for(instrument, self.folder)
        if name not in self._models:
            model = run.completed(name, run.model(name))
            self._models[name] = TrainedModel(
                model, run.study.estimator(model, sources_in(run.job)), self.folder
            )
        return self._models[name]

    def apply_files(
        self, files: Iterable[Place] = (), *, instrument: str | None = None, **options: Any
    ) -> xr.Dataset:
        """`TrainedModel.apply_files`, with the run's model."""
        return self.model(instrument).apply_files(files, **options)

    def apply(self, *arrays: Any, instrument: str | None = None, **options: Any) -> xr.Dataset:
        """`TrainedModel.apply`, with the run's model."""
        return self.model(instrument).apply(*arrays, **options)


def open_run(folder: Place, *, code: Code = ()) -> FinishedRun:
    """A trained run. `code` names the files or modules of its parts, where they are needed and you trust them."""
    return FinishedRun(existing_run(_path(folder), code))


def apply(
    source: Place, files: Iterable[Place], out: Place, *, redo: bool = False, code: Code = (), **options: Any
) -> list[str]:
    """`hpcsim apply`, for a run folder or a model file. Returns the lines that it prints."""
    files, out = _paths(files), _path(out)
    applied = open_run(source, code=code) if _path(source).is_dir() else open_model(source, code=code)
    request = repr((_path(source).name, sorted(file.name for file in files), sorted(options.items())))
    with delivering(out, "result", request=request, redo=redo) as staged:
        page = applied.apply_files(files, **options).hpcsim.write(staged)
    return [*page.lines, str(out / "index.html")]


def fit(path: Place, settings: Changes | None = None) -> xr.Dataset:
    """r from the cross-spectra in a SACC file or a CosmoMC `.dataset`. The result draws itself, as `result.hpcsim`.

    `settings` is a dict by dotted key, such as `{"lensing": 1, "priors.beta_dust": {"mean": 1.6, "sigma": 0.1}}`.
    Any part that it names is imported.
    """
    import hpcsim.results  # noqa: F401 (it registers the accessor)
    from hpcsim.bmode.pipeline.fit.settings import fit_settings
    from hpcsim.bmode.pipeline.fit.steps import fit_file

    return fit_file(_path(path), fit_settings(settings or ())).assign_attrs(study=FIT)


def write_fit(path: Place, out: Place, settings: Changes | None = None, *, redo: bool = False) -> list[str]:
    """`hpcsim fit`. Returns the lines that it prints."""
    with delivering(
        out := _path(out), "result", request=repr((_path(path).name, settings)), redo=redo
    ) as staged:
        page = fit(path, settings).hpcsim.write(staged)
    return [*page.lines, str(out / "index.html")]

"""The studies by name, and the run that a job or a folder stands for."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json
from hpcsim.engine.job import Changes, Job, check, did_you_mean, read_job
from hpcsim.engine.parts import named_sources
from hpcsim.engine.runs import provenance
from hpcsim.engine.runs.run import Run
from hpcsim.engine.study import Study
from hpcsim.engine.training.model import read_lone_model

ENTRY_POINTS = "hpcsim.studies"  # under which an installed package offers a study of its own
FIT = "bmode-fit"  # stands for the study in a result of `fit`, which has no run
_BUILT_IN = {
    "bmode": "hpcsim.bmode.pipeline.study:BModeStudy",
    "global21": "hpcsim.global21.pipeline.study:Global21Study",
    "global21-drift": "hpcsim.global21.pipeline.drift:DriftStudy",
}


def study_type(name: object, source: object) -> type[Study]:
    known = dict(_BUILT_IN)
    if not isinstance(name, str) or name not in known:
        known |= {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    if not isinstance(name, str) or name not in known:
        found = "is missing" if name is None else f"= {name!r} is unknown"
        raise UserError(f"{source}: study {found}. {did_you_mean(str(name), list(known))}")
    return importlib.metadata.EntryPoint(name, known[name], ENTRY_POINTS).load()


def checked_job(job: str | Path | Mapping[str, Any], changes: Changes = (), **context: Any) -> Job:
    if isinstance(job, str | Path) and (path := Path(job)).suffix == ".safetensors":
        model = read_lone_model(path)
        own = study_type(model.study, path).job_changes(model, path)
        job = read_job({"study": model.study}, own).values
    document = read_job(job, changes)
    return check(study_type(document.values.get("study"), document.path.name).job_type, document, **context)


def run_of(job: Job, folder: Path) -> Run:
    return Run(folder, job, study_type(job.study, "The job")(job))


def new_run(job: str | Path, folder: Path, changes: Changes = ()) -> Run:
    """For a job that the user hands over, which may name code."""
    return run_of(checked_job(job, changes, trusted=True), folder)


def existing_run(folder: Path, code: Sequence[str | Path] = ()) -> Run:
    """Its parts can be used only if `code` names their files or modules."""
    provenance.read(folder)
    if not (folder / "job.toml").is_file() or not provenance.is_run(folder):
        raise UserError(f"{folder} is no hpcsim run with a job.toml. Give the --out folder of hpcsim run.")
    job = checked_job(folder / "job.toml", sources=named_sources(code))

    def record(name: str) -> dict[str, Any]:
        return read_json(folder / "records" / name / "settings.json") or {}

    return run_of(study_type(job.study, folder).as_stored(job, record), folder)

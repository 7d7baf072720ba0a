"""The studies by name, and the run that a job or a folder stands for."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from hpcsim.engine import provenance
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json
from hpcsim.engine.job import check, did_you_mean, read_job
from hpcsim.engine.run import Run

STUDIES = {"bmode": "BModeStudy", "global21": "Global21Study"}


def new_run(job: str, folder: Path, assignments: Sequence[str] = ()) -> Run:
    document = read_job(job, assignments)
    name = document.values.get("study")
    if not isinstance(name, str) or name not in STUDIES:
        found = "is missing" if name is None else f"= {name!r} is unknown"
        raise UserError(f"{document.path.name}: study {found}. {did_you_mean(str(name), list(STUDIES))}")
    study_type = getattr(importlib.import_module(f"hpcsim.{name}.study"), STUDIES[name])
    settings = check(study_type.job_type, document)
    return Run(folder, settings, study_type(settings))


def existing_run(folder: Path) -> Run:
    provenance.read(folder)
    if not (folder / "job.toml").is_file() or not provenance.is_run(folder):
        raise UserError(f"{folder} is no hpcsim run with a job.toml. Give the --out folder of hpcsim run.")
    run = new_run(str(folder / "job.toml"), folder)
    job = run.study.as_stored(run.job, read_json(folder / "records/sims/train/settings.json") or {})
    return run if job == run.job else Run(folder, job, type(run.study)(job))


def finished_run(folder: Path) -> Run:
    run = existing_run(folder)
    run.refuse_stale("Restore its job.toml, or run that job with --redo.")
    run.require("report")
    return run

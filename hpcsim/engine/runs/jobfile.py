"""A run's own job.toml, which a user may have annotated."""

from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import tomlkit

from hpcsim.engine.errors import UserError
from hpcsim.engine.files import write_atomic
from hpcsim.engine.job import Job, check, input_files, plain, read_toml


def _update(table: MutableMapping[str, Any], values: Mapping[str, Any]) -> None:
    for key in set(table) - set(values):
        del table[key]
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _update(table[key], value)
        elif table.get(key) != value:
            table[key] = value


def holds(path: Path, job: Job) -> bool:
    """Whether the file stands for this job, however it is written."""
    try:
        return path.exists() and plain(check(type(job), read_toml(path))) == plain(job)
    except UserError:
        return False


def write_job(path: Path, job: Job) -> None:
    """The job with every default filled in, and copies of the files that it names. Comments stay."""
    for file in input_files(job):
        if file.path != path.parent / file.stored:
            write_atomic(path.parent / file.stored, file.read())
    if path.exists() and read_toml(path).values == plain(job):
        return
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig") if path.exists() else "")
    _update(document, plain(job))
    write_atomic(path, tomlkit.dumps(document))

"""provenance.json: the code, the libraries and the outside data that made a run."""

import importlib.metadata
import json
import platform
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcsim.engine.errors import DiffersError, UserError
from hpcsim.engine.files import PACKAGE, read_json, write_json
from hpcsim.engine.store import FORMAT_VERSION
from hpcsim.engine.streams import STREAM_VERSION, distributions

DISTRIBUTION = "hpcsim-cosmo"
LIBRARIES = "numpy numba scipy healpy ducc0 pysm3 camb mpi4py mpich zarr dask distributed torch horovod"


def version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _commit() -> str | None:
    if (PACKAGE.parent / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(PACKAGE.parent), "describe", "--always", "--dirty", "--abbrev=40"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    origin = importlib.metadata.distribution(DISTRIBUTION).read_text("direct_url.json")
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def read(folder: Path) -> dict[str, Any]:
    found = read_json(folder / "provenance.json")
    if not isinstance(found, dict) or not isinstance(found.get("format_version", 1), int):
        return {}  # another program's
    if found.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{folder} has the format {found['format_version']}, from a newer hpcsim. Upgrade.")
    return found


def is_run(folder: Path) -> bool:
    """By the mark that is written before all else, or by the record that format 1 wrote first."""
    marks = {"provenance.json": "stream_version", "records/sims/train/settings.json": "streams"}
    return any(
        isinstance(found := read_json(folder / name), dict) and key in found for name, key in marks.items()
    )


def stamp(folder: Path) -> None:
    versions = {"format_version": FORMAT_VERSION, "stream_version": STREAM_VERSION}
    write_json(folder / "provenance.json", read(folder) | versions)


def _software() -> dict[str, str | None]:
    return {
        "hpcsim": version(DISTRIBUTION),
        "commit": _commit(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        **{name: version(name) for name in LIBRARIES.split()},
    }


def is_new_software(folder: Path, stage: str) -> bool:
    return _software() not in read(folder).get("software", {}).get(stage, [])


def note_stage(folder: Path, stage: str) -> None:
    """Record what runs a stage. A stage that was carried on with other software lists each."""
    if is_new_software(folder, stage):
        found = read(folder)
        found.setdefault("software", {}).setdefault(stage, []).append(_software())
        write_json(folder / "provenance.json", found)


def note_distributions(folder: Path) -> None:
    """While nothing is simulated."""
    write_json(folder / "provenance.json", read(folder) | {"distributions": distributions.signatures()})


def refuse_other_distributions(folder: Path) -> None:
    if changed := distributions.changed(read(folder).get("distributions", {})):
        raise DiffersError(
            f"numpy {version('numpy')} draws other numbers in Generator.{changed[0]} than {folder} was made with, "
            "so its seeds would give other skies."
        )


def changed_inputs(folder: Path, group: str, checksums: Mapping[str, str]) -> list[str]:
    """The outside files, and ways of using them, that differ from those that a group was simulated with."""
    known = read(folder).get("inputs", {}).get(group, checksums)
    return [name for name, checksum in checksums.items() if known.get(name) != checksum]


def note_inputs(folder: Path, inputs: Mapping[str, Mapping[str, str]]) -> None:
    """Record the checksums of the outside files of these groups."""
    found = read(folder)
    write_json(folder / "provenance.json", found | {"inputs": found.get("inputs", {}) | dict(inputs)})

"""Where files live, and how they are written so that a kill leaves the old one or the new one."""

import hashlib
import json
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent.parent
PARTIALS = f"*.{'[0-9a-f]' * 32}.partial"  # what a kill leaves of our writes, and of Zarr's
LARGE_BYTES = 10_000_000


def shipped(name: str) -> Path:
    """The folder `jobs` or `slurm`: inside the package in a wheel, beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def cache_folder() -> Path:
    """Where results that runs can share are kept."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HPCSIM_CACHE") or base / "hpcsim")


def write_atomic(path: Path, content: bytes | str, *, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def encode_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, encode_json(value))


def read_json(path: Path) -> Any:
    """What the file holds, or None if it is absent or was cut short."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError:
        return None


def uncache(path: Path) -> None:
    """Have Linux write a large file out, and drop from memory what of it is on disk already.

    Gigabytes that pass once would push all else from the page cache, and fresh pages cost more than used ones.
    """
    with suppress(FileNotFoundError), path.open("rb") as file:
        if sys.platform == "linux" and file.seek(0, os.SEEK_END) > LARGE_BYTES:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""One command at a time in a run folder. The kernel drops the lock when its holder dies."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from hpcsim.engine.errors import UserError

LOCK = "records/hpcsim.lock"


def _take(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UserError(
            f"{file.name} cannot be locked ({error.strerror}). Use a file system that is mounted with flock."
        ) from None
    return True


def is_locked(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    with (folder / LOCK).open() as file:
        return not _take(file, fcntl.LOCK_SH)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Lock a folder that is new, empty or a run folder already."""
    lock = folder / LOCK
    if folder.exists() and not (lock.exists() or (lock.parent / "sims").is_dir()):  # users delete locks
        if not folder.is_dir():
            raise UserError(f"{folder} is a file. Give --out a new or empty folder.")
        if other := next((path for path in folder.rglob("*") if path != lock.parent), None):
            raise UserError(
                f"{folder} is no hpcsim run, and holds {other.name}. Give --out a new or empty folder."
            )
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a+") as file:
        deadline = time.monotonic() + 0.5  # `hpcsim status` holds the lock for an instant
        while not _take(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise UserError(f"{folder} is in use by {lock.read_text()}. Wait for it, or stop it.")
            time.sleep(0.05)
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        yield

"""One command at a time in a folder. The kernel drops the lock when its holder dies."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from hpcsim.engine.errors import UserError

RUN_LOCK = "records/hpcsim.lock"


def _take(file: IO[bytes], kind: int) -> bool:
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
    if not (folder / RUN_LOCK).exists():
        return False
    with (folder / RUN_LOCK).open("rb") as file:
        return not _take(file, fcntl.LOCK_SH)


@contextmanager
def held(lock: Path, folder: Path) -> Iterator[None]:
    """Hold the lock of a folder. Its holder may delete it, and whoever waited for it then is refused."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("ab+", buffering=0) as file:
        deadline = time.monotonic() + 0.5  # `hpcsim status` holds the lock for an instant
        while not (taken := _take(file, fcntl.LOCK_EX)) and time.monotonic() < deadline:
            time.sleep(0.05)
        if not taken or os.fstat(file.fileno()).st_nlink == 0:
            holder = os.pread(file.fileno(), 200, 0).decode() or "another command"
            raise UserError(f"{folder} is in use by {holder}. Wait for it, or stop it.")
        file.truncate(0)
        with suppress(OSError):  # a full disk is for the work to report, which then tidies up
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield

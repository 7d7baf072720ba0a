"""What a stage tells its user: bars on a terminal, plain lines elsewhere, a log, and a state for `status`."""

import socket
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from hpcsim.engine.errors import UserError, explain
from hpcsim.engine.files import read_json, write_json

SECONDS_BETWEEN_LINES = 10


def log_path(folder: Path, stage: str) -> Path:
    return folder / "logs" / f"{stage}.log"


def read_state(folder: Path, stage: str) -> dict[str, Any]:
    return read_json(folder / "records" / f"{stage}.json") or {}


def note_preparation(folder: Path, error: UserError | None) -> None:
    """Preparing comes before the first attempt at simulate, and `status` shows its failure there."""
    if error:
        with suppress(UserError), Journal(folder, "simulate"):
            raise error
    elif read_state(folder, "simulate").get("state") == "failed":
        (folder / "records" / "simulate.json").unlink()


class Journal:
    """A context around one attempt at a stage. A full disk must not hide the error, so its writes may fail."""

    def __init__(self, folder: Path, stage: str) -> None:
        self.folder, self.stage, self.path = folder, stage, log_path(folder, stage)
        self._started = self._last_line = time.monotonic()
        self._state: dict[str, Any] = {}
        self._tasks: dict[str, TaskID] = {}
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bars = Progress(*columns, console=Console(), transient=True, refresh_per_second=2)

    def __enter__(self) -> Journal:
        self.path.parent.mkdir(exist_ok=True)
        self.note(state="running", host=socket.gethostname())
        if sys.stdout.isatty():
            self._bars.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if sys.stdout.isatty():
            self._bars.stop()
        seconds = round(time.monotonic() - self._started, 1)
        if error is None:
            self.note(state="done", seconds=seconds)
            self.say(f"done in {seconds} s")
        elif isinstance(error, Exception):
            cause = explain(error) or repr(error)
            self.log(cause)
            self.note(state="failed", cause=cause)
        else:
            self.log("interrupted")
            self.note(state="interrupted")

    def note(self, **facts: Any) -> None:
        self._state |= facts
        with suppress(OSError):
            write_json(self.folder / "records" / f"{self.stage}.json", self._state)

    def log(self, line: str) -> None:
        with suppress(OSError), self.path.open("a") as file:
            file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}\n")

    def say(self, line: str) -> None:
        self.log(line)
        print(f"{self.stage}: {line}", flush=True)

    def progress(self, unit: str, done: int, total: int) -> None:
        if unit not in self._tasks:
            self._tasks[unit] = self._bars.add_task(f"{self.stage}: {unit}", total=total, completed=done)
        self._bars.update(self._tasks[unit], completed=done)
        if time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            (self.log if sys.stdout.isatty() else self.say)(f"{done} of {total} {unit}")

"""Starting a stage's ranks, listening to them, and ending them."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psutil

from hpcsim.engine.device import LOCAL_RANKS, count_gpus
from hpcsim.engine.errors import UserError
from hpcsim.engine.runs.journal import Journal

ERROR_MARK = "hpcsim error: "
# Triton, which torch imports, lists what it leaked as each process ends. Only the log keeps that.
_LEAK_REPORT = re.compile(r"nanobind|- leaked |- \.\.\. skipped remainder")
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "NUMBA", "DUCC0", "NUMEXPR")
# glibc would hand each batch's arrays back to the kernel, and page faults would cost more than the work.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


def data_locations() -> dict[str, str]:
    """The variables that say where the cache and the templates are, for processes that may not inherit them."""
    names = ("HPCSIM_CACHE", "XDG_CACHE_HOME", "PYSM_LOCAL_DATA")
    return {name: str(Path(os.environ[name]).absolute()) for name in names if os.environ.get(name)}


def _thread_limits(threads: int) -> dict[str, str]:
    pools = {f"{pool}_NUM_THREADS": str(threads) for pool in _THREAD_POOLS}
    return pools | {"ZARR_THREADING__MAX_WORKERS": "1"}


def available_cores() -> int:
    return os.process_cpu_count() or 1


def local_launcher() -> str:
    """The mpich wheel's launcher that opens no network port, or else the site's."""
    found = shutil.which("mpiexec.gforker", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if found is None:
        raise UserError("There is no mpiexec. Run pip install mpich, or load your site's MPI.")
    return found


def refuse_outer_launcher() -> None:
    for name in ("SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"):
        if int(os.environ.get(name, "1")) > 1:
            raise UserError(
                f"This is one of {os.environ[name]} copies of the command, but hpcsim starts its own ranks. "
                f"Call it once, with --ranks {os.environ[name]} --launcher 'srun --mpi=pmi2' (or mpiexec)."
            )


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Where a stage runs. `launcher` is a command that takes `-n RANKS`; without one, on this machine."""

    ranks: int
    launcher: str | None = None
    interface: str | None = None  # of the Dask scheduler, when there is a launcher

    @property
    def training_ranks(self) -> int:
        """On a machine with GPUs, one for each."""
        return self.ranks if self.launcher else min(self.ranks, count_gpus() or self.ranks)

    def command(self, ranks: int) -> list[str]:
        try:
            words = shlex.split(self.launcher) if self.launcher else [local_launcher()]
        except ValueError as error:
            raise UserError(f"The launcher {self.launcher!r} is no command: {error}.") from None
        if not words or not shutil.which(words[0]):
            raise UserError(f"The launcher {self.launcher!r} is not on the PATH.")
        return [*words, "-n", str(ranks)]

    def environment(self, threads: int) -> dict[str, str]:
        environment = _KEEP_MEMORY | dict(os.environ)
        environment |= _thread_limits(threads) | {"PYTHONUNBUFFERED": "1"}
        environment["SLURM_EXPORT_ENV"] = "ALL"  # srun would inherit the NONE of sbatch --export=NONE
        if self.launcher is None:
            environment["UCX_TLS"] = "self,sm"  # shared memory, and no TCP port
        for name in LOCAL_RANKS:  # sbatch exports SLURM_LOCALID=0, which every rank would take for its own
            environment.pop(name, None)
        return environment


class Ranks:
    """The processes of one launch. Leaving the context ends any that remain."""

    def __init__(
        self, stage: str, folder: Path, resources: Resources, journal: Journal, *, size: int, threads: int = 1
    ) -> None:
        self._journal = journal
        self._errors: list[str] = []
        self._tail: deque[str] = deque(maxlen=3)
        parent = f"{os.getpid()}@{socket.gethostname()}"
        program = [sys.executable, "-P", "-m", "hpcsim.cli.rank", stage, str(size), parent]
        # As arguments, because some launchers drop the environment, and encoded, because some use a shell.
        needed = {"HPCSIM_RUN": str(folder)} | data_locations() | _thread_limits(threads)
        program += [f"{name}={quote(os.fsencode(value))}" for name, value in needed.items()]
        command = [*resources.command(size), *program]
        journal.log(f"starting {shlex.join(command)}")
        environment = resources.environment(threads)
        if stage != "reduce":  # MPI ranks would wait for ever for one that died, and srun would let them
            environment["SLURM_KILL_BAD_EXIT"] = "1"
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C comes to us alone, and we end the ranks
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in filter(None, map(str.rstrip, output)):
                (self._journal.say if line.endswith("making it again.") else self._journal.log)(line)
                if not _LEAK_REPORT.search(line):
                    self._tail.append(line)
                if ERROR_MARK in line:
                    self._errors.append(line.partition(ERROR_MARK)[2])

    def wait(self, seconds: float) -> bool:
        """Whether the ranks are over, or one of them has failed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
            self._listener.join(2)
        return self._process.returncode is not None or bool(self._errors)

    def check(self) -> None:
        """Raise what a rank reported."""
        if self._errors:
            raise UserError(f"{self._errors[0]} (log: {self._journal.path})")

    def lost(self) -> UserError:
        """The error for ranks that ended early without a word."""
        return UserError(
            f"A rank ended early (status {self._process.returncode}), as when it is killed for lack of memory. "
            f"Its last words: {' '.join(self._tail) or 'none'} (log: {self._journal.path}). "
            "Repeat the command to carry on."
        )

    def stop(self) -> None:
        if self._process.poll() is None:
            with suppress(psutil.Error):
                family = psutil.Process(self._process.pid).children(recursive=True)
                self._process.terminate()  # a launcher passes this on to other hosts
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)
                for process in family:
                    with suppress(psutil.Error):
                        process.kill()
            self._process.kill()
            self._process.wait()
        self._listener.join(2)

"""mpi4py's one home."""

import sys
from pathlib import Path
from typing import Any

import psutil

from hpcsim.engine.errors import UserError


def _unlink_shared_memory() -> None:
    """Take the names off MPICH's segments, which every rank has mapped, so that they end with the ranks.

    MPICH leaves that to a clean exit, and names them after a SLURM step or a process id. Both recur, and
    later ranks would inherit the message queues of killed ones.
    """
    for area in psutil.Process().memory_maps() if sys.platform == "linux" else []:
        if area.path.startswith("/dev/shm/mpich_"):
            Path(area.path).unlink(missing_ok=True)


def join(expected: int) -> Any:
    """The world communicator, once it is known to hold every rank that was launched."""
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    _unlink_shared_memory()
    if MPI.COMM_WORLD.size != expected:
        raise UserError(
            f"{expected} ranks were launched, but MPI sees a world of size {MPI.COMM_WORLD.size}. "
            "Use the launcher 'srun --mpi=pmi2' with the mpich wheel, or the one that matches your site's MPI."
        )
    return MPI.COMM_WORLD


def abort() -> None:
    """End every rank, if this one has joined: they would wait for it for ever."""
    if "mpi4py.MPI" in sys.modules:
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(1)

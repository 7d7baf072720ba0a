"""mpi4py's one home."""

import sys
from typing import Any

from hpcsim.engine.errors import UserError


def join(expected: int) -> Any:
    """The world communicator, once it is known to hold every rank that was launched."""
    from mpi4py import MPI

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

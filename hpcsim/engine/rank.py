"""What one launched process does."""

import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import psutil

from hpcsim.engine import device, mpi
from hpcsim.engine.cluster.launch import ERROR_MARK
from hpcsim.engine.errors import explain
from hpcsim.engine.runs.run import Run


def _die_with(pid: int) -> None:
    """Nobody else ends the ranks of a command that got SIGKILL."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os._exit(1)


def _simulate(run: Run, size: int) -> None:
    world = mpi.join(size)
    chunks = world.bcast(run.sims.pending() if world.rank == 0 else None)
    for chunk in chunks[world.rank :: size]:
        run.sims.make(chunk)


def _train(run: Run, size: int) -> None:
    world = mpi.join(size)
    import torch

    from hpcsim.engine.horovod import Communicator
    from hpcsim.engine.training.trainer import Trainer

    names, communicator = world.bcast(run.untrained() if world.rank == 0 else None), Communicator(size)
    torch.set_flush_denormal(True)
    for name in names:
        torch.manual_seed(run.job.seed % 2**63)
        trainer = Trainer(
            run.study.lesson(name, run.reduced),
            communicator,
            device.current() or "cpu",
            run.model_records(name),
        )
        model = trainer.finish(name)
        if communicator.rank == 0:
            run.store_model(name, model)
        trainer.tidy()
    communicator.close()


def _reduce(run: Run, size: int) -> None:
    from hpcsim.engine.dask import work

    work(run)


def serve(stage: str, size: int, parent: str, load: Callable[[], Run]) -> None:
    """Do this rank's share of a stage. `parent` is PID@HOST of the command that launched it."""
    pid, _, host = parent.partition("@")
    if host == socket.gethostname():
        threading.Thread(target=_die_with, args=[int(pid)], daemon=True).start()
    try:
        with device.using(device.of_this_rank(may_share=stage == "train")):
            {"simulate": _simulate, "reduce": _reduce, "train": _train}[stage](load(), size)
    except Exception as error:
        message = explain(error)
        if message is None:
            traceback.print_exc()
        print(f"{ERROR_MARK}{' '.join((message or f'A rank failed: {error!r}').splitlines())}", flush=True)
        time.sleep(0.2)  # launchers drop output that is still on its way at an abort
        mpi.abort()
        os._exit(1)

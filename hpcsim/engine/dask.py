"""Dask's one home: a scheduler in the command's own process, and a worker in each launched rank.

All traffic uses TLS with a key made for the occasion, since a scheduler runs whatever it is sent.
Dashboards cannot use that key, so they stay on loopback.
"""

import asyncio
import logging
import shutil
import socket
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import dask
from distributed import Client, Future, LocalCluster, Security, Worker, get_worker, performance_report
from distributed.comm import get_address_host
from distributed.utils import get_ip

from hpcsim.engine.cluster.launch import Ranks, Resources
from hpcsim.engine.errors import UserError, explain
from hpcsim.engine.files import read_json, write_atomic, write_json
from hpcsim.engine.runs.journal import Journal
from hpcsim.engine.runs.run import Run
from hpcsim.engine.store import Chunk

LOOPBACK = "127.0.0.1"
MAX_RESTARTS = 3
_SCRATCH = "records/dask"
_CONFIG = {
    "distributed.admin.tick.interval": "500ms",  # the default costs a few percent of each core
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.profile.interval": "100ms",
}


def security(folder: Path) -> Security:
    """The credentials of a run's cluster, while it is up."""
    key, certificate = str(folder / "dask" / "key.pem"), str(folder / "dask" / "certificate.pem")
    roles = {f"tls_{role}_key": key for role in ("client", "scheduler", "worker")}
    roles |= {f"tls_{role}_cert": certificate for role in ("client", "scheduler", "worker")}
    return Security(require_encryption=True, tls_ca_file=certificate, **roles)


@contextmanager
def _keys(folder: Path) -> Iterator[None]:
    def tidy() -> None:
        shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
        for name in ("key.pem", "certificate.pem", "scheduler.json"):
            (folder / "dask" / name).unlink(missing_ok=True)
        with suppress(OSError):
            (folder / "dask").rmdir()

    tidy()
    try:
        for name in ("dask", _SCRATCH):
            (folder / name).mkdir(mode=0o700, exist_ok=True)
        fresh = Security.temporary()
        write_atomic(folder / "dask" / "key.pem", fresh.tls_client_key, mode=0o600)
        write_atomic(folder / "dask" / "certificate.pem", fresh.tls_client_cert, mode=0o600)
        yield
    finally:
        tidy()


def work(run: Run) -> None:
    """Be a worker until the scheduler closes."""

    async def serve(scratch: str) -> None:
        while not (scheduler := read_json(run.folder / "dask" / "scheduler.json")):
            await asyncio.sleep(0.05)
        worker = Worker(
            scheduler["address"],
            # The interface that leads to the scheduler. Without a host, it would listen on all of them.
            host=get_ip(get_address_host(scheduler["address"])),
            nthreads=1,
            memory_limit=0,
            security=security(run.folder),
            dashboard=False,
            dashboard_address=f"{LOOPBACK}:0",
            local_directory=scratch,
            death_timeout=120,
        )
        worker.extensions["hpcsim"] = run
        async with worker:
            await worker.finished()

    with dask.config.set(_CONFIG), tempfile.TemporaryDirectory(dir=run.folder / _SCRATCH) as scratch:
        asyncio.run(serve(scratch))


def make_chunk(name: str, group: str, axis: str, index: int) -> None:
    store = getattr(get_worker().extensions["hpcsim"], name)
    if not store.is_finished((group, axis, index)):  # Dask repeats the tasks of a worker that it lost
        store.make((group, axis, index))


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("distributed", "bokeh", "tornado", "asyncio")]
    handler, before = logging.FileHandler(path), [(logger.handlers, logger.propagate) for logger in loggers]
    handler.setLevel(logging.WARNING)
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    # A full disk is reported once, by the task that meets it.
    raises, logging.raiseExceptions = logging.raiseExceptions, False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Port 8787 is already in use")
            yield
    finally:  # a notebook goes on after the run
        logging.raiseExceptions = raises
        for logger, settings in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = settings
        with suppress(OSError):
            handler.close()


def _scheduler(run: Run, resources: Resources) -> LocalCluster:
    host = None if resources.interface else socket.gethostname() if resources.launcher else LOOPBACK
    try:
        return LocalCluster(
            n_workers=0,
            protocol="tls",
            host=host,
            interface=resources.interface,
            security=security(run.folder),
            dashboard_address=f"{LOOPBACK}:8787",
            silence_logs=False,
        )
    except (ValueError, RuntimeError) as error:
        where = resources.interface or host
        raise UserError(f"Dask cannot listen on {where}: {error}. Name another --interface.") from None


def _raise_failure(future: Future, journal: Journal) -> None:
    error = future.exception()
    journal.log("".join(traceback.format_exception(type(error), error, future.traceback())))
    raise UserError(explain(error) or f"The task {future.key} failed: {error!r} (log: {journal.path})")


def make_all(
    run: Run, name: Literal["reduced", "scored"], chunks: list[Chunk], resources: Resources, journal: Journal
) -> None:
    """Make these chunks of a store on a cluster that lives for this call."""
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_CONFIG))
        stack.enter_context(_logging_to(journal.path))
        stack.enter_context(_keys(run.folder))
        launched = stack.enter_context(ExitStack())

        def launch() -> Ranks:
            size = min(resources.ranks, len(chunks))
            return launched.enter_context(Ranks("reduce", run.folder, resources, journal, size=size))

        ranks = launch()  # the workers import while the scheduler starts
        cluster = stack.enter_context(_scheduler(run, resources))
        client = stack.enter_context(Client(cluster, security=security(run.folder)))
        stack.callback(launched.close)  # idle or interrupted workers have nothing to save
        write_json(run.folder / "dask" / "scheduler.json", {"address": cluster.scheduler_address})
        dashboard = f"http://{LOOPBACK}:{cluster.scheduler.services['dashboard'].port}/status"
        journal.note(dashboard=dashboard)
        journal.say(f"Dask dashboard at {dashboard}")

        page = "dask-performance.html" if name == "reduced" else "dask-scoring.html"
        report = performance_report(run.folder / "logs" / page, mode="inline")
        report.__enter__()  # not a `with`: after a failure it would wait for workers that are gone
        futures = [
            client.submit(make_chunk, name, *chunk, key=(run.study.task_name(*chunk[:2]), i), priority=-i)
            for i, chunk in enumerate(chunks)
        ]
        _watch(futures, ranks, launch, journal, total=len(getattr(run, name).chunks()))
        report.__exit__(None, None, None)


def _watch(
    futures: list[Future], ranks: Ranks, launch: Callable[[], Ranks], journal: Journal, total: int
) -> None:
    restarts = 0
    waiting = futures
    while waiting := [future for future in waiting if future.status != "finished"]:
        journal.progress("chunks", total - len(waiting), total)
        if failed := next((future for future in waiting if future.status == "error"), None):
            _raise_failure(failed, journal)
        if ranks.wait(0.1):
            ranks.check()
            restarts += 1
            if restarts > MAX_RESTARTS:
                raise ranks.lost()
            journal.say("a worker died: starting the workers again")
            ranks = launch()

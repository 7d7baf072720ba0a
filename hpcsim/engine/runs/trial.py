"""Each stage's time and memory, from a few rows of each table and a few steps of each network, made in memory."""

import math
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from hpcsim.engine import device
from hpcsim.engine.store import Maker
from hpcsim.engine.study import Group, Study, Table
from hpcsim.engine.training.model import Model
from hpcsim.engine.training.threads import one_thread

_FIRST_ROWS, _GROWTH, _LONG_ENOUGH, _STEPS = 10, 4, 0.06, 2
# Seconds that no trial in one process sees, as benchmarks/jobs.py finds them.
_START = {"simulate": 2.0, "reduce": 6.0, "train": 5.0, "report": 12.0}
_PER_BYTE, _PER_FILE, _PER_EXCHANGE = 2.5e-9, 0.004, 0.001


class Cost(NamedTuple):
    seconds: float
    is_limit: bool = False  # training may stop sooner
    working_bytes: int = 0  # what setting up kept, and the most that arrays took for a block of rows


def _timed[T](work: Callable[[], T]) -> tuple[T, float]:
    """By the core's clock, so that other users of a login node do not count."""
    start = time.process_time()
    return work(), time.process_time() - start


class _Sample:
    """A store of which only the first rows are made. Its other rows repeat them."""

    def __init__(self, groups: Iterable[Group], maker: Maker) -> None:
        self._tables, self._maker = {group.name: group.tables for group in groups}, maker
        self._values: dict[tuple[str, str], np.ndarray] = {}
        self.coverage = 1.0  # the share of its table that `spans` last gave
        self.kept_bytes = self._peak_bytes = 0

    def _table(self, group: str, name: str) -> Table:
        return next(table for table in self._tables[group] if name in table.variables)

    def _make(self, group: str, table: Table, rows: int) -> float:
        """The seconds for each row."""
        rows = table.length if table.chunks == 1 and table.row_bytes < 100 else min(rows, table.length)
        values, seconds = _timed(partial(self._maker, group, table.axis, range(rows)))
        self._values |= {
            (group, name): values[name].astype(one.dtype) for name, one in table.variables.items()
        }
        return seconds / rows

    def read(self, group: str, name: str, rows: range | None = None) -> np.ndarray:
        table = self._table(group, name)
        if (group, name) not in self._values:
            self._make(group, table, _FIRST_ROWS)
        values, rows = self._values[group, name], rows or range(table.length)
        return values[np.arange(rows.start, rows.stop) % len(values)]

    def spans(self, group: str, name: str) -> list[range]:
        table = self._table(group, name)
        self.coverage = len(table.rows(0)) / table.length
        return [table.rows(0)]

    def _row_seconds(self, group: str, table: Table) -> float:
        rows = min(_FIRST_ROWS, table.chunk)
        before = psutil.Process().memory_info().rss
        self._make(group, table, 1)  # which sets things up
        self.kept_bytes += max(psutil.Process().memory_info().rss - before, 0)
        tracemalloc.start()
        try:
            self._make(group, table, rows)
            self._peak_bytes = max(self._peak_bytes, tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        while (each := self._make(group, table, rows)) * rows < _LONG_ENOUGH and rows < table.chunk:
            rows = min(rows * _GROWTH, table.chunk)
        return each

    def cost(self, ranks: int) -> Cost:
        """For the whole store. Tables of the same shape are taken to cost the same."""
        costs: dict[str, float] = {}
        total, chunks = 0.0, 0
        for group, table in ((name, table) for name, own in self._tables.items() for table in own):
            if (shape := repr(table.variables)) not in costs:
                costs[shape] = self._row_seconds(group, table) + _PER_BYTE * table.row_bytes
            total += costs[shape] * table.length + _PER_FILE * table.chunks * (len(table.variables) + 1)
            chunks += table.chunks
        return Cost(total / max(min(ranks, chunks), 1), working_bytes=self.kept_bytes + self._peak_bytes)


class _Rehearsal:
    def __init__(self, study: Study) -> None:
        self._study, self._models = study, dict[str, Model]()
        self.sims = _Sample(study.simulated(), study.simulate)
        self.reduced = _Sample(study.reduced(), partial(study.reduce, sims=self.sims))
        self.scored = _Sample(study.scored(), partial(study.score, results=self))

    def model(self, name: str) -> Model:
        return self._models[name]

    def train(self, name: str, ranks: int) -> Cost:
        from hpcsim.engine.horovod import Communicator
        from hpcsim.engine.training.trainer import Trainer

        lesson, setup = _timed(partial(self._study.lesson, name, self.reduced))
        piece, schedule = next(iter(lesson.train())), lesson.schedule
        count, share = len(piece[0]) / self.reduced.coverage, math.ceil(schedule.batch_size / ranks)

        def samples(rows: int) -> list[list[np.ndarray]]:
            return [[array[np.arange(rows) % len(array)] for array in piece]]

        short = replace(
            lesson,
            train=partial(samples, _STEPS * share),
            validation=partial(samples, 1),
            schedule=replace(schedule, batch_size=share, max_epochs=1, learning_rate=0.0),
        )
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(short, Communicator(1), device.current() or "cpu", Path(folder))
            step = min(_timed(trainer.run_epoch)[1] for _ in range(2)) / _STEPS + _PER_EXCHANGE * (ranks > 1)
        self._models[name] = trainer.model()
        reading = 2 * _PER_BYTE * count * sum(array[0].nbytes for array in piece)
        steps = schedule.max_epochs * math.ceil(count / schedule.batch_size)
        return Cost(setup + reading + steps * step, schedule.patience is not None)


def stage_costs(study: Study, ranks: int, training_ranks: int) -> dict[str, Cost]:
    """On this machine. The study is of no further use."""
    study.rehearse()
    trial = _Rehearsal(study)
    with one_thread(), device.using(device.of_this_rank()):
        found = {"simulate": trial.sims.cost(ranks), "reduce": trial.reduced.cost(ranks)}
        trained = [trial.train(name, training_ranks) for name in study.models() if study.has_weights(name)]
        trial.scored.kept_bytes = trial.reduced.kept_bytes  # scoring sets the same things up
        found |= {
            "train": Cost(sum(own.seconds for own in trained), any(own.is_limit for own in trained)),
            "report": trial.scored.cost(ranks),
        }
    return {stage: own._replace(seconds=own.seconds + _START[stage]) for stage, own in found.items()}

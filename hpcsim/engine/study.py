"""What a study tells the engine: the layout of its stores, and how to fill a chunk of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

if TYPE_CHECKING:
    from hpcsim.engine.job import Job
    from hpcsim.engine.lesson import Lesson, Model
    from hpcsim.engine.page import Page


@dataclass(frozen=True)
class Variable:
    """One stored array. `axes` gives the name and length of each axis after its table's own."""

    axes: Mapping[str, int]
    dtype: str
    units: str


@dataclass(frozen=True)
class Table:
    """Arrays that share their first axis, made and stored `chunk` rows at a time.

    A chunk is the unit of work and of resuming. `chunk` is for new work: stored work keeps its own, so the
    values must not depend on it.
    """

    axis: str
    length: int
    chunk: int
    variables: Mapping[str, Variable]

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(v.axes.values()) * np.dtype(v.dtype).itemsize for v in self.variables.values())

    @property
    def chunk_bytes(self) -> int:
        """Zarr pads the last chunk of an array to the full size."""
        return self.row_bytes * min(self.chunk, self.length)

    def rows(self, index: int) -> range:
        return range(index * self.chunk, min((index + 1) * self.chunk, self.length))


@dataclass(frozen=True)
class Group:
    """A group of a store, such as `train`. Its tables have different axes.

    `settings` is all that the values depend on; when it changes, the group is stale. It holds what JSON
    can, and sections of the job as `recorded` gives them. A job may ask for fewer variables than are stored.
    A reduced group also depends on the simulated group of its name, which the engine adds.
    `labels` are coordinates for xarray, by axis.
    """

    name: str
    settings: Mapping[str, Any]
    tables: Sequence[Table]
    labels: Mapping[str, Sequence[Any]] = field(default_factory=dict)


class Reader(Protocol):
    """A store, as a study sees it. What it returns has passed its checksum."""

    def read(self, group: str, name: str, rows: range | None = None) -> np.ndarray:
        """Consecutive rows of an array, or all of it. Whole chunks are read, so ask for whole chunks."""


class Results(Protocol):
    """A run whose simulate, reduce and train stages are finished."""

    @property
    def sims(self) -> Reader: ...

    @property
    def reduced(self) -> Reader: ...

    def model(self, name: str) -> Model: ...


class Study(Protocol):
    """Every process makes its own from the job, so making one is cheap and heavy set-up is lazy."""

    job_type: ClassVar[type[Job]]

    def __init__(self, job: Any) -> None: ...

    @staticmethod
    def as_stored(job: Any, record: Mapping[str, Any]) -> Any:
        """A stored job that means today what it meant to the release that wrote the record of `train`."""

    def check_files(self) -> None:
        """Read the files that the job names, so that a bad one is refused before any work is discarded."""

    def prepare(self, group: str) -> dict[str, str]:
        """Fetch and cache what simulating a group needs. Returns the SHA-256 of each outside file, by name."""

    def preparation_bytes(self) -> int:
        """The memory that `prepare` may take."""

    def simulated(self) -> list[Group]: ...

    def simulate(self, group: str, axis: str, rows: range) -> Mapping[str, np.ndarray]:
        """One chunk of every variable of the table with this first axis."""

    def reduced(self) -> list[Group]: ...

    def reduce(self, group: str, axis: str, rows: range, sims: Reader) -> Mapping[str, np.ndarray]:
        """The same for the reduced store."""

    def task_name(self, group: str, axis: str) -> str:
        """What reducing this table is called on the Dask dashboard, in words joined by hyphens."""

    def models(self) -> Mapping[str, Mapping[str, Any]]:
        """The settings of each network to train, by name. The engine adds those of the group `train`."""

    def lesson(self, model: str, reduced: Reader) -> Lesson:
        """The untrained network and its data, from the group `train`. torch is seeded by the job."""

    def report(self, results: Results) -> Page:
        """The report, with its `metrics`."""

    def apply(self, results: Results, files: Sequence[Path], options: Mapping[str, str]) -> Page:
        """The page for a user's data, with its `result`. `options` holds the flags given, by name."""

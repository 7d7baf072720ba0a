"""What a study tells the engine: the layout of its stores, and how to fill a chunk of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.training.model import Context, Model

if TYPE_CHECKING:
    import xarray as xr

    from hpcsim.engine.job import Job
    from hpcsim.engine.parts import Source
    from hpcsim.engine.report.page import Page
    from hpcsim.engine.training.lesson import Lesson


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
    A reduced or scored group also depends on the simulated group of its name, or on `source`. A scored
    group depends on any `model` too. The engine adds those.
    `labels` are coordinates for xarray, by axis.
    """

    name: str
    settings: Mapping[str, Any]
    tables: Sequence[Table]
    labels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    source: str = ""
    model: str = ""


class Reader(Protocol):
    """A store, as a study sees it. What it returns has passed its checksum."""

    def read(self, group: str, name: str, rows: range | None = None) -> np.ndarray:
        """Consecutive rows of an array, or all of it. Whole chunks are read, so ask for whole chunks."""

    def spans(self, group: str, name: str) -> list[range]:
        """The rows of each of an array's chunks."""


class Results(Protocol):
    """A run whose simulate, reduce and train stages are finished."""

    @property
    def sims(self) -> Reader: ...

    @property
    def reduced(self) -> Reader: ...

    @property
    def scored(self) -> Reader: ...

    def model(self, name: str) -> Model: ...


class Estimator(Protocol):
    """A model, ready for a user's data. A result's attributes hold its `assumptions` and `cautions`.

    It claims no detection if the model's `tests.missed_grossly`.
    """

    def apply_files(self, files: Sequence[Path], options: Mapping[str, Any]) -> xr.Dataset:
        """`options` holds the flags of `hpcsim apply` that were given, by name."""

    def apply(self, *arrays: Any, **options: Any) -> xr.Dataset: ...


class Study(Protocol):
    """Every process makes its own from the job, so making one is cheap, imports no part, and sets up lazily.

    A study that inherits from this class needs only the methods that have no body.
    """

    job_type: ClassVar[type[Job]]

    def __init__(self, job: Any) -> None: ...

    @staticmethod
    def as_stored(job: Any, record: Callable[[str], Mapping[str, Any]]) -> Any:
        """A stored job that means today what it meant to the release that wrote each `record("sims/train")`."""
        return job

    @staticmethod
    def job_changes(model: Model, path: Path) -> Mapping[str, Any]:
        """The settings, by dotted key, of a job that trains this model again from its file alone."""
        raise UserError(f"{path} is a model, and no job. Give its run's job.toml.")

    def check_files(self) -> None:
        """Try the job's files and parts, so that a bad one is refused before any work is discarded."""
        return None

    def prepare(self, group: str) -> dict[str, str]:
        """Fetch and cache what simulating a group needs. Returns the SHA-256 of each outside file, by name."""
        return {}

    def preparation_bytes(self) -> int:
        """The memory that `prepare` may take."""
        return 0

    def rehearse(self) -> None:
        """From now on only the time counts, so what `prepare` would fetch may have a stand-in."""
        return None

    def simulated(self) -> list[Group]: ...

    def simulate(self, group: str, axis: str, rows: range) -> Mapping[str, np.ndarray]:
        """One chunk of every variable of the table with this first axis."""

    def reduced(self) -> list[Group]: ...

    def reduce(self, group: str, axis: str, rows: range, sims: Reader) -> Mapping[str, np.ndarray]:
        """The same for the reduced store."""

    def task_name(self, group: str, axis: str) -> str:
        """What reducing or scoring this table is called on the Dask dashboard, in words joined by hyphens."""
        return f"reduce-{group}"

    def models(self) -> Mapping[str, Mapping[str, Any]]:
        """The settings of each network to train, by name. The engine adds those of its data."""

    def has_weights(self, model: str) -> bool:
        """One without needs no lesson. Its file holds only its context and its tests."""
        return True

    def lesson(self, model: str, reduced: Reader) -> Lesson:
        """The untrained network and its data: the reduced group of its name, or else `train`. torch is seeded."""

    def context(self, model: str, sims: Reader) -> Context:
        """What the model's file must hold beside the weights, for `estimator`."""
        return Context()

    def scored(self) -> list[Group]:
        """What a trained network finds in the test sets, where that is too slow for the report's one process."""
        return []

    def score(self, group: str, axis: str, rows: range, results: Results) -> Mapping[str, np.ndarray]:
        """One chunk of it."""
        return {}

    def report(self, results: Results) -> Page:
        """The report, with its `metrics`."""

    def model_for(self, instrument: str | None, folder: Path) -> str:
        """The model that applying the whole run means."""
        return next(iter(self.models()))

    @staticmethod
    def estimator(model: Model, sources: Mapping[str, Source]) -> Estimator:
        """From the model alone, and any code that the user named."""

    @staticmethod
    def page(result: xr.Dataset) -> Page:
        """From an estimator's result alone. Its `result` becomes result.json."""

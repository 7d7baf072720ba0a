"""Zarr's one home: stores in which a chunk is data only if its checksum and its completion record agree.

Zarr reads a missing chunk as the fill value, without an error. So a record is written after each chunk,
with the size and CRC of each of its files, and a chunk that does not match it is made again. The record
outlives the chunk, and holds a sketch of each array, so that other values cannot take its place.
"""

import os
import shutil
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpcsim.engine.errors import DiffersError, UserError
from hpcsim.engine.files import PARTIALS, read_json, uncache, write_json
from hpcsim.engine.stored.sketch import ROUNDING, Sketch, difference, sketch
from hpcsim.engine.streams import STREAM_VERSION
from hpcsim.engine.study import Group, Table, Variable

if TYPE_CHECKING:
    import zarr

FORMAT_VERSION = 2
_SKETCHES = "/sketches"  # in a record, beside the names of arrays

Chunk = tuple[str, str, int]  # group, first axis of the table, index
Maker = Callable[[str, str, range], Mapping[str, np.ndarray]]


def _array_options(table: Table, variable: Variable) -> dict[str, Any]:
    from zarr.codecs import Crc32cCodec

    dtype = np.dtype(variable.dtype)
    return {
        "shape": (table.length, *variable.axes.values()),
        "chunks": (min(table.chunk, table.length), *variable.axes.values()),
        "dtype": dtype,
        "fill_value": np.nan if dtype.kind == "f" else -1 if dtype.kind == "i" else 0,
        "compressors": [Crc32cCodec()],  # noise does not compress
        "chunk_key_encoding": {"name": "default", "separator": "."},  # no folder for each chunk
        "dimension_names": (table.axis, *variable.axes),
        "attributes": {"units": variable.units},
    }


class Store:
    """The groups of one Zarr store. `maker(group, axis, rows)` computes any of its chunks."""

    def __init__(self, path: Path, records: Path, groups: Sequence[Group], maker: Maker) -> None:
        self.path, self.records, self.maker = path, records, maker
        self.groups = {group.name: group for group in groups}
        self._arrays: dict[tuple[str, str], zarr.Array] = {}
        self._latest: dict[tuple[str, str], tuple[int, np.ndarray]] = {}
        self._written: deque[Chunk] = deque(maxlen=3)  # the disk may lag behind by this many

    def table(self, group: str, axis: str) -> Table:
        return next(table for table in self.groups[group].tables if table.axis == axis)

    def chunks(self) -> list[Chunk]:
        """A group's tables of one chunk come first, since its constants are among them."""
        return [
            (group.name, table.axis, index)
            for group in self.groups.values()
            for table in sorted(group.tables, key=lambda table: table.chunks > 1)
            for index in range(table.chunks)
        ]

    def pending(self) -> list[Chunk]:
        """Chunks that were never finished, or whose files are gone, cut or replaced."""
        return [chunk for chunk in self.chunks() if not self.is_finished(chunk)]

    def finished(self) -> list[Chunk]:
        """The others. They are found from the records, so a vast job that has not begun costs nothing."""
        return [chunk for chunk in self._recorded() if self.is_finished(chunk)]

    def _recorded(self) -> list[Chunk]:
        return [
            (group.name, table.axis, int(record.stem.rpartition("-")[2]))
            for group in self.groups.values()
            for table in group.tables
            for record in sorted((self.records / group.name).glob(f"{table.axis}-*.chunk"))
        ]

    def count_finished(self) -> int:
        """A quick count, from the records alone. It includes chunks that were lost since."""
        return sum(1 for group in self.groups for _ in (self.records / group).glob("*.chunk"))

    def describe(self, chunk: Chunk) -> str:
        group, axis, index = chunk
        rows = self.table(group, axis).rows(index)
        return f"{self.path.name}/{group} chunk {index} ({axis} {rows.start} to {rows.stop - 1})"

    def create(self) -> None:
        """Write the metadata, keeping every finished chunk. One process does this, before any other writes."""
        import zarr

        for partial in self.path.rglob(PARTIALS):
            partial.unlink()
        versions = {"format_version": FORMAT_VERSION, "stream_version": STREAM_VERSION}
        for group in self.groups.values():
            (self.records / group.name).mkdir(parents=True, exist_ok=True)
            # Built aside and moved in file by file, because Zarr deletes an array that it creates again.
            fresh = self.records / "metadata"
            root = zarr.create_group(fresh, attributes=versions, overwrite=True)
            node = root.create_group(group.name, attributes=versions)
            for table in group.tables:
                for name, variable in table.variables.items():
                    node.create_array(name, **_array_options(table, variable))
            for axis, labels in group.labels.items():
                dtype: Any = str if isinstance(labels[0], str) else np.asarray(labels).dtype
                array = node.create_array(axis, shape=(len(labels),), dtype=dtype, dimension_names=[axis])
                array[:] = np.asarray(labels)
            with warnings.catch_warnings(action="ignore"):  # consolidation is an extension to Zarr v3
                zarr.consolidate_metadata(fresh, path=group.name)
            for file in [path for path in fresh.rglob("*") if path.is_file()]:
                target = self.path / file.relative_to(fresh)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.move(target)
            shutil.rmtree(fresh)
        with warnings.catch_warnings(action="ignore"):
            zarr.consolidate_metadata(self.path)

    def make(self, chunk: Chunk) -> None:
        """Compute one chunk, store it, and only then record it. What survives of it stays as it is."""
        group, axis, index = chunk
        rows, record = self.table(group, axis).rows(index), read_json(self._record(chunk)) or {}
        values = self._computed(chunk)
        surviving = self._surviving(chunk) if record else {}
        known = record.get(_SKETCHES, {}) | {name: sketch(array) for name, array in surviving.items()}
        sketches = {name: sketch(array) for name, array in values.items()}
        self._compare(chunk, sketches, known)
        for name in values.keys() - surviving.keys():
            self._array(group, name)[rows.start : rows.stop] = values[name]
        seals = {name: self._seal(chunk, name) for name in values}
        for name in [name for name, seal in seals.items() if record.get(name, seal) != seal]:
            if name not in known and not self._rounds_differently(chunk, name):
                self._refuse(chunk, f"{name} has another checksum")
            print(f"{self.describe(chunk)}: {name} is rounded differently after making it again.", flush=True)
        sketches = known | {name: one for name, one in sketches.items() if name not in known}
        write_json(self._record(chunk), record | seals | {_SKETCHES: sketches})
        self._written.append(chunk)
        for recent in self._written:
            for file in self._files(recent).values():
                uncache(file)

    def _computed(self, chunk: Chunk) -> dict[str, np.ndarray]:
        group, axis, index = chunk
        table = self.table(group, axis)
        values = self.maker(group, axis, rows := table.rows(index))
        for name, variable in table.variables.items():
            if values[name].shape != (len(rows), *variable.axes.values()):
                raise ValueError(f"{name} of {self.describe(chunk)} has the shape {values[name].shape}")
        return {name: np.asarray(values[name], one.dtype) for name, one in table.variables.items()}

    def _surviving(self, chunk: Chunk) -> dict[str, np.ndarray]:
        found = {name: self._load(chunk, name) for name in self._files(chunk)}
        return {name: values for name, values in found.items() if values is not None}

    def _compare(self, chunk: Chunk, new: Mapping[str, Sketch], old: Mapping[str, Sketch]) -> None:
        for name in filter(old.__contains__, new):
            if (found := difference(new[name], old[name])) > ROUNDING:
                self._refuse(chunk, f"{name} differs by about {found:.1g} of its size")

    def _refuse(self, chunk: Chunk, how: str) -> None:
        for name, file in self._files(chunk).items():
            if self._load(chunk, name) is None:  # no reader takes it for data, and the chunk shows as pending
                file.unlink(missing_ok=True)
        raise DiffersError(f"{self.describe(chunk)} comes out different when made again: {how}.")

    def _try(self, chunk: Chunk) -> dict[str, bool]:
        """Make a finished chunk again in memory, and stop if it differs. Tells which arrays have the same bits."""
        old, new = self._surviving(chunk), self._computed(chunk)
        self._compare(chunk, *({name: sketch(a) for name, a in arrays.items()} for arrays in (new, old)))
        return {name: np.array_equal(array, new[name], equal_nan=True) for name, array in old.items()}

    def _witness(self, group: str, axis: str) -> Chunk | None:
        """A finished chunk of this table, or else of its like in another group."""
        alike = sorted((c for c in self._recorded() if c[1] == axis), key=lambda chunk: chunk[0] != group)
        return next(filter(self.is_finished, alike), None)

    def _rounds_differently(self, chunk: Chunk, name: str) -> bool:
        """Releases up to format 2 recorded no sketch. Then a neighbour must show that only the rounding is new."""
        witness = self._witness(*chunk[:2])
        return witness is not None and not self._try(witness).get(name, True)

    def try_finished(self) -> None:
        """Stop unless a finished chunk of each unfinished table comes out as it did."""
        witnesses = {self._witness(*table) for table in {chunk[:2] for chunk in self.pending()}}
        with threadpool_limits(1):
            for chunk in sorted(filter(None, witnesses)):
                self._try(chunk)

    def whole(self, group: str, name: str) -> np.ndarray | None:
        """An array, if the group has it and none of it is missing or damaged. Nothing is made."""
        with suppress(StopIteration, UserError):  # it has none, or its metadata are damaged
            table = self._table_of(group, name)
            loaded = (self._load((group, table.axis, index), name) for index in range(table.chunks))
            if len(parts := [part for part in loaded if part is not None]) == table.chunks:
                return np.concatenate(parts)
        return None

    def _table_of(self, group: str, name: str) -> Table:
        return next(table for table in self.groups[group].tables if name in table.variables)

    def spans(self, group: str, name: str) -> list[range]:
        table = self._table_of(group, name)
        return [table.rows(index) for index in range(table.chunks)]

    def read(self, group: str, name: str, rows: range | None = None) -> np.ndarray:
        table = self._table_of(group, name)
        rows = range(table.length) if rows is None else rows
        parts = []
        for index in range(rows.start // table.chunk, (rows.stop - 1) // table.chunk + 1):
            start = index * table.chunk
            values = self._verified((group, table.axis, index), name)
            parts.append(values[max(rows.start - start, 0) : rows.stop - start])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def verify(self) -> None:
        """Read every chunk, which makes the damaged ones again. Records of earlier releases gain their sketches."""
        for chunk in self.chunks():
            sketches = {name: sketch(self._verified(chunk, name)) for name in self._files(chunk)}
            record = read_json(self._record(chunk))
            if sketches.keys() - (known := record.get(_SKETCHES, {})).keys():
                write_json(self._record(chunk), record | {_SKETCHES: sketches | known})

    def _verified(self, chunk: Chunk, name: str) -> np.ndarray:
        group, _, index = chunk
        latest = self._latest.get((group, name))
        if latest and latest[0] == index:  # neighbouring tasks share foregrounds and constants
            return latest[1]
        values = self._load(chunk, name)
        if values is None:
            print(f"{self.describe(chunk)} is damaged or missing: making it again.", flush=True)
            with threadpool_limits(1):  # as in the ranks, so that the same bits come out
                self.make(chunk)
            values = self._load(chunk, name)
        if values is None:
            raise UserError(f"{self.describe(chunk)} is damaged again as soon as written. Check the disk.")
        self._latest[group, name] = index, values
        return values

    def _load(self, chunk: Chunk, name: str) -> np.ndarray | None:
        group, axis, index = chunk
        if not self._is_sealed(chunk, [name]):
            return None
        array, rows = self._array(group, name), self.table(group, axis).rows(index)
        try:
            values = np.asarray(array[rows.start : rows.stop])
        except ValueError:  # the CRC does not match
            return None
        uncache(self._files(chunk)[name])
        return values

    def _array(self, group: str, name: str) -> zarr.Array:
        import zarr

        if (group, name) not in self._arrays:
            try:
                array = zarr.open_array(self.path / group / name, mode="r+")
            except ValueError, FileNotFoundError:
                where = self.path / group / name / "zarr.json"
                raise UserError(f"{where} is damaged or missing. hpcsim verify writes it again.") from None
            self._arrays[group, name] = array.with_config({"write_empty_chunks": True})
        return self._arrays[group, name]

    def _record(self, chunk: Chunk) -> Path:
        group, axis, index = chunk
        return self.records / group / f"{axis}-{index}.chunk"

    def _files(self, chunk: Chunk) -> dict[str, Path]:
        group, axis, index = chunk
        variables = self.table(group, axis).variables.items()
        return {name: self.path / group / name / f"c.{index}{'.0' * len(v.axes)}" for name, v in variables}

    def _seal(self, chunk: Chunk, name: str) -> str:
        """The size and the stored CRC of a file."""
        with self._files(chunk)[name].open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 4, 0))
            return f"{size} {file.read().hex()}"

    def _is_sealed(self, chunk: Chunk, names: Iterable[str]) -> bool:
        record = read_json(self._record(chunk))
        try:
            return record is not None and all(self._seal(chunk, name) == record.get(name) for name in names)
        except FileNotFoundError:
            return False

    def is_finished(self, chunk: Chunk) -> bool:
        return self._is_sealed(chunk, self.table(*chunk[:2]).variables)

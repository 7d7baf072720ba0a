"""Zarr's one home: stores in which a chunk is data only if its checksum and its completion record agree.

Zarr reads a missing chunk as the fill value, without an error. So a record is written after each chunk,
with the size and CRC of each of its files, and a chunk that does not match it is made again.
"""

import os
import shutil
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpcsim.engine.errors import UserError
from hpcsim.engine.files import PARTIALS, read_json, uncache, write_json
from hpcsim.engine.streams import STREAM_VERSION
from hpcsim.engine.study import Group, Table, Variable

if TYPE_CHECKING:
    import zarr

FORMAT_VERSION = 2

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
        groups = self.groups.values()
        return [(g.name, t.axis, index) for g in groups for t in g.tables for index in range(t.chunks)]

    def pending(self) -> list[Chunk]:
        """Chunks that were never finished, or whose files are gone, cut or replaced."""
        return [chunk for chunk in self.chunks() if not self.is_finished(chunk)]

    def finished(self) -> list[Chunk]:
        """The others. They are found from the records, so a vast job that has not begun costs nothing."""
        found = [
            (group.name, table.axis, int(record.stem.rpartition("-")[2]))
            for group in self.groups.values()
            for table in group.tables
            for record in (self.records / group.name).glob(f"{table.axis}-*.chunk")
        ]
        return [chunk for chunk in found if self.is_finished(chunk)]

    def count_finished(self) -> int:
        """A quick count, from the records alone."""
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
        for chunk in self.pending():
            self._record(chunk).unlink(missing_ok=True)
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
        """Compute one chunk, store it, and only then record it."""
        group, axis, index = chunk
        table = self.table(group, axis)
        rows = table.rows(index)
        values = self.maker(group, axis, rows)
        for name, variable in table.variables.items():
            if values[name].shape != (len(rows), *variable.axes.values()):
                raise ValueError(f"{name} of {self.describe(chunk)} has the shape {values[name].shape}")
            self._array(group, name)[rows.start : rows.stop] = values[name]
        write_json(self._record(chunk), self._seals(chunk))
        self._written.append(chunk)
        for recent in self._written:
            for file in self._files(recent).values():
                uncache(file)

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
        """Read every chunk, which makes the damaged ones again."""
        for chunk in self.chunks():
            for name in self.table(*chunk[:2]).variables:
                self._verified(chunk, name)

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
        if not self.is_finished(chunk):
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

    def _seals(self, chunk: Chunk) -> dict[str, str]:
        """The size and the stored CRC of each file of a chunk."""
        seals = {}
        for name, path in self._files(chunk).items():
            with path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - 4, 0))
                seals[name] = f"{size} {file.read().hex()}"
        return seals

    def is_finished(self, chunk: Chunk) -> bool:
        record = read_json(self._record(chunk))
        try:
            return record is not None and self._seals(chunk).items() <= record.items()
        except FileNotFoundError:
            return False

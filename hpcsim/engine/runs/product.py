"""A piece of stored work, and whether the settings that made it still mean what the job's do."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcsim.engine.files import read_json, write_json
from hpcsim.engine.job import Default
from hpcsim.engine.runs.migrations import upgraded_record
from hpcsim.engine.study import Group

_LAYOUT = "layout."
_ARRAY_FILES = ("c.[0-9]*", "c/0", "zarr.json")
_WORK_FILES = ("*.chunk", "checkpoint.safetensors", "progress.json", "weights.json")


def flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, Default) else json.loads(json.dumps(value))


def _remove(folder: Path, patterns: tuple[str, ...]) -> None:
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()


@dataclass(frozen=True)
class Product:
    """A network, or the `planned` group of a store, with everything that it depends on."""

    name: str
    group: str  # of simulations, from which it comes
    settings: dict[str, Any]  # flat
    data: Path
    records: Path
    planned: Group | None = None

    @property
    def values(self) -> dict[str, Any]:
        return {k: v.value if isinstance(v, Default) else v for k, v in self.settings.items()}

    @property
    def _record(self) -> dict[str, Any]:
        return upgraded_record(read_json(self.records / "settings.json") or {})

    def changes(self, since: Mapping[str, Any] | None = None) -> list[str]:
        """How the job's settings differ from those of the record, or from these."""
        record = self._record if since is None else upgraded_record(since)
        old, new = {k: v for k, v in record.items() if not k.startswith(_LAYOUT)}, self.values
        return [
            f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}"
            for key in sorted(old | new)
            if old.get(key) != new.get(key) and (key in old or not isinstance(self.settings[key], Default))
        ]

    @property
    def is_stale(self) -> bool:
        return bool(self.changes())

    @property
    def has_work(self) -> bool:
        return self.data.is_file() or any(any(self.records.glob(pattern)) for pattern in _WORK_FILES)

    @cached_property
    def layout(self) -> Group:
        """The planned group, in the chunks in which it is stored already."""
        assert self.planned
        stored = {} if self.is_stale else self._record
        tables = [
            replace(t, chunk=stored.get(f"{_LAYOUT}{t.axis}.chunk", t.chunk)) for t in self.planned.tables
        ]
        return replace(self.planned, tables=tables)

    @property
    def _layout_record(self) -> dict[str, Any]:
        tables = {table.axis: asdict(table) for table in self.layout.tables} if self.planned else {}
        return dict(flat(tables, _LAYOUT))

    def note(self, *, afresh: bool = False) -> None:
        """Record the settings and the layout, with any that are new since the work was made."""
        record = ({} if afresh else self._record) | self.values | self._layout_record
        if record != read_json(self.records / "settings.json"):
            write_json(self.records / "settings.json", record)

    def reset(self) -> None:
        """Delete the work before its settings, so that a kill cannot leave old work under new settings."""
        _remove(self.records, (*_WORK_FILES, "*.samples"))
        if self.planned is None:
            self.data.unlink(missing_ok=True)
        else:
            # The layout names every variable and axis. Whatever else lies in the group is a user's.
            keys = [key for key in self._record | self._layout_record if key.startswith(_LAYOUT)]
            for name in {word for key in keys for word in key.split(".")}:
                _remove(self.data / name, _ARRAY_FILES)
                for folder in (self.data / name / "c", self.data / name):
                    with suppress(OSError):
                        folder.rmdir()
            (self.data / "zarr.json").unlink(missing_ok=True)
        self.note(afresh=True)

"""A piece of stored work, and whether the settings that made it are still the job's."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcsim.engine.files import read_json, write_json


@dataclass(frozen=True)
class Product:
    """A group of a store or a network, with everything that it depends on."""

    name: str
    group: str  # of simulations, from which it comes
    settings: dict[str, Any]
    data: Path
    records: Path

    @property
    def stored_settings(self) -> dict[str, Any]:
        return read_json(self.records / "settings.json") or {}

    @property
    def is_stale(self) -> bool:
        return self.stored_settings != self.settings

    @property
    def has_work(self) -> bool:
        return self.data.is_file() or any(p.name != "settings.json" for p in self.records.glob("[!.]*"))

    def changes(self) -> list[str]:
        old, new = self.stored_settings, self.settings
        keys = sorted(key for key in old | new if old.get(key) != new.get(key))
        keys = [key for key in keys if not key.startswith("layout")] or keys
        return [f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}" for key in keys]

    def reset(self) -> None:
        """Delete the data before the settings, so that a kill cannot leave old data under new settings."""
        for path in (self.data, self.records):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        write_json(self.records / "settings.json", self.settings)

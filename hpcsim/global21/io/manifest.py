"""A table that says which files are which measurement."""

from dataclasses import dataclass, field
from pathlib import Path

from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import read_table

_COLUMNS = ("file", "measurement", "model", "low_mhz", "high_mhz")


@dataclass(frozen=True)
class Entry:
    model: Path | None
    band_mhz: tuple[float, float] | None
    files: list[Path] = field(default_factory=list, compare=False)


def read_manifest(path: Path) -> dict[str, Entry]:
    """By the measurement's name, which is the file's if it has none. Paths are relative to the table."""
    table = read_table(path, expect=_COLUMNS)
    found = [table.find(name) for name in _COLUMNS]
    if None in found[:2] or table.unused(found):
        raise UserError(
            f"{path} has the columns {table.columns}. It needs file and measurement, and may have "
            f"{', '.join(_COLUMNS[2:])}."
        )
    texts = [[""] * len(table.rows) if column is None else table.text(column) for column in found[:3]]
    ends = [
        [float("nan")] * len(table.rows) if column is None else table.numbers(column) for column in found[3:]
    ]
    entries: dict[str, Entry] = {}
    for line, file, name, model, low, high in zip(table.lines, *texts, *ends, strict=True):
        band = (low if low > 0 else 0.0, high if high > 0 else float("inf")) if low > 0 or high > 0 else None
        entry = Entry(path.parent / Path(model).expanduser() if model else None, band)
        if not file or entries.setdefault(name or file, entry) != entry:
            raise UserError(
                f"{path}, line {line}: each row needs a file, and those of a measurement the same model and band."
            )
        entries[name or file].files.append(path.parent / Path(file).expanduser())
    return entries

"""The one reader of users' text tables: CSV and its relatives, as people and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcsim.engine.errors import UserError

MAX_BYTES = 8 * 2**20

_COMMENT = re.compile(r'\s*"?(#|%|!|//)+')
_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"}
_TOTALS = {"total", "totals", "grandtotal", "sum"}
_EXPONENT = r"(?:[eEdD][+-]?[0-9]+)?"
_POINT = re.compile(rf"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}")
_COMMA = re.compile(rf"[+-]?[0-9]*,[0-9]+{_EXPONENT}")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,.' ])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# Between spaces, a label ("a:") and a unit ("[K]") belong to the name beside them.
_WORD = re.compile(r'"([^"]*)"|((?:\w: )?\S+(?:\s+[\[(][^\])]*[\])])?)')
_UNIT = re.compile(r"[\[(].*[\])]|[kMG]?Hz|[mµu]?K|-|")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Cells up to the last filled one: spreadsheets pad rows with separators."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)


@dataclass(frozen=True)
class TextTable:
    """Cells as text, with the line of the file that each row came from."""

    path: Path
    columns: list[str]
    rows: list[list[str]]
    lines: list[int]

    @property
    def width(self) -> int:
        return len(self.rows[0])

    def text(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def find(self, *names: str) -> int | None:
        """The one column with any of these names, whatever its letter case, spaces and punctuation."""
        wanted = {plain(name) for name in names}
        found = [index for index, cell in enumerate(self.columns) if plain(cell) in wanted]
        if len(found) > 1:
            listed = " and ".join(repr(self.columns[index]) for index in found)
            raise UserError(f"{self.path}: the columns {listed} mean the same. Remove or rename one.")
        return found[0] if found else None

    def numbers(self, column: int) -> np.ndarray:
        """A column as floats, with NaN for empty cells."""
        cells = [_tidy(cell) for cell in self.text(column)]
        marks = _decimal_marks(cells)
        if not marks and any(_EITHER.fullmatch(cell) for cell in cells):
            marks = _decimal_marks([_tidy(cell) for row in self.rows for cell in row])
        values = np.empty(len(cells))
        for index, cell in enumerate(cells):
            try:
                values[index] = _number(cell, marks)
            except ValueError as problem:
                name = repr(self.columns[column]) if self.columns else column + 1
                raise UserError(
                    f"{self.path}, line {self.lines[index]}, column {name}: {cell[:40]!r} {problem}"
                ) from None
        return values


def plain(name: str) -> str:
    """A name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_table(path: Path | str, *, expect: Sequence[str] = ()) -> TextTable:
    """Read a table, skipping titles, comments, blank rows and a last row of totals.

    A row that holds one of the names in `expect` is the header. That tells it from a title in tables of text.
    """
    path = Path(path)
    lines = [(number, line) for number, line in enumerate(_text(path).split("\n"), 1) if line.strip()]
    content = [(number, line) for number, line in lines if not _COMMENT.match(line)]
    separator = _separator([line for _, line in content[-500:]])
    rows = [row for number, line in content if (row := _Row(number, _split(line, separator))).width]
    header, body = _header_and_body(rows, {plain(name) for name in expect})
    if body and _TOTALS & set(map(plain, body[-1].cells)):
        body = body[:-1]
    if not body:
        raise UserError(f"{path} has no rows of data. Give a table with one row a line.")
    width = header.width if header else _usual_width(body)
    if header is None:
        header = _commented_header([item for item in lines if item[0] < body[0].line], separator, width)
    for row in body:
        # Only a table of text may leave out its last cells: in others a lost cell shifts numbers unseen.
        short = len(row.cells) < width and (separator is None or _is_number(row.cells[0]))
        if row.width > width or short:
            raise UserError(
                f"{path}, line {row.line}: {len(row.cells)} cells where the table has {width} columns. "
                "Give every row the same cells, and quote any that hold the separator."
            )
    cells = [(row.cells + [""] * width)[:width] for row in body]
    return TextTable(path, header.cells[:width] if header else [], cells, [row.line for row in body])


def _text(path: Path) -> str:
    try:
        if not path.is_file():
            raise UserError(f"{path} is not a file. Check the path.")
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UserError(
                f"{path} is {size / 2**20:.0f} MB, and a text table may be {MAX_BYTES // 2**20} MB at most. "
                "Check that it is the right file."
            )
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8 CSV.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if "\0" in text or max(map(len, text.split("\n"))) > csv.field_size_limit():
        raise UserError(f"{path} is not a text table. Save it as UTF-8 CSV.")
    return text


def _split(line: str, separator: str | None) -> list[str]:
    """The cells of a line; a separator of None stands for runs of white space."""
    line = re.sub(r'\s+#\s[^"]*$', "", line)
    if separator is None:
        return [quoted or bare for quoted, bare in _WORD.findall(line)]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _separator(lines: list[str]) -> str | None:
    """The separator that splits the table's lines, and among several the one that leaves most numbers."""
    shares: dict[str | None, float] = {}
    lines = [line for line in lines if not line.strip().isalpha()]  # BEGIN and END have no say
    for separator in ("\t", ";", ",", "|", None):
        rows = [_split(line, separator) for line in lines]
        split = [row for row in rows if len(row) > 1 and (separator or all(map(_is_value, row)))]
        if 2 * len(split) > len(rows) or (split and split[-2:] == rows[-2:]):
            cells = [cell for row in split for cell in row if cell]
            shares[separator] = round(sum(map(_is_value, cells)) / max(len(cells), 1), 1)
    return max(shares, key=shares.__getitem__, default=None)


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(row.width for row in rows)
    return max(counts, key=lambda width: (width > 1, counts[width], width), default=0)


def _header_and_body(rows: list[_Row], expected: set[str]) -> tuple[_Row | None, list[_Row]]:
    numeric = [row for row in rows if row.width > 1 and all(map(_is_value, row.cells))]
    width = _usual_width(numeric or rows)
    first = next((row for row in numeric if len(row.cells) >= width), None)
    above = [row for row in rows if first is None or row.line < first.line]
    named = [row for row in above if expected.intersection(map(plain, row.cells)) and row.width >= width]
    wordy = [row for row in above if row.width >= width and not any(map(_is_number, row.cells))]
    headers = [row for row in wordy if not _is_units(row)]
    # Above numbers, the header is the last row of words. In a table of text every row is one.
    header = next(iter(named or (headers[::-1] if first else headers)), None)
    if header:
        body = [row for row in rows if row.line > header.line and row.cells != header.cells]
    else:
        start = next((row.line for row in above if _is_number(row.cells[0]) and row.width >= width), None)
        body = [row for row in rows if row.line >= (start or (first.line if first else 0))]
    if header and body and _is_units(body[0]):
        units = [unit.strip("[]()-") for unit in body.pop(0).cells] + [""] * len(header.cells)
        names = [
            f"{name} [{unit}]" if unit else name for name, unit in zip(header.cells, units, strict=False)
        ]
        header = _Row(header.line, names)
    while first and body and body[-1].width == 1 and not _is_number(body[-1].cells[0]):
        body.pop()  # a closing word, such as END
    return header, body


def _commented_header(above: list[tuple[int, str]], separator: str | None, width: int) -> _Row | None:
    """numpy.savetxt and its like write the header as the last comment above the data."""
    if not above or not (mark := _COMMENT.match(above[-1][1])):
        return None
    for candidate in (separator, None, ","):
        row = _Row(above[-1][0], _split(above[-1][1][mark.end() :], candidate))
        if row.width == width and not any(map(_is_number, row.cells)):
            return row
    return None


def _is_units(row: _Row) -> bool:
    return all(_UNIT.fullmatch(cell) for cell in row.cells)


def _tidy(cell: str) -> str:
    return cell.replace("\u2212", "-").replace("\u00a0", " ").replace("\u202f", " ").replace("\u2019", "'")


def _is_number(cell: str) -> bool:
    cell = _tidy(cell)
    return bool(_POINT.fullmatch(cell) or _COMMA.fullmatch(cell) or _GROUPED.fullmatch(cell))


def _is_value(cell: str) -> bool:
    return _is_number(cell) or cell.casefold() in _MISSING


def _decimal_marks(cells: list[str]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way."""
    marks = set()
    for cell in cells:
        if _is_number(cell) and not _EITHER.fullmatch(cell):
            marks |= {mark for mark in re.findall(r"[.,]", cell)[-1:] if cell.count(mark) == 1}
    return marks


def _number(cell: str, marks: set[str]) -> float:
    if cell.casefold() in _MISSING:
        return np.nan
    if not _is_number(cell):
        raise ValueError("is not a number. Correct it, or leave the cell empty.")
    if _EITHER.fullmatch(cell):
        if not (marks == {","} if "," in cell else marks != {","}):
            whole = cell.replace(",", "").replace(".", "")
            raise ValueError(
                f"could be {cell.replace(',', '.')} or {whole}. "
                "Write numbers with a decimal point and no thousands separator."
            )
    elif grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    value = float(cell.replace(",", ".").lower().replace("d", "e"))
    if not np.isfinite(value):
        raise ValueError("is too large a number. Correct it, or leave the cell empty.")
    return value

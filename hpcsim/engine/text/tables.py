"""The one reader of users' text tables. `csv` splits them; this finds the header, and names the line at fault."""

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from statistics import multimode

import numpy as np

from hpcsim.engine.errors import UserError

MAX_BYTES = 100 * 2**20
_SAMPLE = 200  # rows that settle the separator and the header
FREE_TEXT = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}

_COMMENT = re.compile(r'\s*(?!"#\d+"|"?#[A-Z/0]+[!?]|"?#N/A)"?(#|%|!|//|```)+')  # #DIV/0! is a cell
_REMARK = re.compile(r'\s+#\s[^"]*$')
_QUOTED = re.compile(r'(?<![^,;\t| \n])"(?!\n)(?:[^"]|"")*+(?<![,;\t|])"(?![^,;\t| \n])')
_WORD = re.compile(r'"[^"]*"|[-+.,\d]+(?=\s)|(?:\w: )?\S+(?: +[\[(][^\])]*[\])])?')  # with "a:" and "[K]"
_UNIT = re.compile(r"[\[(](?![-+]?[\d.,]{2}).*[\])]|[kMG]?Hz|([mµu]?K)?[ .*-]?(arcmin)?|dB")
_NAME = re.compile(r"(?i)(?!(nan|na|n/a|null|none|inf|true|false)$)[^\W\d]")
_MAP_FILE = re.compile(r"(?i)\.(fits?|gz)$")
_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "--"}
_TOTALS = {"total", "totals", "grandtotal", "sum"}
_TYPESET = str.maketrans("\u2212\u00a0\u202f\u2019\uff0eDd", "-  '.ee")
# By decimal mark. pandas' own `thousands` would read 1,2 as 12, and cannot tell that 1,234 is ambiguous.
_NUMBER = {
    ".": re.compile(r"[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[1-9]\d?\d?([,' ])\d{3}(\4\d{3})*(\.\d+)?)"),
    ",": re.compile(r"[+-]?((\d+|\d*,\d+)([eE][+-]?\d+)?|[1-9]\d?\d?([.' ])\d{3}(\4\d{3})*(,\d+)?)"),
}

Rows = dict[int, list[str]]  # cells by line


def plain(name: str) -> str:
    """A name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    cell = cell.translate(_TYPESET)
    marks = [mark for mark, form in _NUMBER.items() if form.fullmatch(cell)]
    return {mark: float(re.sub(rf"[^\deE+{mark}-]", "", cell).replace(",", ".")) for mark in marks}


def _marks(cells: Sequence[str]) -> set[str]:
    """The decimal marks that these cells show beyond doubt."""
    return {mark for cell in cells if len(found := _readings(cell)) == 1 for mark in found if mark in cell}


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
        found = [index for index, cell in enumerate(self.columns) if plain(cell) in map(plain, names)]
        if len(found) > 1:
            listed = " and ".join(repr(self.columns[index]) for index in found)
            raise UserError(f"{self.path}: the columns {listed} mean the same. Remove or rename one.")
        return found[0] if found else None

    def others(self, used: Collection[int | None]) -> list[int]:
        """The other columns, but for free text, padding and the row numbers that pandas and R write."""
        return [
            index
            for index, name in enumerate(self.columns or [""] * self.width)
            if index not in used and plain(name) not in FREE_TEXT
            if name or (any(cells := self.text(index)) and (index or not all(map(str.isdecimal, cells))))
        ]

    def name(self, column: int) -> str:
        return (self.columns and self.columns[column]) or f"column {column + 1} (no name)"

    def unused(self, used: Collection[int | None]) -> list[str]:
        return [self.name(index) for index in self.others(used)]

    @cached_property
    def _commas(self) -> list[str]:
        return [cell for row in self.rows for cell in row if "," in cell]

    def numbers(self, column: int, words: Mapping[str, float] = {}) -> np.ndarray:
        """A column as floats, with NaN for empty cells and `words` for others. Its neighbours settle 1,234."""
        cells, words = self.text(column), dict.fromkeys(_MISSING, np.nan) | dict(words)
        with suppress(ValueError):
            if not self._commas and not np.isinf(plainly := np.array(cells, float)).any():
                return plainly
        marks = _marks(cells) or _marks(self._commas)
        mark, values = "," if marks == {","} else ".", []
        for line, cell in zip(self.lines, cells, strict=True):
            found = _readings(cell)
            if len(either := set(found.values())) > 1 and mark not in cell:
                both = " or ".join(f"{value:.15g}" for value in sorted(either, key=abs))
                problem = f"could be {both}. Write numbers with a decimal point and no thousands separator"
            elif cell.casefold() in words or (found and np.isfinite(min(either))):
                values.append(found.get(mark, min(either)) if found else words[cell.casefold()])
                continue
            else:
                problem = f"is {'too large' if found else 'not'} a number. Correct it, or leave it empty"
            name = repr(self.columns[column]) if self.columns else column + 1
            raise UserError(f"{self.path}, line {line}, column {name}: {cell[:40]!r} {problem}.")
        return np.array(values)


def _lines(path: Path) -> dict[int, str]:
    """Those that hold anything, by number. A quoted cell of several lines joins them."""
    if not path.is_file():
        raise ValueError("it is not a file. Check the path")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is too large: a text table may be {MAX_BYTES >> 20} MB at most. Split it")
    text = path.read_text(encoding="utf-8").replace("\ufeff", "")
    if "\0" in text:
        raise ValueError("it is not a text table. Save it as UTF-8 CSV")
    if '"' in text:
        text = re.sub(rf"(?m)^[#%!].*|{_QUOTED.pattern}", lambda cell: cell[0].replace("\n", "\r"), text)
    lines = text.split("\n")
    starts = np.cumsum([1, *(1 + line.count("\r") for line in lines)]).tolist()
    return {n: line.replace("\r", " ") for n, line in zip(starts, lines, strict=False) if line.strip()}


def _separator(lines: list[str]) -> str:
    """The first that most lines hold. A space stands for any run of white space."""
    lines = [_QUOTED.sub("x", _REMARK.sub("", line)) for line in lines if not line.strip().isalpha()]
    spaced = {line for line in lines if len(words := line.split()) > 1 and all(map(_readings, words))}
    for separator in "\t;,|":
        held = [separator in line and not (separator == "," and line in spaced) for line in lines]
        if 2 * sum(held) > len(held) or held[-2:] == [True, True]:
            return separator
    return " "


def _cells(line: str, separator: str, width: int = 0) -> list[str]:
    """Without a closing remark, unless that holds some of the `width` cells."""
    cut = _REMARK.sub("", line) if "#" in line else line
    if separator == " " or cut.count(separator) >= min(width - 1, line.count(separator)):
        line = cut
    if separator == " ":
        line, separator = "\t".join(_WORD.findall(line)), "\t"
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _filled(row: list[str]) -> int:
    """Cells up to the last filled one: spreadsheets pad rows with separators."""
    return next((count for count in range(len(row), 0, -1) if row[count - 1]), 0)


def _data_in(row: list[str]) -> frozenset[int]:
    """The places of numbers and files."""
    return frozenset(i for i, cell in enumerate(row) if _readings(cell) or _MAP_FILE.search(cell))


def _take_header(rows: Rows, expected: set[str]) -> list[str]:
    """Leave only data in `rows`. The header has an expected name, or is the full row above with fewest numbers."""
    top = dict(islice(rows.items(), _SAMPLE))
    data = {line: _data_in(row) for line, row in top.items()}
    names = {n: {i for i, cell in enumerate(row) if _NAME.match(cell)} - data[n] for n, row in top.items()}
    usual = max(multimode(data[n] for n in top if data[n] and _filled(top[n]) > 1) or [frozenset()], key=len)
    like = [n for n in top if 2 * len(data[n] & usual) > len(usual) and not names[n] & usual] or [*top][1:]
    first, width = min(like, default=max(top) + 1), min(multimode(_filled(top[n]) for n in like), default=0)
    full = [n for n in top if n < first and _filled(top[n]) >= max(width, 2)]
    named = [n for n in top if expected.intersection(map(plain, top[n])) and _filled(top[n]) >= min(width, 2)]
    above = [n for n in reversed(full) if names[n] and not all(map(_UNIT.fullmatch, top[n]))]
    start = min(named or above, key=lambda n: (len(data[n]), -_filled(top[n]) * bool(named)), default=0)
    if usual and first < start:
        raise ValueError(f"line {first} looks like data, but is above the header. Move it, or add a #")
    header, body = top.get(start, []), start or min([*full, first])
    for line in [n for n, row in rows.items() if n < body or row == header]:
        del rows[line]
    units = rows.get(line := next(iter(rows), 0), []) * bool(header)
    if line < first and _filled(units) > min(usual, default=0) and all(map(_UNIT.fullmatch, units)):
        for index, unit in enumerate(unit.strip("[]()-") for unit in rows.pop(line)[: len(header)]):
            if unit and not header[index].lower().endswith("_" + unit.lower().replace(" ", "_")):
                header[index] += f" [{unit}]"
    return header[: _filled(header)]


def _is_footer(header: list[str], rows: Rows) -> bool:
    """Whether the last row is closing words, or totals. That word alone may be a note or a channel's name."""
    first, last = next(iter(rows.values())), next(reversed(rows.values()))
    if _filled(first) > 1 == _filled(last):  # unless it is a row that was cut short
        return not _data_in(last) and not re.match(r"[-+.\d]+[^\w ]", last[0])
    places = {plain(name) for cell, name in zip(last, header or last, strict=False) if plain(cell) in _TOTALS}
    columns = zip_longest(*rows.values(), fillvalue="") if places and len(rows) > 1 else ()
    numeric = [(own, above) for *above, own in (map(_readings, cells) for cells in columns) if all(above)]
    sums = [any(np.isclose(own[m], sum(r.get(m, 0) for r in up), 0.01) for m in own) for own, up in numeric]
    # A row without the first number, or without half of them, is no channel: a combined depth, for example.
    if numeric and (all(sums) or not numeric[0][0] or 2 * sum(not own for own, _ in numeric) >= len(numeric)):
        return True
    if any(sums) and not places <= FREE_TEXT:
        raise ValueError(f"line {max(rows)} could be data or a row of totals. Rename it, or remove it")
    return False


def _table(lines: dict[int, str], expected: set[str]) -> tuple[list[str], Rows]:
    comments = {line: lines.pop(line) for line in list(lines) if _COMMENT.match(lines[line])}
    separator = _separator(last := list(lines.values())[-_SAMPLE:])
    width = max(multimode(_filled(_cells(text, separator)) for text in last), default=0)
    rows = {n: row for n, text in lines.items() if "".join(row := _cells(text, separator, width)).strip("- ")}
    header = _take_header(rows, expected) if rows else []
    while rows and _is_footer(header, rows):
        rows.popitem()
    if not rows:
        raise ValueError("there are no rows of data. Give a table with one row a line")
    width, start = len(header) or max(multimode(map(_filled, rows.values()))), min(rows)
    if width * len(rows) > MAX_BYTES:
        raise ValueError(f"most of its rows lack most of its {width} columns. Give every row the same cells")
    # numpy.savetxt and its like write the header as the last comment above the data.
    for text in [_COMMENT.sub("", text, count=1) for line, text in comments.items() if line < start][-1:]:
        options = [row[:width] for own in (separator, " ", ",") if _filled(row := _cells(text, own)) == width]
        header = header or next((row for row in options if 0 not in _data_in(row)), [])
    for line, text in comments.items():
        if re.match(rf"#\d+[{separator}]", text) and not any(_readings(row[0]) for row in rows.values()):
            raise ValueError(f"line {line} could hold a name or a comment. Quote it, or put a space after #")
    for line, row in rows.items():
        # Only a table of text may leave out its last cells: in others a lost cell shifts numbers unseen.
        if _filled(row) > width or (len(row) < width and (separator == " " or _readings(row[0]))):
            raise ValueError(
                f"line {line}: {len(row)} cells where the table has {width} columns. "
                "Give every row the same cells, and quote any that hold the separator"
            )
        row[:] = row[:width] + [""] * (width - len(row))
    return header, rows


def read_table(path: Path | str, *, expect: Sequence[str] = ()) -> TextTable:
    """Read a table, skipping titles, comments, blank rows, closing words and a last row of totals.

    A row that holds one of the names in `expect` is the header. That tells it from a title in tables of text.
    """
    try:
        header, rows = _table(_lines(Path(path)), set(map(plain, expect)))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8 CSV.") from None
    except (ValueError, csv.Error) as problem:
        raise UserError(f"{path}, {problem}.") from None
    return TextTable(Path(path), header, list(rows.values()), list(rows))

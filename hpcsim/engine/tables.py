"""The one reader of users' text tables: it finds the header and the rows, or names the line at fault."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hpcsim.engine.cells import SPACES, Row, find_separator, is_missing, is_value, kind, readings, split
from hpcsim.engine.errors import UserError

MAX_BYTES = 8 * 2**20
FREE_TEXT = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}

_MAX_LINE, _MAX_CELLS = 2**17, 2**25
# Neither a quoted "#1" nor a spreadsheet's error, such as #DIV/0!, starts a comment.
_COMMENT = re.compile(r'\s*(?!"#\d+"|"?#(N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?))"?(#|%|!|//|```)+')
_NUMBERS = re.compile(r"\W*\d[\d.,eEdD+-]*($|\W+\d)")  # a row cut short, or with another separator
_TOTALS = {"total", "totals", "grandtotal", "sum"}
_UNIT = re.compile(r"[\[(](?![-+]?[\d.,]{2}).*[\])]|[kMG]?Hz|([mµu]?K)?[ .*-]?(arcmin)?|dB")


@dataclass(frozen=True)
class TextTable:
    """Cells as text, with the line of the file that each row came from."""

    path: Path
    columns: list[str]
    rows: list[list[str]]
    lines: list[int]
    commented: list[Row] = field(default_factory=list)  # comments that could as well be rows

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

    def unused(self, used: Collection[int | None]) -> list[str]:
        """The other columns' names, but for free text, padding and the row numbers that pandas and R write."""
        names = []
        for index, name in enumerate(self.columns or [""] * self.width):
            cells = self.text(index)
            counts = index == 0 and all(cell.isdecimal() for cell in cells) and len(set(cells)) == len(cells)
            if index not in used and plain(name) not in FREE_TEXT and (name or (any(cells) and not counts)):
                names.append(name or f"column {index + 1} (no name)")
        return names

    def numbers(self, column: int) -> np.ndarray:
        """A column as floats, with NaN for empty cells. The other cells settle the decimal mark of 1,234."""
        cells = self.text(column)
        options = [readings(cell) for cell in cells]
        marks = _decimal_marks(cells)
        if not marks and any(len(set(found.values())) > 1 for found in options):
            marks = _decimal_marks([cell for row in self.rows for cell in row])
        mark = "," if marks == {","} else "."
        values = np.full(len(cells), np.nan)
        for index, (cell, found) in enumerate(zip(cells, options, strict=True)):
            if len(set(found.values())) > 1 and mark not in cell:
                either = " or ".join(f"{value:.15g}" for value in sorted(found.values(), key=abs))
                problem = f"could be {either}. Write numbers with a decimal point and no thousands separator."
            elif found or is_missing(cell):
                values[index] = found.get(mark, next(iter(found.values()), np.nan))
                if not np.isinf(values[index]):
                    continue
                problem = "is too large a number. Correct it, or leave the cell empty."
            else:
                problem = "is not a number. Correct it, or leave the cell empty."
            name = repr(self.columns[column]) if self.columns else column + 1
            raise UserError(f"{self.path}, line {self.lines[index]}, column {name}: {cell[:40]!r} {problem}")
        return values


def plain(name: str) -> str:
    """A name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_table(path: Path | str, *, expect: Sequence[str] = ()) -> TextTable:
    """Read a table, skipping titles, comments, blank rows and a last row that is provably one of totals.

    A row that holds one of the names in `expect` is the header. That tells it from a title in tables of text.
    """
    path = Path(path)
    lines = _lines(path)
    comments = _take_comments(lines)
    separator = find_separator(lines)
    rows = [row for row in split(lines, separator) if "".join(row.cells).strip("-")]
    header, body = _header_and_body(rows, {plain(name) for name in expect})
    remarks = [row for row in split(comments, separator) if header and row.line > header.line]
    if not any(kind(row.cells[0]) == "number" for row in body):
        for row in remarks:
            if re.fullmatch(r"#\d+", row.cells[0]) and row.width > 1:
                raise UserError(
                    f"{path}, line {row.line}: {row.cells[0]} could be a name or start a comment. "
                    "Put a name in quotes, or a space after the # of a comment."
                )
    if not body:
        raise UserError(f"{path} has no rows of data. Give a table with one row a line.")
    for row in rows:
        if row.line < (header or body[0]).line and _is_like(row, body[0]):
            raise UserError(
                f"{path}, line {row.line} looks like data, but the table starts at line "
                f"{(header or body[0]).line}. Move it below the header, or start it with #."
            )
    width = header.width if header else _usual_width(body)
    above = [line for number, line in comments.items() if number < body[0].line and "```" not in line]
    names = header.cells[:width] if header else _commented_header("".join(above[-1:]), separator, width)
    if _ends_in_totals(path, names, body):
        body.pop()
    for row in body:
        # Only a table of text may leave out its last cells: in others a lost cell shifts numbers unseen.
        short = len(row.cells) < width and (separator == SPACES or kind(row.cells[0]) == "number")
        if row.width > width or short:
            raise UserError(
                f"{path}, line {row.line}: {len(row.cells)} cells where the table has {width} columns. "
                "Give every row the same cells, and quote any that hold the separator."
            )
    cells = [(row.cells + [""] * width)[:width] for row in body]
    commented = [row for row in remarks if kind(cells[0][0]) != "number" and _is_like(row, body[0])]
    return TextTable(path, names, cells, [row.line for row in body], commented)


def _lines(path: Path) -> dict[int, str]:
    """The lines that hold anything, by their number."""
    try:
        if not path.is_file():
            raise UserError(f"{path} is not a file. Check the path.")
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UserError(
                f"{path} is {size / 2**20:.0f} MB, and a text table may be {MAX_BYTES // 2**20} MB at most. "
                "Check that it is the right file."
            )
        text = path.read_text(encoding="utf-8").replace("\ufeff", "")  # joined files hold several marks
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8 CSV.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    longest = max(lines.values(), key=len, default="")
    # pandas pads every row to the widest.
    if (
        "\0" in text
        or len(longest) > _MAX_LINE
        or len(re.findall(r"[,;|\s]+", longest)) * len(lines) > _MAX_CELLS
    ):
        raise UserError(f"{path} is not a text table. Save it as UTF-8 CSV.")
    return lines


def _take_comments(lines: dict[int, str]) -> dict[int, str]:
    """Moves them out of `lines`. A line that ends a quoted cell is none, however it starts."""
    comments, quoted = {}, False
    for number, line in list(lines.items()):
        odd = line.count('"') % 2 == 1
        if _COMMENT.match(line) and not (quoted and odd):
            comments[number] = lines.pop(number)
        elif odd:
            quoted = not quoted and re.search(r'(^|[,;\t| ])"', line) is not None
    return comments


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(row.width for row in rows)
    return max(counts, key=lambda width: (width > 1, counts[width], width), default=0)


def _is_like(row: Row, data: Row) -> bool:
    """Whether it has numbers and files in most of the places where `data` has them."""
    same = [
        kind(a) == kind(b) for a, b in zip(row.cells + [""] * data.width, data.cells, strict=False) if kind(b)
    ]
    return row.width > 1 and 2 * sum(same) > len(same)


def _header_and_body(rows: list[Row], expected: set[str]) -> tuple[Row | None, list[Row]]:
    numeric = [row for row in rows if row.width > 1 and all(map(is_value, row.cells))]
    width = _usual_width(numeric or rows)
    first = next((row for row in numeric if len(row.cells) >= width), None)
    above = [row for row in rows if first is None or row.line < first.line]
    words = [row for row in above if not any(map(kind, row.cells)) and not _is_units(row)]
    named = [row for row in words if expected.intersection(map(plain, row.cells))]
    full = [row for row in words if row.width >= width and any(map(str.isalpha, "".join(row.cells)))]
    # Above numbers, the header is the last row of words. In a table of text every row may be one.
    header = max(named or (full[-1:] if first else full[:1]), key=lambda row: row.width, default=None)
    if header:
        body = [row for row in rows if row.line > header.line and row.cells != header.cells]
    else:
        # Among numbers, a first cell such as 5O or #REF! is a damaged one and no title.
        opens = re.compile(r"#|\D*\d").match if first else kind
        starts = (
            row for row in above if row.width >= width and any(map(kind, row.cells)) and opens(row.cells[0])
        )
        body = rows[rows.index(start) :] if (start := next(starts, first)) else rows
    if header and len(body) > 1 and _is_units(body[0]) and any(map(_measures, body[0].cells, body[1].cells)):
        units = [unit.strip("[]()-") for unit in body.pop(0).cells] + [""] * len(header.cells)
        header = Row(header.line, list(map(_with_unit, header.cells, units)))
    of_numbers = first or (body and kind(body[0].cells[0]) == "number")
    while of_numbers and body and body[-1].width == 1 and not _NUMBERS.match(body[-1].cells[0]):
        body.pop()  # closing words, such as END
    return header, body


def _is_units(row: Row) -> bool:
    return all(_UNIT.fullmatch(cell) for cell in row.cells)


def _measures(unit: str, below: str) -> bool:
    return bool(unit) and is_value(below)


def _with_unit(name: str, unit: str) -> str:
    stated = len(plain(unit)) > 2 and plain(name).endswith(plain(unit)) and re.search(r"[\W_]", name)
    return f"{name} [{unit}]" if unit and not stated else name


def _commented_header(comment: str, separator: str, width: int) -> list[str]:
    """numpy.savetxt and its like write the header as the last comment above the data."""
    for candidate in (separator, SPACES, ","):
        for row in split({0: _COMMENT.sub("", comment, count=1)}, candidate):
            if row.width == width and not any(map(kind, row.cells)):
                return row.cells[:width]
    return []


def _ends_in_totals(path: Path, names: list[str], body: list[Row]) -> bool:
    """The word alone proves nothing: it may be a channel's name, or a note."""
    *data, last = body
    words = [index for index, cell in enumerate(last.cells) if plain(cell) in _TOTALS]
    if not words or not data or "file" in map(kind, last.cells):
        return False
    sums, lacking = [], []
    for index, cell in enumerate(last.cells + [""] * (data[0].width - len(last.cells))):
        column = [readings("".join(row.cells[index : index + 1])) for row in data]
        if any(column):
            lacking.append(kind(cell) != "number")
            totals = [sum(found.get(mark, 0) for found in column) for mark in ".,"]
            if values := [value for value in readings(cell).values() if value]:
                sums.append(np.isclose(np.c_[values], totals, rtol=1e-2, atol=0).any())
    leads = words == [0] and all(map(is_value, last.cells[1:]))
    is_note = all(plain("".join(names[index : index + 1])) in FREE_TEXT for index in words)
    # A row without the first number, or without half of them, is no channel: a combined depth, for example.
    no_data = any(lacking) and (lacking[0] or 2 * sum(lacking) >= len(lacking))
    if (len(sums) > 1 and all(sums)) or (no_data and (leads or not is_note)):
        return True
    if any(sums) and not is_note:
        raise UserError(
            f"{path}, line {last.line}: {last.cells[words[0]]!r} could be data or a row of totals, since only "
            "some of its numbers are sums. Rename it, or remove the row."
        )
    return False


def _decimal_marks(cells: list[str]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way."""
    return {mark for cell in cells if len(found := readings(cell)) == 1 for mark in found if mark in cell}

"""The one reader of users' text tables. pandas splits them; this finds the header, and names the line at fault."""

import io
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode

import numpy as np

from hpcsim.engine.errors import UserError

MAX_BYTES, MAX_CELLS = 8 * 2**20, 2**24
FREE_TEXT = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}

_COMMENT = re.compile(r'\s*(?!"#\d+"|"?#[A-Z/0]+[!?]|"?#N/A)"?(#|%|!|//|```)+')  # #DIV/0! is a cell
_REMARK = re.compile(r'\s+#\s[^"]*$')
_QUOTED = re.compile(r'(?<![^,;\t| \n])"(?!\n)(?:[^"]|"")*+(?<![,;\t|])"(?![^,;\t| \n])')
_WORD = re.compile(r'"[^"]*"|[-+.,\d]+(?=\s)|(?:\w: )?\S+(?: +[\[(][^\])]*[\])])?')  # with "a:" and "[K]"
_UNIT = re.compile(r"[\[(](?![-+]?[\d.,]{2}).*[\])]|[kMG]?Hz|([mµu]?K)?[ .*-]?(arcmin)?|dB")
_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"}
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

    def unused(self, used: Collection[int | None]) -> list[str]:
        """The other columns' names, but for free text, padding and the row numbers that pandas and R write."""
        return [
            name or f"column {index + 1} (no name)"
            for index, name in enumerate(self.columns or [""] * self.width)
            if index not in used and plain(name) not in FREE_TEXT
            if name or (any(cells := self.text(index)) and (index or not all(map(str.isdecimal, cells))))
        ]

    def numbers(self, column: int) -> np.ndarray:
        """A column as floats, with NaN for empty cells. Other cells settle the decimal mark of 1,234."""
        own, marks = list(map(_readings, self.text(column))), set[str]()
        if any(len(set(found.values())) > 1 for found in own):
            for cells in (self.text(column), (cell for row in self.rows for cell in row)):
                marks = marks or {
                    m for c in cells if len(found := _readings(c)) == 1 for m in found if m in c
                }
        mark, values = "," if marks == {","} else ".", []
        for line, cell, found in zip(self.lines, self.text(column), own, strict=True):
            problem = "is not a number. Correct it, or leave the cell empty"
            values.append(found.get(mark, next(iter(found.values()), np.nan)))
            if len(set(found.values())) > 1 and mark not in cell:
                either = " or ".join(f"{value:.15g}" for value in sorted(found.values(), key=abs))
                problem = f"could be {either}. Write numbers with a decimal point and no thousands separator"
            elif np.isinf(values[-1]):
                problem = "is too large a number. Correct it, or leave the cell empty"
            elif found or cell.casefold() in _MISSING:
                continue
            name = repr(self.columns[column]) if self.columns else column + 1
            raise UserError(f"{self.path}, line {line}, column {name}: {cell[:40]!r} {problem}.")
        return np.array(values)


def _lines(path: Path) -> dict[int, str]:
    """Those that hold anything, by number. A quoted cell of several lines joins them."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(
            f"{path} is too large: a text table may be {MAX_BYTES >> 20} MB at most. Is it the right file?"
        )
    try:
        text = path.read_text(encoding="utf-8").replace("\ufeff", "")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8 CSV.") from None
    lines = re.sub(rf"(?m)^[#%!].*|{_QUOTED.pattern}", lambda cell: cell[0].replace("\n", "\r"), text).split(
        "\n"
    )
    if "\0" in text or (longest := max(map(len, lines))) > 2**17 or longest * len(lines) > 16 * MAX_CELLS:
        raise UserError(f"{path} is not a text table. Save it as UTF-8 CSV.")
    starts = np.cumsum([1, *(1 + line.count("\r") for line in lines)]).tolist()
    return {
        start: line.replace("\r", " ") for start, line in zip(starts, lines, strict=False) if line.strip()
    }


def _separator(lines: Collection[str]) -> str:
    """The first that most of the last lines hold. A space stands for any run of white space."""
    last = [
        _QUOTED.sub("x", _REMARK.sub("", line)) for line in list(lines)[-500:] if not line.strip().isalpha()
    ]
    spaced = [len(words := line.split()) > 1 and all(map(_readings, words)) for line in last]
    for separator in "\t;,|":
        held = [
            separator in line and not (separator == "," and s) for line, s in zip(last, spaced, strict=True)
        ]
        if 2 * sum(held) > len(held) or held[-2:] == [True, True]:
            return separator
    return " "


def _split(lines: dict[int, str], separator: str) -> Rows:
    import pandas as pd

    usual, texts = (
        max(multimode(_REMARK.sub("", line).rstrip(separator).count(separator) for line in lines.values())),
        [],
    )
    for line in lines.values():
        cut = _REMARK.sub("", line)  # unless it holds cells that the row needs
        line = cut if separator == " " or cut.count(separator) >= min(usual, line.count(separator)) else line
        line = "\t".join(_WORD.findall(line)) if separator == " " else line
        texts.append(
            line + '"' * bool(re.search(r'(^|[,;\t|]) *"[^"]*$', line) and line.count('"') % 2)
        )  # a stray quote must not swallow the next row
    separator = "\t" if separator == " " else separator
    width = 1 + max((text.count(separator) for text in texts), default=0)
    options = {"dtype": str, "na_filter": False, "skipinitialspace": True, "skip_blank_lines": False}
    text = "".join(
        f"{text}{separator}\x01\n" for text in texts
    )  # the mark tells a short row from empty cells
    try:
        records = (
            pd.read_csv(io.StringIO(text), sep=separator, names=range(width + 1), **options)
            .to_numpy()
            .tolist()
        )
        rows = {line: record[: record.index("\x01")] for line, record in zip(lines, records, strict=True)}
    except ValueError:
        raise ValueError("its quotes do not pair. Quote whole cells, and double a quote inside one") from None
    return {line: list(map(str.strip, row)) for line, row in rows.items() if "".join(row).strip("- ")}


def _filled(row: list[str]) -> int:
    """Cells up to the last filled one: spreadsheets pad rows with separators."""
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)


def _data_in(row: list[str]) -> frozenset[int]:
    """The places of numbers and files, of which headers have none."""
    return frozenset(
        i for i, cell in enumerate(row) if _readings(cell) or re.search(r"(?i)\.(fits?|gz)$", cell)
    )


def _take_header(rows: Rows, expected: set[str]) -> list[str]:
    """Leave only data in `rows`. The header has an expected name, or is the last full row of words above them."""
    top = dict(islice(rows.items(), 1000))
    data = {line: places for line, row in top.items() if (places := _data_in(row))}
    usual = max(
        multimode(places for line, places in data.items() if _filled(rows[line]) > 1),
        key=len,
        default=frozenset(),
    )
    like = [line for line, places in data.items() if 2 * len(places & usual) > len(usual)] or [max(rows) + 1]
    first, width = like[0], min(multimode(_filled(rows.get(line, [])) for line in like))
    words = [n for n, row in top.items() if n not in data and not all(map(_UNIT.fullmatch, row))]
    named = [n for n in words if expected.intersection(map(plain, rows[n]))]
    full = [
        n
        for n in words
        if n < like[-1] and _filled(rows[n]) >= max(width, 2) and re.search("[a-zA-Z]", "".join(rows[n]))
    ]
    above = [n for n in full if n < first and usual][-1:]
    start = max(named or above or full[:1], key=lambda n: _filled(rows[n]), default=0)
    if first < start:
        raise ValueError(
            f"line {first} looks like data, but the header is below it. Move it, or start it with #"
        )
    header = rows.get(start, [])
    for line, row in list(rows.items()):
        is_damaged = (
            not start and _filled(row) >= width and re.match(r"#|[-+.]?\d", row[0])
        )  # data, as 5O or #REF!
        if row == header or (line < (start or first) and not is_damaged):
            del rows[line]
    units, below = [*rows.values(), [], []][:2]
    if (
        header
        and all(map(_UNIT.fullmatch, units))
        and any(u and _readings(b) for u, b in zip(units, below, strict=False))
    ):
        for index, unit in enumerate(unit.strip("[]()-") for unit in rows.pop(min(rows))[: len(header)]):
            if unit and not header[index].lower().endswith("_" + unit.lower().replace(" ", "_")):
                header[index] += f" [{unit}]"
    return header[: _filled(header)]


def _ends_in_totals(header: list[str], rows: Rows) -> bool:
    """The word alone proves nothing, since it may be a note or a channel's name."""
    *data, last = rows.values()
    places = [name for cell, name in zip(last, header or last, strict=False) if plain(cell) in _TOTALS]
    if not places or not data:
        return False
    columns = [list(map(_readings, cells)) for cells in zip(*data, last + [""] * len(header), strict=False)]
    numeric = [(own, above) for *above, own in columns if all(above)]
    sums = [
        any(np.isclose(own[m], sum(r.get(m, 0) for r in above), 0.01) for m in own) for own, above in numeric
    ]
    # A row without the first number, or without half of them, is no channel: a combined depth, for example.
    if numeric and (all(sums) or not numeric[0][0] or 2 * sum(not own for own, _ in numeric) >= len(numeric)):
        return True
    if any(sums) and not FREE_TEXT.issuperset(map(plain, places)):
        raise ValueError(f"line {max(rows)} could be data or a row of totals. Rename it, or remove it")
    return False


def _commented_header(comments: dict[int, str], rows: Rows, separator: str, width: int) -> list[str]:
    """numpy.savetxt and its like write the header as the last comment above the data."""
    above = [_COMMENT.sub("", text, count=1) for line, text in comments.items() if line < min(rows)]
    options = [
        row for text in above[-1:] for s in (separator, " ", ",") for row in _split({0: text}, s).values()
    ]
    return next((row[:width] for row in options if _filled(row) == width and not _data_in(row)), [])


def _table(lines: dict[int, str], expected: set[str]) -> tuple[list[str], Rows]:
    comments = {line: lines.pop(line) for line in list(lines) if _COMMENT.match(lines[line])}
    rows = _split(lines, separator := _separator(lines.values())) if lines else {}
    header = _take_header(rows, expected) if rows else []
    if not rows:
        raise ValueError("there are no rows of data. Give a table with one row a line")
    first = rows[min(rows)]
    while _filled(first) > 1 == _filled(last := rows[max(rows)]):
        if _data_in(last) or re.match(
            r"[-+.\d]+[^\w ]", last[0]
        ):  # a row cut short, or with another separator
            break
        del rows[max(rows)]  # closing words, such as END
    for line, text in comments.items():
        if re.match(rf"#\d+[{separator}]", text) and not any(_readings(row[0]) for row in rows.values()):
            raise ValueError(
                f"line {line} could hold a name or a comment. Quote the name, or put a space after #"
            )
    width = len(header) or max(multimode(map(_filled, rows.values())))
    header = header or _commented_header(comments, rows, separator, width)
    if _ends_in_totals(header, rows):
        del rows[max(rows)]
    for line, row in rows.items():
        # Only a table of text may leave out its last cells: in others a lost cell shifts numbers unseen.
        if _filled(row) > width or (len(row) < width and (separator == " " or _readings(row[0]))):
            raise ValueError(
                f"line {line}: {len(row)} cells where the table has {width} columns. "
                "Give every row the same cells, and quote any that hold the separator"
            )
    return header, {line: (row + [""] * width)[:width] for line, row in rows.items()}


def read_table(path: Path | str, *, expect: Sequence[str] = ()) -> TextTable:
    """Read a table, skipping titles, comments, blank rows, closing words and a last row of totals.

    A row that holds one of the names in `expect` is the header. That tells it from a title in tables of text.
    """
    try:
        header, rows = _table(_lines(Path(path)), set(map(plain, expect)))
    except ValueError as problem:
        raise UserError(f"{path}, {problem}.") from None
    return TextTable(Path(path), header, list(rows.values()), list(rows))

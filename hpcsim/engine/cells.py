"""From lines of text to cells, which pandas splits, and from cells to numbers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

SPACES = " "  # as a separator: any run of white space

_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"}
_TYPESET = str.maketrans("\u2212\u00a0\u202f\u2019\uff0eDd", "-  '.ee")
# By decimal mark. pandas' own `thousands` would read 1,2 as 12, and could not tell that 1,234 is ambiguous.
_NUMBER = {
    ".": re.compile(r"[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[1-9]\d?\d?([,' ])\d{3}(\4\d{3})*(\.\d+)?)"),
    ",": re.compile(r"[+-]?((\d+|\d*,\d+)([eE][+-]?\d+)?|[1-9]\d?\d?([.' ])\d{3}(\4\d{3})*(,\d+)?)"),
}
_FILE = re.compile(r".*\.(fits?|gz|fz)", re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
_REMARK = re.compile(r'(?<=\S)\s+#\s[^"]*$')
# Between spaces, a label ("a:") and a unit ("[K]") belong to the name beside them.
_WORD = re.compile(r'"[^"]*"|[-+.,\d]+(?=\s)|(?:\w: )?\S+(?: +[\[(][^\])]*[\])])?')


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Cells up to the last filled one: spreadsheets pad rows with separators."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number. `float` rounds correctly."""
    cell = cell.translate(_TYPESET)
    return {
        mark: float(re.sub(rf"[^\deE+{mark}-]", "", cell).replace(",", "."))
        for mark, form in _NUMBER.items()
        if form.fullmatch(cell)
    }


def kind(cell: str) -> str | None:
    """What marks a cell as data, not as a name or a title: that it is a "number" or a "file"."""
    tidy = cell.translate(_TYPESET)
    if _NUMBER["."].fullmatch(tidy) or _NUMBER[","].fullmatch(tidy):
        return "number"
    return "file" if _FILE.fullmatch(cell) else None


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_value(cell: str) -> bool:
    return kind(cell) == "number" or is_missing(cell)


def find_separator(lines: Mapping[int, str]) -> str:
    """The separator that splits the last lines, and among several the one that leaves most numbers."""
    last = {number: line for number, line in list(lines.items())[-500:] if not line.strip().isalpha()}
    shares = {}
    unquoted = "".join(_QUOTED.sub("", line) for line in last.values())
    for separator in [*filter(unquoted.count, "\t;,|"), SPACES]:
        rows = [row.cells for row in split(last, separator)]
        several = [row for row in rows if len(row) > 1 and (separator != SPACES or all(map(is_value, row)))]
        if 2 * len(several) > len(rows) or (several and several[-2:] == rows[-2:]):
            cells = [cell for row in several for cell in row if cell]
            shares[separator] = round(sum(map(is_value, cells)) / max(len(cells), 1), 1)
    return max(shares, key=shares.__getitem__, default=SPACES)


def split(lines: Mapping[int, str], separator: str) -> list[Row]:
    """The rows of numbered lines. A quoted cell may run over several."""
    texts = _without_remarks(list(lines.values()), separator)
    if separator == SPACES:
        texts, separator = ["\t".join(_WORD.findall(text)) for text in texts], "\t"
    # pandas allows nothing between a closing quote and the separator, not even a space.
    quoted = rf'(?<![^{separator}\n])( *"(?:[^"]|"")*+)"([^"{separator}\n]*)'
    texts = re.sub(quoted, r'\1\2"', "\n".join(texts)).split("\n") if texts else []
    records = _records(texts, separator, csv.QUOTE_MINIMAL)
    if not records or any(_swallows_rows(record, separator) for record in records):
        # A stray quote, such as a ditto mark, is text.
        records = [[cell.strip('" ') for cell in row] for row in _records(texts, separator, csv.QUOTE_NONE)]
    rows, numbers, start = [], list(lines), 0
    for record in records:
        rows.append(Row(numbers[start], [cell.strip() for cell in record]))
        start += 1 + "".join(record).count("\n")
    return rows


def _records(texts: list[str], separator: str, quoting: int) -> list[list[str]]:
    """Nothing, if the quotes do not pair."""
    import pandas as pd

    try:
        frame = pd.read_csv(
            io.StringIO("".join(f"{text}\n" for text in texts)),
            sep=separator,
            names=range(1 + max((text.count(separator) for text in texts), default=0)),
            dtype=object,
            na_filter=False,
            quoting=quoting,
            skipinitialspace=True,
            skip_blank_lines=False,
            engine="python",  # it alone tells an empty cell from one that a short row lacks
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error):
        return []
    return [[cell for cell in row if isinstance(cell, str)] for row in frame.to_numpy().tolist()]


def _swallows_rows(record: list[str], separator: str) -> bool:
    long = [cell for cell in record if "\n" in cell and cell.count(separator) >= len(record) - 1]
    return any(kind(part.strip()) for cell in long for part in cell.replace("\n", separator).split(separator))


def _without_remarks(texts: list[str], separator: str) -> list[str]:
    """A # between spaces starts a remark, unless cells that the row needs come after it."""

    def count(text: str) -> int:
        return _QUOTED.sub("", text).count(separator)

    counts = Counter(count(text.rstrip(separator + " ")) for text in texts if not _REMARK.search(text))
    usual = max(counts, key=lambda number: (number > 0, counts[number], number), default=0)
    kept = []
    for text in texts:
        cut = _REMARK.sub("", text)
        spaced = separator == SPACES or (separator not in cut and sum(map(is_value, cut.split())) > 1)
        needed = not spaced and count(cut) < min(usual, count(text))
        kept.append(text if needed else cut)
    return kept

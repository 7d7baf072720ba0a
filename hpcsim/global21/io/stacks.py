"""Which rows and columns of a user's table are spectra of their own."""

import re
import unicodedata
from functools import cache

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import TextTable
from hpcsim.global21.io import columns

STAMP_NAMES = ("time", "timestamp", "mjd", "jd", "id")  # these may also differ from channel to channel
# Between two spectra of one antenna: the Galaxy's transit changes the level by up to 5 times, and the index by
# 0.2, which spreads the log of their ratio by 0.12 between its quartiles over two octaves.
_MOST_RATIO, _MOST_SPREAD = 10.0, 0.15


def _label(cell: str) -> float | str:
    """The same however it is typed, since 1.5 and 1.50 name one spectrum."""
    cell = unicodedata.normalize("NFKC", cell).casefold()
    return float(cell.replace(",", ".")) if re.fullmatch(r"\d+([.,]\d*)?", cell) else cell


def _by_label(table: TextTable, rows: np.ndarray, keys: list[int]) -> list[np.ndarray]:
    groups: dict[tuple[float | str, ...], list[int]] = {}
    label = cache(_label)
    for row in rows.tolist():
        groups.setdefault(tuple(label(table.rows[row][key]) for key in keys), []).append(row)
    return [np.array(own) for own in groups.values()]


def _repeats(table: TextTable, rows: np.ndarray, frequency: np.ndarray) -> list[np.ndarray]:
    """The rows of each spectrum of a day: the channels start over, or a stamp parts them into whole bands."""
    own = frequency[rows]
    count = len(np.unique(own))
    if count > 1 and len(rows) % count == 0 and (own.reshape(-1, count) == own[:count]).all():
        return list(rows.reshape(-1, count))
    groups = _by_label(table, rows, columns_named(table, STAMP_NAMES))
    return groups if 2 * len(rows) > count * len(groups) else [rows]


def rows_of_spectra(table: TextTable, frequency: np.ndarray, keys: list[int]) -> list[np.ndarray]:
    """`keys` are the columns that name days and sidereal times, unless they differ in every row."""
    days = _by_label(table, rows := np.arange(len(frequency)), keys)
    return [
        own for day in (days if len(days) < len(rows) else [rows]) for own in _repeats(table, day, frequency)
    ]


def columns_named(table: TextTable, names: tuple[str, ...]) -> list[int]:
    return [index for index, cell in enumerate(table.columns) if columns.name_and_unit(cell)[0] in names]


def refuse_durations(table: TextTable, groups: list[np.ndarray], fix: str) -> None:
    """Times that differ within a spectrum may be how long each channel was observed, or when."""
    for column in columns_named(table, ("time",)):
        if isinstance(_label(table.rows[0][column]), float) and any(
            len(_by_label(table, rows, [column])) > 1 for rows in groups
        ):
            raise UserError(
                f"{table.path}: the column {table.name(column)!r} differs within a spectrum. If it holds integration "
                f"times, give it as {fix}; if not, give none there."
            )


def refuse_other_quantities(
    table: TextTable, frequency: np.ndarray, temperatures: dict[int, np.ndarray], weights: np.ndarray | float
) -> None:
    """Columns that are all taken for spectra must each be like the one that is most like a sky."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = {
            column: np.log(values / columns.typical_sky_k(frequency) * (weights > 0))
            for column, values in temperatures.items()
        }
        offsets = {
            column: np.median(abs(own[known]))
            for column, own in logs.items()
            if (known := np.isfinite(own)).any()
        }
        best = min(offsets, key=offsets.__getitem__, default=0)
        ratios = {column: logs[column] - logs[best] for column in offsets}
    for column, ratio in ratios.items():
        if (known := np.isfinite(ratio)).any():
            low, middle, high = np.quantile(ratio[known], [0.25, 0.5, 0.75])
            if abs(middle) > np.log(_MOST_RATIO) or high - low > _MOST_SPREAD:
                raise UserError(
                    f"{table.path}: {table.name(column)!r} is no spectrum like {table.name(best)!r}, yet `all` takes "
                    "each column for one. Remove it, or check its unit."
                )

"""A measured reflection coefficient, from a user's table."""

from pathlib import Path

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.tables import TextTable, read_table
from hpcsim.global21 import columns
from hpcsim.global21.spectrum import reject

_FIX = "Name the columns frequency, real and imag, or frequency and magnitude."


def _names(*parts: str) -> list[str]:
    return [name for part in parts for of in ("", "s11", "gamma") for name in (part + of, of + part)]


def _gamma(table: TextTable) -> np.ndarray:
    real, imaginary, magnitude = (
        columns.column_named(table, _names(*parts), fix=_FIX)
        for parts in (("re", "real"), ("im", "imag", "imaginary"), ("mag", "magnitude", "abs"))
    )
    if real is not None and imaginary is not None:
        return table.numbers(real) + 1j * table.numbers(imaginary)
    if magnitude is None:
        raise UserError(f"{table.path}: no reflection coefficient. {columns.listing(table)} {_FIX}")
    values = table.numbers(magnitude)
    if (columns.name_and_unit(table.columns[magnitude])[1] or "").lower() == "db":
        return 10 ** (np.minimum(values, 1) / 20)
    reject(table.path, np.array(table.lines), values < 0, "a negative magnitude. Put [dB] in its header")
    return values


def read_reflection(path: Path, *, unit: str = "Hz") -> tuple[np.ndarray, np.ndarray]:
    """Rising frequencies in MHz, and Gamma. `unit` is that of frequencies whose header names none.

    A table without a header holds frequency, real and imaginary part, as network analysers write it.
    """
    table = read_table(path)
    column = columns.column_named(table, columns.FREQUENCY_NAMES, fix=_FIX)
    if column is not None:
        gamma = _gamma(table)
    elif table.width == 3 and not table.columns:
        column, gamma = 0, table.numbers(1) + 1j * table.numbers(2)
    else:
        raise UserError(f"{path}: no column is named as the frequency. {columns.listing(table)} {_FIX}")
    factor = columns.unit_factor(
        table, column, columns.TO_MHZ, given=None, default=unit, fix="reflection_unit"
    )
    frequency, lines = table.numbers(column) * factor, np.array(table.lines)
    reject(
        path, lines, np.isnan(frequency) | np.isnan(gamma), "a value is missing. Fill it, or remove the row"
    )
    reject(path, lines, np.abs(gamma) >= 1, f"the antenna would reflect more than it receives. {_FIX[:-1]}")
    order = np.argsort(frequency, kind="stable")
    twice = np.diff(frequency[order], prepend=-np.inf) == 0
    reject(path, lines[order], twice, "this frequency occurs twice. Give one measurement")
    return frequency[order], gamma[order]

"""A user's table of signals: a column of frequencies, and one for each curve."""

from pathlib import Path

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import read_table
from hpcsim.global21.io import columns
from hpcsim.global21.io.spectrum import reject
from hpcsim.global21.signal import REST_FREQUENCY_MHZ

_REDSHIFT = ("z", "redshift")
_LOUDEST_K = 20.0


def read_curves(path: Path, unit: str | None, frequency_mhz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rising frequencies in MHz that span these channels, and curves (curve, frequency) in K."""
    table, fix = read_table(path), "Name one column frequency [MHz] or z."
    first = columns.column_named(table, (*columns.FREQUENCY_NAMES, *_REDSHIFT), fix=fix)
    if first is None or not any(table.columns[index] for index in table.others([first])):
        raise UserError(
            f"{path}: no column of frequencies, or none of curves. {columns.listing(table)} {fix}"
        )
    if columns.name_and_unit(table.columns[first])[0] in _REDSHIFT:
        frequency = REST_FREQUENCY_MHZ / (1 + table.numbers(first))
    else:
        frequency = table.numbers(first) * columns.unit_factor(
            table, first, columns.TO_MHZ, given=None, default="MHz", fix=fix
        )
    others = [index for index in table.others([first]) if table.columns[index]]
    curves = np.array(
        [
            table.numbers(index)
            * columns.unit_factor(
                table, index, columns.TO_KELVIN, given=unit, default=None, fix="signal.unit"
            )
            for index in others
        ]
    )
    lines, order = np.array(table.lines), np.argsort(frequency)
    reject(
        path,
        lines,
        np.isnan(frequency) | np.isnan(curves).any(axis=0),
        "a value is missing. Fill it, or remove the row",
    )
    reject(
        path,
        lines[order],
        np.diff(frequency[order], prepend=0) <= 0,
        "this frequency occurs twice. Give each once",
    )
    reject(
        path,
        lines,
        abs(curves).max(axis=0) > _LOUDEST_K,
        f"a signal exceeds {_LOUDEST_K:g} K. Check the unit",
    )
    if frequency.min() > frequency_mhz[0] or frequency.max() < frequency_mhz[-1]:
        raise UserError(
            f"{path} covers {frequency.min():g} to {frequency.max():g} MHz, but the channels span "
            f"{frequency_mhz[0]:g} to {frequency_mhz[-1]:g} MHz. Narrow them."
        )
    return frequency[order], curves[:, order]

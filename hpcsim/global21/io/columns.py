"""What the columns of a user's table mean. Names and units are stated, never guessed."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import TextTable, plain

FREQUENCY_NAMES = ("frequency", "frequencies", "freq", "freqs", "f", "nu", "\u03bd")
TO_MHZ = {"Hz": 1e-6, "kHz": 1e-3, "MHz": 1.0, "GHz": 1e3}
TO_KELVIN = {"K": 1.0, "mK": 1e-3, "uK": 1e-6, "µK": 1e-6, "kelvin": 1.0, "millikelvin": 1e-3}

_LABEL = re.compile(r"^\w[:)][\s_]*")  # "a: Tsky [K]"
_BRACKETED = re.compile(r"(.+?)[\s_]*[\[(]\s*([^\])]*?)\s*[\])]")
_SUFFIX = re.compile(rf"(.+?)[\s_/,.-]+(?:in[\s_])?({'|'.join([*TO_MHZ, *TO_KELVIN, 'dB'])})", re.IGNORECASE)
_CAMEL = re.compile(r"(.+?)([kMG]?Hz|mK|(?<=[a-z])K)")


def typical_sky_k(frequency_mhz: np.ndarray | float) -> np.ndarray:
    """The median of the radio sky, against which a stated unit is checked."""
    return 1700 * (np.asarray(frequency_mhz) / 75) ** -2.55 + 2.7


def name_and_unit(cell: str) -> tuple[str, str | None]:
    cell = _LABEL.sub("", cell)
    match = _BRACKETED.fullmatch(cell) or _SUFFIX.fullmatch(cell) or _CAMEL.fullmatch(cell)
    return (plain(match[1]), match[2]) if match else (plain(cell), None)


def listing(table: TextTable) -> str:
    if not table.columns:
        return f"It has no header, and {table.width} columns."
    return f"Its columns are {', '.join(repr(cell[:40]) for cell in table.columns[:20])}."


def column_named(table: TextTable, names: Collection[str], *, fix: str) -> int | None:
    """The one column with any of these names, with or without its label and unit."""
    wanted = {plain(name) for name in names}
    found = [
        index for index, cell in enumerate(table.columns) if wanted & {plain(cell), name_and_unit(cell)[0]}
    ]
    if len(found) > 1:
        listed = " and ".join(repr(table.columns[index]) for index in found)
        raise UserError(f"{table.path}: the columns {listed} could each be meant. {fix}")
    return found[0] if found else None


def column_chosen(table: TextTable, choice: str | int, *, fix: str) -> int | None:
    """The column that the user gave by name, or by a number counted from 1."""
    if str(choice).isdecimal() and 1 <= int(choice) <= table.width:
        return int(choice) - 1
    return column_named(table, [str(choice)], fix=fix)


def unit_factor(
    table: TextTable,
    column: int,
    factors: Mapping[str, float],
    *,
    given: str | None,
    default: str | None,
    fix: str,
) -> float:
    """From the header or the `given` unit, which must agree, or else from the `default`."""
    label = repr(table.columns[column]) if table.columns else column + 1
    stated = name_and_unit(table.columns[column])[1] if table.columns else None
    known = {unit.casefold(): factor for unit, factor in factors.items()}
    units = [unit for unit in (stated, given) if unit] or ([default] if default else [])
    if not units:
        raise UserError(f"{table.path}: column {label} names no unit. Put it in the header, or give {fix}.")
    for unit in units:
        if unit.casefold() not in known:
            raise UserError(f"{table.path}: column {label} cannot be in {unit!r}. Use {', '.join(factors)}.")
    if len({known[unit.casefold()] for unit in units}) > 1:
        raise UserError(f"{table.path}: column {label} is in {stated}, but {given} was given. Correct one.")
    return known[units[0].casefold()]

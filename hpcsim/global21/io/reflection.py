"""A measured reflection coefficient, from a user's table or Touchstone file."""

import io
import re
from pathlib import Path

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import TextTable, plain, read_table
from hpcsim.global21.io import columns
from hpcsim.global21.io.spectrum import reject

_FIX = "Name the columns frequency, real and imag, or frequency and magnitude."
_TOUCHSTONE = (".s1p", ".y1p", ".z1p", ".ts")
_RECEIVER_OHM = 50.0
# Touchstone's options come in any order, and the first of each kind is its default.
_OPTIONS = (("ghz", "hz", "khz", "mhz"), ("s", "y", "z"), ("ma", "db", "ri"))


def _names(*parts: str) -> list[str]:
    return [name for part in parts for of in ("", "s11", "gamma") for name in (part + of, of + part)]


def _columns(table: TextTable) -> list[int]:
    """The frequency's, and then those of the real and imaginary parts or that of the magnitude."""
    if table.width == 3 and not table.columns:
        return [0, 1, 2]
    frequency = columns.column_named(table, columns.FREQUENCY_NAMES, fix=_FIX)
    if frequency is None:
        raise UserError(f"{table.path}: no column is named as the frequency. {columns.listing(table)} {_FIX}")
    real, imaginary, magnitude = (
        columns.column_named(table, _names(*parts), fix=_FIX)
        for parts in (
            ("re", "real"),
            ("im", "imag", "imaginary"),
            ("mag", "magnitude", "abs", "db", "logmag"),
        )
    )
    if magnitude is None:
        magnitude = table.find("s11", "gamma")
    if real is not None and imaginary is not None:
        return [frequency, real, imaginary]
    if magnitude is None:
        raise UserError(f"{table.path}: no reflection coefficient. {columns.listing(table)} {_FIX}")
    return [frequency, magnitude]


def _gamma(table: TextTable, parts: list[int]) -> np.ndarray:
    values = table.numbers(parts[0])
    if len(parts) == 2:
        return values + 1j * table.numbers(parts[1])
    if re.search("db|logmag", plain(table.columns[parts[0]])):
        return 10 ** (np.minimum(values, 1) / 20)
    reject(table.path, np.array(table.lines), values < 0, "a negative magnitude. Put [dB] in its header")
    return values


def _options(path: Path, line: str) -> tuple[str, str]:
    """The kind of parameter, and a whole option line under which scikit-rf converts nothing."""
    line = line.partition("!")[0].lower()
    ohm = re.search(r"\br\s+(\S+)", line)
    words = set((line.replace(ohm[0], "") if ohm else line).split())
    unit, kind, form = (next((word for word in own if word in words), own[0]) for own in _OPTIONS)
    if strays := words - {unit, kind, form}:
        raise UserError(
            f"{path} has {min(strays)!r} in its option line. Write one such as '# MHz S DB R 50'."
        )
    return kind, f"# {unit} S {form} R {ohm[1] if ohm else 50}"


def _touchstone(path: Path, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Some analysers write the format alone, between BEGIN and END, in place of Touchstone's option line."""
    from skrf.io.touchstone import Touchstone  # not skrf.Network, which would first try to unpickle the file

    text = re.sub(r"(?im)^\s*(BEGIN|END)\s*$", "", path.read_text(encoding="utf-8-sig", errors="replace"))
    text = re.sub(r"(?im)^\s*(DB|MA|RI)\s*$", rf"# {unit} \1", text)
    if not (line := re.search(r"(?m)^\s*#(.*)", text)):
        raise UserError(f"{path} does not say its format. Add a line such as '# MHz S DB R 50'.")
    kind, options = _options(path, line[1])
    (content := io.StringIO(text.replace(line[0], "\n" + options, 1))).name = "antenna.s1p"
    try:
        file = Touchstone(content)
        hertz, values = file.get_sparameter_arrays()
        values, reference = values.reshape(len(hertz)), np.reshape(file.z0, len(hertz))
    except (ValueError, IndexError) as error:
        raise UserError(f"{path} is cut short, or is no Touchstone file of one port ({error}).") from None
    scale = reference if file.version == "1.0" else 1  # version 1 normalises Y and Z
    with np.errstate(all="ignore"):
        ohm = {"s": reference * (1 + values) / (1 - values), "z": scale * values, "y": scale / values}[kind]
        is_as_given = kind == "s" and (reference == _RECEIVER_OHM).all()
        gamma = values if is_as_given else (ohm - _RECEIVER_OHM) / (ohm + _RECEIVER_OHM)
    if len(hertz) < 2 or (np.diff(hertz) <= 0).any() or not (abs(gamma) < 1).all():
        raise UserError(
            f"{path} needs rising frequencies, and at each a reflection below 1. Check its format line."
        )
    return hertz / 1e6, gamma


def read_reflection(path: Path, *, unit: str = "Hz") -> tuple[np.ndarray, np.ndarray]:
    """Rising frequencies in MHz, and Gamma against 50 ohm. `unit` is that of frequencies whose header names none.

    A table without a header holds frequency, real and imaginary part, as network analysers write it.
    """
    if path.suffix.lower() in _TOUCHSTONE:
        return _touchstone(path, unit)
    table = read_table(path)
    column, *parts = _columns(table)
    gamma = _gamma(table, parts)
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


def unused_columns(path: Path) -> list[str]:
    """The header cells of the columns that `read_reflection` takes nothing from, free text apart."""
    if path.suffix.lower() in _TOUCHSTONE:
        return []
    table = read_table(path)
    return table.unused(_columns(table))

"""A user's spectra: reading them, and laying each on a model's channels."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import Settings
from hpcsim.engine.text.tables import TextTable, read_table
from hpcsim.global21.io import columns, stacks

OPTIONS = {
    "frequency": "frequency-column",
    "temperature": "column",
    "weight": "weight-column",
    "frequency_unit": "frequency-unit",
    "temperature_unit": "unit",
}
_NAMES = {
    "frequency": columns.FREQUENCY_NAMES,
    "temperature": (
        *("temperature", "temp", "t", "tsky", "tant", "ta", "tb", "tobs", "tantenna", "sky", "spectrum"),
        *("sky temperature", "antenna temperature", "brightness temperature"),
    ),
    "weight": ("weight", "weights", "w", "wt", "wts", "wgt"),
}
_DAY_NAMES = ("day", "date", "night")
_FLAGS = {"true": 1.0, "false": 0.0}
_INFINITE = {sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")}
_TIME_NAMES, _TO_HOURS = (
    ("lst", "lst hours", "lst h", "sidereal time"),
    {"h": 1.0, "hr": 1.0, "hours": 1.0, "deg": 1 / 15},
)
_LIKE_WEIGHTS = ("flag", "mask", "rfi", "valid", "weigh", "sigma", "err", "std", "var", "nsamp")
_TOLERANCE = 0.05  # of a channel's width: room for frequencies that were rounded in print
_SMOOTH = 0.1  # from channel to channel: ten times what a measurement may have
_UNIT_SLIP = 1000**0.5  # a sky this far from the typical one is nearer to it in the other of K and mK


FrequencyUnit = Literal["Hz", "kHz", "MHz", "GHz"]


class Columns(Settings):
    """Where your tables of spectra keep what. By default the header says so, and the options of `apply`
    override both."""

    frequency: str | int | None = None
    """The column of frequencies, by name or by number from 1."""
    temperature: str | int | None = None
    """The column of temperatures, by name or by number from 1."""
    weight: str | int | None = None
    """The column of weights, by name or by number from 1, or `none`."""
    frequency_unit: FrequencyUnit | None = None
    """The unit of the frequencies."""
    temperature_unit: Literal["K", "mK"] | None = None
    """The unit of the temperatures."""


@dataclass(frozen=True)
class Spectrum:
    """Rows in order of frequency. A row that is no data has weight 0, and may have any temperature."""

    path: Path
    frequency_mhz: np.ndarray
    temperature_k: np.ndarray
    weights: np.ndarray
    lines: np.ndarray
    has_weights: bool
    unused: list[str] = field(default_factory=list)  # the table's other columns, free text apart
    lst_hours: float = np.nan


@dataclass(frozen=True)
class Grid:
    """A job's channels, with weight 0 for those that it does not use."""

    frequency_mhz: np.ndarray
    weights: np.ndarray

    @property
    def width_mhz(self) -> float:
        return float(np.median(np.diff(self.frequency_mhz)))

    @property
    def used(self) -> np.ndarray:
        return self.weights > 0


def _fix(key: str) -> str:
    return f"--{OPTIONS[key]} (in a job, columns.{key})"


def _column(table: TextTable, key: str, given: Columns, defaults: Columns) -> int | None:
    """What the user gave must be there. What the job names goes before the usual names."""
    fix = f"Choose one by its name or number with {_fix(key)}."
    choice, default = getattr(given, key), getattr(defaults, key)
    if key == "weight" and (default if choice is None else choice) == "none":
        return None
    if choice is not None:
        if (found := columns.column_chosen(table, choice, fix=fix)) is None:
            raise UserError(f"{table.path} has no column {choice!r}. {columns.listing(table)} {fix}")
        return found
    found = None if default is None else columns.column_chosen(table, default, fix=fix)
    found = columns.column_named(table, _NAMES[key], fix=fix) if found is None else found
    if found is None and key == "weight":
        like = any(word in cell.lower() for cell in table.columns for word in _LIKE_WEIGHTS)
        if like or (not table.columns and table.width > 2):
            raise UserError(
                f"{table.path} has no column of weights, but one that may mark bad channels. "
                f"{columns.listing(table)} Give {_fix(key)} as a column whose 0 means unused, or as none."
            )
    elif found is None:
        raise UserError(f"{table.path}: no column is named as the {key}. {columns.listing(table)} {fix}")
    return found


def _labelled(table: TextTable) -> TextTable:
    """With a header, where instead each row names its values, as in "freq 50.0 tantenna 4858.5 K wt 1"."""
    words = [
        cells[0] if len(set(cells)) == 1 and cells[0].isalpha() else ""
        for cells in zip(*table.rows, strict=True)
    ]
    if table.columns or not words[0]:
        return table
    values, names = [index for index, word in enumerate(words) if not word], []
    for index in values:
        name, unit = words[index - 1], "".join(words[index + 1 : index + 2])
        names.append(f"{name} [{unit}]" if name and unit in columns.TO_KELVIN | columns.TO_MHZ else name)
    return replace(table, columns=names, rows=[[row[index] for index in values] for row in table.rows])


def read_spectra(
    path: Path, *, given: Columns | None = None, defaults: Columns | None = None
) -> list[Spectrum]:
    """`given` comes from the command line, and `defaults` from the job. Some may have no data, but not all."""
    given, defaults, table = given or Columns(), defaults or Columns(), _labelled(read_table(path))
    is_wide = (given.temperature or defaults.temperature) == "all"
    wanted = [key for key in _NAMES if not (is_wide and key == "temperature")]
    found = {key: column for key in wanted if (column := _column(table, key, given, defaults)) is not None}
    if len(set(found.values())) < len(found):
        raise UserError(f"{path}: one column is chosen for two of {', '.join(found)}. Choose one for each.")

    def converted(key: str, column: int, factors: dict[str, float]) -> np.ndarray:
        unit = f"{key}_unit"
        options = {"given": getattr(given, unit), "default": getattr(defaults, unit), "fix": _fix(unit)}
        values = table.numbers(column, _INFINITE if key == "temperature" else {})
        return values * columns.unit_factor(table, column, factors, **options)

    frequency, lines = converted("frequency", found["frequency"], columns.TO_MHZ), np.array(table.lines)
    weights = [table.numbers(found["weight"], _FLAGS)] if "weight" in found else []
    hours, time = np.full(len(lines), np.nan), columns.column_named(table, _TIME_NAMES, fix="Remove one.")
    keys = stacks.columns_named(table, _DAY_NAMES)
    if time is not None:
        hours = table.numbers(time) * columns.unit_factor(
            table, time, _TO_HOURS, given=None, default="h", fix=""
        )
        reject(
            path,
            lines,
            ~((hours >= 0) & (hours <= 24)),
            "the sidereal time is not from 0 to 24 h. Mend it, or write [deg] in its header",
        )
        keys.append(time)
    groups = stacks.rows_of_spectra(table, frequency, keys)
    if not weights and "none" not in (given.weight, defaults.weight):
        stacks.refuse_durations(table, groups, _fix("weight"))
    used = [*found.values(), *keys, *stacks.columns_named(table, stacks.STAMP_NAMES)]
    chosen = table.others(used) if is_wide else [found["temperature"]]
    temperatures = {column: converted("temperature", column, columns.TO_KELVIN) for column in chosen}
    stacks.refuse_other_quantities(table, frequency, temperatures, weights[0] if weights else 1.0)
    unused, spectra = table.unused([*used, *chosen]), []
    for values in temperatures.values():
        for rows in groups:
            spectrum = spectrum_of(path, *(array[rows] for array in (lines, frequency, values, *weights)))
            spectra.append(replace(spectrum, unused=unused, lst_hours=hours[rows[0]]))
    if not any(spectrum.weights.any() for spectrum in spectra):
        raise UserError(f"{path} has no data: every channel is empty or has weight 0.")
    return spectra


def spectrum_of(
    path: Path,
    lines: np.ndarray,
    frequency: np.ndarray,
    temperature: np.ndarray,
    given: np.ndarray | None = None,
) -> Spectrum:
    """From MHz, K and any weights, in any order."""
    weights = np.ones(len(frequency)) if given is None else given
    weights = np.where(np.isnan(weights) | np.isnan(temperature), 0, weights)
    reject(path, lines, weights < 0, "the weight is negative. Use 0 for a channel that is no data")
    reject(
        path, lines, (weights > 0) & ~(frequency > 0), "the frequency is missing or not above 0. Correct it"
    )
    order = np.argsort(frequency, kind="stable")
    order = order[frequency[order] > 0]
    twice = np.diff(frequency[order], prepend=0) == 0
    reject(
        path,
        lines[order],
        twice,
        "this frequency occurs twice. Give each channel once, or name each spectrum in a column day",
    )
    return Spectrum(
        path, frequency[order], temperature[order], weights[order], lines[order], given is not None
    )


def reject(path: Path, lines: np.ndarray, wrong: np.ndarray, problem: str) -> None:
    """Stop at the first row that is wrong."""
    if wrong.any():
        raise UserError(f"{path}, line {lines[wrong][0]}: {problem}.")


def _check_level(path: Path, frequency_mhz: np.ndarray, temperature_k: np.ndarray) -> None:
    """No unit would mend a spectrum that is not even smooth, so that is left to the test of its roughness."""
    typical = columns.typical_sky_k(frequency_mhz)
    excess = np.log(temperature_k / typical)
    if abs(np.median(excess)) > np.log(_UNIT_SLIP) and np.median(abs(np.diff(excess))) < _SMOOTH:
        raise UserError(
            f"{path} has {np.median(temperature_k):.4g} K at {np.median(frequency_mhz):.4g} MHz, where the sky has "
            f"about {np.median(typical):.0f} K. Check whether it is in K or in mK."
        )


def on_grid(spectrum: Spectrum, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The grid's used channels in which the spectrum has data, their temperatures and their weights."""
    rows = np.flatnonzero(spectrum.weights > 0)
    frequency, model = spectrum.frequency_mhz[rows], grid.frequency_mhz
    nearest = np.searchsorted((model[1:] + model[:-1]) / 2, frequency)
    matched = np.abs(frequency - model[nearest]) <= _TOLERANCE * grid.width_mhz
    strays = ~matched & (frequency > model[0]) & (frequency < model[-1])
    rows, nearest = (values[matched & grid.used[nearest]] for values in (rows, nearest))
    if strays.any() or not np.diff(nearest).all() or len(rows) < 2:
        cause = (
            f"{frequency[strays][0]:.6g} MHz is none of them"
            if strays.any()
            else f"it has {len(rows)} of them"
        )
        raise UserError(
            f"{spectrum.path} is refused: its channels ({frequency[0]:.6g} to {frequency[-1]:.6g} MHz) "
            f"are not the model's {grid.used.sum()} ({model[0]:.6g} to {model[-1]:.6g} MHz, "
            f"{grid.width_mhz:.6g} MHz apart): {cause}. Check the unit, or train on them with "
            f"--set channels.file={spectrum.path}."
        )
    temperature = spectrum.temperature_k[rows]
    problem = "the temperature is not that of a sky, 0 to 1e9 K. Give the channel weight 0, or leave it empty"
    reject(spectrum.path, spectrum.lines[rows], (temperature <= 0) | (temperature > 1e9), problem)
    _check_level(spectrum.path, model[nearest], temperature)
    weights = spectrum.weights[rows] if spectrum.has_weights else grid.weights[nearest]
    return np.cumsum(grid.used)[nearest] - 1, temperature, normalised(weights)


def normalised(weights: np.ndarray) -> np.ndarray:
    """With a mean of 1 over the channels in use."""
    weights = weights / weights.max()
    return weights / weights[weights > 0].mean()

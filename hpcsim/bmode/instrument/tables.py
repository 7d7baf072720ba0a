"""Instruments from tables: the built-in ones and users', with the files of measured bands and beams."""

import csv
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpcsim.bmode.instrument.channels import Instrument
from hpcsim.bmode.instrument.curves import read_band, read_beam
from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import TextTable, read_table

MISSIONS = ("echo", "litebird", "pico", "so-sat")
FIELDS = {
    "so-sat": (30.0, -45.0, 0.1)
}  # of ground instruments: RA, Dec, and the sky fraction that depths are for
MIN_CHANNELS, MAX_CHANNELS = 3, 64
_COLUMNS = {
    "channel": ("label", "name"),
    "frequency_ghz": ("freq_ghz",),
    "fwhm_arcmin": ("beam_arcmin",),
    "depth_p_uk_arcmin": ("depth_uk_arcmin",),
    "bandwidth_ghz": (),
    "fractional_bandwidth": (),
    "ell_knee": ("l_knee", "lknee"),
    "alpha_knee": (),
    "bandpass_file": ("band_file",),
    "bandpass_convention": (),
    "beam_file": (),
}


def _column(table: TextTable, name: str, *, limits: tuple[float, float]) -> np.ndarray:
    path, index = table.path, table.find(name, *_COLUMNS[name])
    if index is None:
        raise UserError(f"{path} has no column {name}, only: {', '.join(table.columns) or 'no header'}.")
    values = table.numbers(index)
    for line, value in zip(table.lines, values, strict=True):
        if np.isnan(value):
            raise UserError(f"{path}, line {line}: {name} has no value. Fill it in, or remove the row.")
        if not limits[0] <= value <= limits[1]:
            raise UserError(
                f"{path}, line {line}: {name} = {value:g} is outside {limits[0]:g} to {limits[1]:g}."
            )
    return values


def _cells(table: TextTable, name: str) -> list[str]:
    index = table.find(name, *_COLUMNS[name])
    return [""] * len(table.rows) if index is None else table.text(index)


def named_files(path: Path) -> list[str]:
    """The bands and beams that a table names, as it writes them."""
    table = _table(path)
    return sorted({*_cells(table, "bandpass_file"), *_cells(table, "beam_file")} - {""})


def _with_curves(
    table: TextTable, channels: Instrument, files: Mapping[str, Path], *, as_sampled: bool
) -> Instrument:
    """`channels` are in the table's order."""

    def place(name: str, line: int) -> Path:
        if not (path := files.get(name, table.path.parent / Path(name).expanduser())).is_file():
            raise UserError(
                f"{table.path}, line {line}: there is no file {path}. Paths are relative to the table."
            )
        return path

    curves, interpolated = {}, []
    cells = (_cells(table, name) for name in ("bandpass_file", "bandpass_convention", "beam_file"))
    for row, (line, label, band, convention, beam) in enumerate(
        zip(table.lines, channels.labels, *cells, strict=True)
    ):
        if band:
            path, centre = place(band, line), channels.frequency_ghz[row]
            curves[f"band {label}"], is_interpolated = read_band(
                path, convention, centre, as_sampled=as_sampled
            )
            interpolated += [label] * is_interpolated
        if beam:
            curves[f"beam {label}"] = read_beam(
                place(beam, line), 0 if as_sampled else channels.fwhm_arcmin[row]
            )
    return replace(Instrument.from_rows(channels.rows(), curves), interpolated=tuple(sorted(interpolated)))


def read_instrument(
    path: Path, files: Mapping[str, Path] | None = None, *, as_sampled: bool = False
) -> Instrument:
    """docs/own-data.md has the columns. `files` are copies of those that the table names, to read in their place.

    `as_sampled` is for stored runs that were made with their bands and beams just as the files have them.
    """
    table = _table(path)
    return _with_curves(table, _channels(table), files or {}, as_sampled=as_sampled)


def unused_columns(path: Path) -> list[str]:
    """The header cells of the columns that `read_instrument` takes nothing from, free text apart."""
    table = _table(path)
    found = {name: table.find(name, *aliases) for name, aliases in _COLUMNS.items()}
    if found["bandwidth_ghz"] is not None and not _bandwidths_agree(table):
        del found["fractional_bandwidth"]
    return table.unused(found.values())


def _table(path: Path) -> TextTable:
    return read_table(path, expect=["frequency_ghz", *_COLUMNS["frequency_ghz"]])


def _bandwidths_agree(table: TextTable) -> bool:
    """Whether fractional_bandwidth only repeats bandwidth_ghz, to the two decimals that papers print."""
    if (index := table.find("fractional_bandwidth")) is None:
        return True
    try:
        stated = table.numbers(index)
    except UserError:
        return False
    ghz = _column(table, "frequency_ghz", limits=(1, 1200))
    difference = np.abs(stated - _column(table, "bandwidth_ghz", limits=(0, 600)) / ghz)
    return not (difference > 0.01).any()


def _channels(table: TextTable) -> Instrument:
    path = table.path
    ghz = _column(table, "frequency_ghz", limits=(1, 1200))
    fwhm = _column(table, "fwhm_arcmin", limits=(0, 300))
    depth = _column(table, "depth_p_uk_arcmin", limits=(1e-3, 1e6))
    bandwidth = np.zeros(len(ghz))
    if table.find("bandwidth_ghz") is not None:
        bandwidth = _column(table, "bandwidth_ghz", limits=(0, 600))
    elif table.find("fractional_bandwidth") is not None:
        bandwidth = ghz * _column(table, "fractional_bandwidth", limits=(0, 1))
    knee = slope = np.zeros(len(ghz))
    if any(table.find(name, *_COLUMNS[name]) is not None for name in ("ell_knee", "alpha_knee")):
        knee = _column(table, "ell_knee", limits=(0, 1000))
        slope = abs(_column(table, "alpha_knee", limits=(-5, 5)))  # papers write the law with either sign
    named = table.find("channel", *_COLUMNS["channel"])
    labels = [f"{value:g}" for value in ghz] if named is None else table.text(named)
    for row, (line, label) in enumerate(zip(table.lines, labels, strict=True)):
        if not label or label.casefold() in map(str.casefold, labels[:row]):
            raise UserError(
                f"{path}, line {line}: {label!r} is no name of its own. Name each in a column channel."
            )
        if not (label.isascii() and label.isprintable()) or len(label) > 60:
            raise UserError(
                f"{path}, line {line}: FITS cannot hold the name {label!r}. Use up to 60 ASCII signs."
            )
        if bandwidth[row] > ghz[row]:
            raise UserError(
                f"{path}, line {line}: the band of {bandwidth[row]:g} GHz is wider than its frequency."
            )
    if not MIN_CHANNELS <= len(labels) <= MAX_CHANNELS:
        raise UserError(f"{path} has {len(labels)} channels. It needs {MIN_CHANNELS} to {MAX_CHANNELS}.")
    return Instrument(tuple(labels), ghz, fwhm, depth, bandwidth, knee, slope)


def mission(name: str) -> Instrument:
    """Every MPI rank reads one, so these clean files, a comment and then a header, do without pandas."""
    path = Path(__file__).parents[1] / "missions" / f"{name.lower()}.csv"
    columns, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines()[1:])
    return Instrument.from_rows(
        _channels(TextTable(path, columns, rows, list(range(3, 3 + len(rows))))).rows()
    )

"""Instruments: labelled channels with Gaussian beams, white and 1/f noise, and optional top-hat bands."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hpcsim.bmode.emission import JY_PER_SR_PER_UK_GHZ2, cmb_spectrum
from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.windows import gaussian_beam
from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import TextTable, read_table

MISSIONS = ("echo", "litebird", "pico")
MIN_CHANNELS, MAX_CHANNELS = 3, 64
_TOP_HAT = np.polynomial.legendre.leggauss(5)
_COLUMNS = {
    "channel": ("label", "name"),
    "frequency_ghz": ("freq_ghz",),
    "fwhm_arcmin": ("beam_arcmin",),
    "depth_p_uk_arcmin": ("depth_uk_arcmin",),
    "bandwidth_ghz": (),
    "fractional_bandwidth": (),
    "ell_knee": ("l_knee", "lknee"),
    "alpha_knee": (),
}


@dataclass(frozen=True, eq=False)
class Instrument:
    """Arrays run over channels, in the order of frequency and then label."""

    labels: tuple[str, ...]
    frequency_ghz: np.ndarray
    fwhm_arcmin: np.ndarray
    depth_uk_arcmin: np.ndarray  # in Q or U, µK_CMB
    bandwidth_ghz: np.ndarray  # 0 for a single frequency
    ell_knee: np.ndarray  # 0 for white noise
    alpha_knee: np.ndarray  # positive

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, channels: list[int]) -> "Instrument":
        _, *arrays = vars(self).values()
        return Instrument(tuple(self.labels[i] for i in channels), *(array[channels] for array in arrays))

    def without_bands(self) -> "Instrument":
        return replace(self, bandwidth_ghz=np.zeros(len(self)))

    def rows(self) -> dict[str, list[float]]:
        """Each channel's numbers, by label. White noise has no knee among them."""
        _, *arrays = vars(self).values()
        rows = np.array(arrays if self.ell_knee.any() else arrays[:-2]).T.tolist()
        return dict(zip(self.labels, rows, strict=True))

    @classmethod
    def from_rows(cls, rows: Mapping[str, Sequence[float]]) -> "Instrument":
        labels = sorted(rows, key=lambda label: (rows[label][0], label))
        return cls(tuple(labels), *np.array([[*rows[label], 0, 0][:6] for label in labels]).T)

    def redness(self, lmax: int) -> np.ndarray:
        """The noise power over its white part, (channel, ell): 1 + (ell_knee / ell)^alpha_knee."""
        knee = self.ell_knee[:, None]
        return 1 + (knee > 0) * (knee / multipoles(lmax)) ** self.alpha_knee[:, None]

    def noise_spectra(self, lmax: int) -> np.ndarray:
        """N_ell (channel, ell) in µK², with each channel's beam divided out."""
        depth = np.radians(self.depth_uk_arcmin / 60)
        return (depth[:, None] / gaussian_beam(self.fwhm_arcmin, lmax)[:, LMIN:]) ** 2 * self.redness(lmax)

    def band(self, channel: int) -> tuple[np.ndarray, np.ndarray]:
        """Frequencies, and weights that turn µK_RJ there into the channel's µK_CMB.

        The band is flat in intensity, and the CMB's response is exactly 1.
        """
        nodes, weights = _TOP_HAT if self.bandwidth_ghz[channel] else (np.zeros(1), np.ones(1))
        ghz = self.frequency_ghz[channel] + nodes * self.bandwidth_ghz[channel] / 2
        weights = weights * ghz**2
        return ghz, weights / (weights @ cmb_spectrum(ghz))

    def observe(self, emission: Callable[[float], np.ndarray], channel: int) -> np.ndarray:
        """What a channel sees, in µK_CMB, of `emission(ghz)` in µK_RJ."""
        frequencies, weights = self.band(channel)
        terms = [weight * emission(ghz) for ghz, weight in zip(frequencies.tolist(), weights, strict=True)]
        return sum(terms[1:], start=terms[0])

    def uk_cmb_per(self, unit: str, channel: int) -> float:
        """For the units "uK_CMB", and "uK_RJ" or "Jy/sr" as averages over the band in intensity."""
        ghz, weights = self.band(channel)
        factors = {"uK_CMB": 1, "uK_RJ": weights.sum(), "Jy/sr": weights @ ghz**-2 / JY_PER_SR_PER_UK_GHZ2}
        return float(factors[unit])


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


def read_instrument(path: Path) -> Instrument:
    """A table of frequency_ghz, fwhm_arcmin and depth_p_uk_arcmin, and optionally channel, a bandwidth and a knee."""
    return _instrument(_table(path))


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


def _instrument(table: TextTable) -> Instrument:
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
    return Instrument.from_rows(Instrument(tuple(labels), ghz, fwhm, depth, bandwidth, knee, slope).rows())


def mission(name: str) -> Instrument:
    """Every MPI rank reads one, so these clean files, a comment and then a header, do without pandas."""
    path = Path(__file__).parent / "missions" / f"{name.lower()}.csv"
    columns, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines()[1:])
    return _instrument(TextTable(path, columns, rows, list(range(3, 3 + len(rows)))))

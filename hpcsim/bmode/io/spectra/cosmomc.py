"""The BB of a CosmoMC data set, such as BICEP/Keck's, and CMB spectra as CAMB writes them."""

import configparser
import warnings
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.io.spectra.checks import chosen_channels
from hpcsim.bmode.sky.cross import CrossSpectra, padded, pairs
from hpcsim.engine.errors import UserError

_CAMB_BB = 3  # the column, after ell, TT and EE


def _numbers(path: Path, columns: Sequence[int] | None = None) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="error"):  # an empty file is only a warning to numpy
            return np.loadtxt(path, usecols=columns, ndmin=2, encoding="utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{path} is missing. A data set needs all the files that it names.") from None
    except (ValueError, UserWarning) as error:
        raise UserError(f"{path} is damaged, or not the table that it should be: {error}") from None


def read_camb_bb(path: Path, lmax: int) -> np.ndarray:
    """C_ell from ell = 2, from the columns ell, TT, EE, BB of D_ell in µK²."""
    (ell, dl), wanted = _numbers(path, (0, _CAMB_BB)).T, multipoles(lmax)
    if not np.array_equal(ell[(ell >= LMIN) & (ell <= lmax)], wanted) or not np.isfinite(dl).all():
        raise UserError(f"{path} should have BB at every ell from 2 to {lmax}, where the windows end.")
    return dl[np.isin(ell, wanted)] * 2 * np.pi / (wanted * (wanted + 1))


class _DataSet:
    def __init__(self, path: Path, channels: Sequence[str]) -> None:
        parser = configparser.ConfigParser(
            delimiters=["="], strict=False, interpolation=None, allow_no_value=True
        )
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        try:
            parser.read_string("\n".join(["[all]", *map(str.strip, lines)]))
        except configparser.Error:
            raise UserError(f"{path} is damaged: its lines should be KEY = VALUE.") from None
        self.path, self.keys = path, parser["all"]
        fields = dict(
            zip(self.text("map_names").split(), self.text("map_fields").upper().split(), strict=False)
        )
        used = self.text("maps_use", " ".join(fields)).split()
        self.maps = chosen_channels(path, [name for name in used if fields.get(name) == "B"], channels)
        self.bins = np.arange(self.count("use_min", "1"), self.count("use_max", self.text("nbins")) + 1)

    def text(self, key: str, default: str | None = None) -> str:
        if (value := self.keys.get(key) or default) is None:
            raise UserError(f"{self.path} has no {key}, which a CosmoMC data set of cross-spectra needs.")
        return value

    def number(self, key: str, default: str | None = None) -> float:
        try:
            return float(self.text(key, default))
        except ValueError:
            raise UserError(f"{self.path}: {key} = {self.text(key, default)!r} should be a number.") from None

    def count(self, key: str, default: str | None = None) -> int:
        return round(self.number(key, default))

    def flag(self, key: str, default: str = "F") -> bool:
        return self.text(key, default).upper().startswith("T")

    def file(self, key: str) -> Path:
        return self.path.parent / self.text(key)

    def places(self, key: str, default: str | None = None) -> np.ndarray:
        """Of each pair of maps, in a list of spectra."""
        order, found = {name: place for place, name in enumerate(self.text(key, default).split())}, []
        for i, j in zip(*pairs(len(self.maps)), strict=True):
            names = f"{self.maps[i]}x{self.maps[j]}", f"{self.maps[j]}x{self.maps[i]}"
            if (place := order.get(names[0], order.get(names[1]))) is None:
                raise UserError(f"{self.path}: {key} lacks {names[0]}. Leave one of the two out of channels.")
            found.append(place)
        return np.array(found)

    def spectra(self, stem: str) -> np.ndarray:
        """(bin, pair). With no stated order, the last comment above the numbers has it."""
        table = _numbers(path := self.file(f"{stem}_file"))
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        comments = "\n".join(takewhile(lambda line: line[:1] in "#", lines)).strip().rpartition("#")[2]
        columns = 1 + self.places(f"{stem}_order", " ".join(name for name in comments.split() if "x" in name))
        if missing := sorted(set(self.bins.tolist()) - set(table[:, 0])):
            raise UserError(f"{path} is damaged: it has no row for bin {missing[0]}.")
        if columns.max() >= table.shape[1]:
            raise UserError(f"{path} is damaged: it has fewer columns than {stem}_order names.")
        return table[np.ix_([np.argmax(table[:, 0] == one) for one in self.bins], columns)]

    def windows(self) -> np.ndarray:
        """On C_ell. The files' act on D_ell."""
        columns, ell = 1 + self.places("bin_window_in_order"), multipoles(self.count("cl_lmax"))
        windows = np.zeros((len(self.bins), len(columns), len(ell)))
        for window, number in zip(windows, self.bins, strict=True):
            name = self.text("bin_window_files").replace("%u", str(number))
            table = _numbers(self.path.parent / name, [0, *columns])
            table = table[np.isin(table[:, 0], ell[ell >= self.count("cl_lmin")])]
            window[:, table[:, 0].astype(int) - LMIN] = table[:, 1:].T
        return windows * ell * (ell + 1) / (2 * np.pi)

    def covariance(self) -> np.ndarray:
        count, matrix = len(self.text("covmat_cl").split()), _numbers(path := self.file("covmat_fiducial"))
        if matrix.shape != (size := count * self.count("nbins"),) * 2:
            raise UserError(
                f"{path} is damaged: it has the shape {matrix.shape}, and should be {size} square."
            )
        rows = ((self.bins[:, None] - 1) * count + self.places("covmat_cl")).ravel()
        return matrix[np.ix_(rows, rows)] * self.number("covmat_scale", "1")

    def band(self, name: str) -> np.ndarray:
        return padded(*_numbers(self.file(f"bandpass[{name}]"), (0, 1)).T)


def read_dataset(path: Path, channels: Sequence[str] = ()) -> CrossSpectra:
    """Of the B maps that `channels` names, or of all."""
    data = _DataSet(path, channels)
    approximation, order = data.text("like_approx", "gaussian").lower(), data.text("bin_window_in_order")
    unread = {
        "binned = F": not data.flag("binned", "T"),
        f"like_approx = {approximation}": approximation not in ("hl", "gaussian"),
        "a linear_correction": "linear_correction_fiducial_file" in data.keys,
        "windows that mix spectra": data.text("bin_window_out_order", order).split() != order.split(),
        "bins from use_min to use_max that are not among its nbins": not (
            len(data.bins) and data.bins[0] >= 1 and data.bins[-1] <= data.count("nbins")
        ),
    }
    if found := [what for what, is_there in unread.items() if is_there]:
        raise UserError(f"{path} has {found[0]}, which hpcsim does not read.")
    bandpowers, noise, fiducial = data.spectra("cl_hat"), None, None
    if data.flag("cl_hat_includes_noise"):
        bandpowers = bandpowers - data.spectra("cl_noise")
    if approximation == "hl":
        noise = data.spectra("cl_noise")
        fiducial = data.spectra("cl_fiducial") - noise * data.flag("cl_fiducial_includes_noise")
    return CrossSpectra(
        labels=tuple(data.maps),
        bands=tuple(map(data.band, data.maps)),
        bandpowers=bandpowers,
        windows=data.windows(),
        covariance=data.covariance(),
        noise=noise,
        fiducial=fiducial,
    )

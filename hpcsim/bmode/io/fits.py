"""HEALPix FITS files: reading users' maps and masks, and writing ours."""

import io
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import healpy as hp
import numpy as np
from astropy.io import fits

from hpcsim.engine.errors import UserError

MAX_NSIDE = 2048
_SPELLINGS = {
    "ORDERING": {"RING": "RING", "NESTED": "NESTED", "NEST": "NESTED"},
    "POLCCONV": {"COSMO": "COSMO", "HEALPIX": "COSMO", "IAU": "IAU"},
    "COORDSYS": {
        **dict.fromkeys(["G", "GAL", "GALACTIC"], "G"),
        **dict.fromkeys(["C", "Q", "CELESTIAL", "EQUATORIAL", "ICRS", "FK5"], "C"),
        **dict.fromkeys(["E", "ECLIPTIC"], "E"),
    },
}

_ALIASES = {
    "POLCCONV": r"POL.*CONV.*",
    "COORDSYS": r"COORDSYS|COORDS?|SKYCOORD|COORDTYP",
    "FWHM": r"FWHM|BEAMFWHM|BEAMSIZE",
    "FREQ": r"FREQ|FREQUENCY?",
    "BUNIT": r"BUNIT|UNITS?",
}


def standard(key: str, value: Any, source: object) -> str | None:
    """The one spelling of an ORDERING, POLCCONV or COORDSYS, or None where none is given."""
    text = str(value or "").strip().upper()
    if text and text != "UNKNOWN" and text not in _SPELLINGS[key]:
        raise UserError(f"{source}: {key} = {value!r} is unknown. Use one of {', '.join(_SPELLINGS[key])}.")
    return _SPELLINGS[key].get(text)


def _number_or_text(value: Any) -> Any:
    try:
        number = float(value)
    except ValueError:
        return value.strip()
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


@contextmanager
def _table(path: Path) -> Iterator[tuple[fits.BinTableHDU, fits.Header]]:
    """The first table of a file, and the primary header."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        with warnings.catch_warnings(action="ignore"), fits.open(path) as hdus:
            table = next((hdu for hdu in hdus if isinstance(hdu, fits.BinTableHDU)), None)
            if table is None:
                raise ValueError("it has no binary table")
            yield table, hdus[0].header
    except (OSError, ValueError, TypeError, EOFError, zlib.error, fits.VerifyError) as error:
        cause = str(error).split(". ")[0]
        raise UserError(
            f"{path} is truncated, or is no HEALPix FITS file ({cause}). Copy it again."
        ) from None


@dataclass(frozen=True)
class MapFile:
    """A HEALPix file, of which only the headers have been read."""

    path: Path
    cards: Sequence[tuple[str, Any]]  # of the primary header and the table's
    names: Sequence[str]
    units: Sequence[str]
    rows: int

    @classmethod
    def open(cls, path: Path) -> MapFile:
        with _table(path) as (table, primary):
            cards = [
                (key.upper(), value) for header in (primary, table.header) for key, value in header.items()
            ]
            names = [name.upper() for name in table.columns.names]
            units = [unit or "" for unit in table.columns.units]
            rows = table.header["NAXIS2"] * table.columns[-1].format.repeat
        file = cls(path, cards, names, units, rows)
        if file.nside > MAX_NSIDE:
            raise UserError(
                f"{path} has nside {file.nside}, and the limit is {MAX_NSIDE}. Resample it in harmonic space."
            )
        return file

    def _one(self, key: str, meaning: Callable[[Any], Any]) -> Any:
        """A card's one value, under any of its usual names and in either header, or None."""
        found = {
            meaning(value): f"{name} = {value!r}"
            for name, value in self.cards
            if re.fullmatch(_ALIASES.get(key, key), name) and value is not None and str(value).strip()
        }
        found.pop(None, None)
        if len(found) > 1:
            raise UserError(f"{self.path} has both {' and '.join(found.values())}. Remove the wrong card.")
        return next(iter(found), None)

    def card(self, key: str) -> Any:
        """In its standard spelling, or as a number where it is one."""
        return self._one(
            key, lambda v: standard(key, v, self.path) if key in _SPELLINGS else _number_or_text(v)
        )

    def text(self, key: str) -> str | None:
        return self._one(key, lambda value: f"{value:g}" if isinstance(value, float) else str(value).strip())

    @property
    def nside(self) -> int:
        nside, stated = round((self.rows / 12) ** 0.5), self.card("NSIDE")
        if "PIXEL" in self.names and isinstance(stated, int) and stated.bit_count() == 1:
            return stated
        if 12 * nside**2 != self.rows or nside.bit_count() != 1:
            raise UserError(
                f"{self.path} has {self.rows} pixels, which is no full HEALPix sky. A partial one needs a "
                "column PIXEL and the card NSIDE."
            )
        if stated not in (None, nside):
            raise UserError(
                f"{self.path} has NSIDE = {stated!r}, but the pixels of nside {nside}. Mend the header."
            )
        return nside

    @property
    def map_columns(self) -> list[int]:
        return [index for index, name in enumerate(self.names) if name != "PIXEL"]

    @property
    def is_unnamed(self) -> bool:
        return all(
            re.fullmatch(r"(COLUMN|COL|FIELD|UNKNOWN|MAP)_?\d+", self.names[i]) for i in self.map_columns
        )

    def _columns_of(self, letter: str) -> list[int]:
        """The columns with a plain name for this Stokes parameter, or else those whose name starts so."""
        plain, longer = (
            [
                i
                for i, name in enumerate(self.names)
                if re.fullmatch(f"(STOKES.?)?{letter}([-_ ]{rest})?", name)
            ]
            for rest in ("(STOKES|POLARI[SZ]ATION|POLAR|POL|MAP)", "(?!.*(RMS|ERR|VAR|COV|SIGMA|STD|HIT)).*")
        )
        return plain or longer

    def stokes_columns(self) -> list[int]:
        found = [self._columns_of(letter) for letter in "QU"]
        if several := next((columns for columns in found if len(columns) > 1), None):
            options = " and ".join(self.names[index] for index in several)
            raise UserError(f"{self.path} has both {options}. Give a file with one Q and one U.")
        if all(found):
            return [columns[0] for columns in found]
        if self.is_unnamed and len(self.map_columns) in (2, 3):
            return self.map_columns[-2:]
        raise UserError(f"{self.path} has no Q and U, only {', '.join(self.names)}. Give an IQU or QU file.")

    def _places(self, table: fits.BinTableHDU) -> np.ndarray | slice:
        if "PIXEL" not in self.names:
            return slice(None)
        places, size = table.data.field(self.names.index("PIXEL")).ravel().astype(int), 12 * self.nside**2
        places -= len(places) == size and places.min() == 1  # counted from 1
        if places.min() < 0 or places.max() >= size or np.bincount(places).max() > 1:
            raise UserError(
                f"{self.path} has a PIXEL that repeats or lies outside nside {self.nside}. Mend it."
            )
        return places

    def read(self, columns: Sequence[int], ordering: str) -> np.ndarray:
        """(column, pixel) in RING order and float64. A pixel that is BAD_DATA or left out is NaN."""
        maps, bad = np.full((len(columns), 12 * self.nside**2), np.nan), self.card("BAD_DATA")
        with _table(self.path) as (table, _):
            places = self._places(table)
            for values, column in zip(maps, columns, strict=True):
                values[places] = table.data.field(column).ravel()
        for values in maps:
            if isinstance(bad, int | float):
                values[(values == bad) | (values == np.float32(bad))] = np.nan
            if ordering == "NESTED":
                values[:] = hp.reorder(values, n2r=True)
        return maps


def encode_maps(columns: Mapping[str, np.ndarray], cards: Mapping[str, Any]) -> bytes:
    """A file of RING maps in µK_CMB and Galactic coordinates. NaN becomes UNSEEN."""
    table = fits.BinTableHDU.from_columns(
        [
            fits.Column(name, format="D", unit="uK_CMB", array=np.nan_to_num(values, nan=hp.UNSEEN))
            for name, values in columns.items()
        ]
    )
    pixels = len(table.data)
    table.header.update(PIXTYPE="HEALPIX", ORDERING="RING", COORDSYS="G", NSIDE=hp.npix2nside(pixels))
    table.header.update(FIRSTPIX=0, LASTPIX=pixels - 1, INDXSCHM="IMPLICIT", OBJECT="FULLSKY")
    table.header.update(cards)
    content = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(), table]).writeto(content)
    return content.getvalue()

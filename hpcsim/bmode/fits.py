"""HEALPix FITS files: reading users' maps and masks, and writing ours."""

import io
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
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


def standard(key: str, value: Any, source: object) -> str | None:
    """The one spelling of an ORDERING, POLCCONV or COORDSYS, or None where none is given."""
    text = str(value or "").strip().upper()
    if text and text != "UNKNOWN" and text not in _SPELLINGS[key]:
        raise UserError(f"{source}: {key} = {value!r} is unknown. Use one of {', '.join(_SPELLINGS[key])}.")
    return _SPELLINGS[key].get(text)


def refuse_gaps(source: object, maps: np.ndarray) -> None:
    if bad := np.count_nonzero(~((maps > 0.99 * hp.UNSEEN) & (maps < np.inf)).all(axis=0)):
        raise UserError(
            f"{source} has {bad} UNSEEN or NaN pixels, and partial skies are not supported yet. "
            "Give a full-sky map, and cut the Galaxy with the job's mask."
        )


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
    """A full-sky HEALPix file, of which only the headers have been read."""

    path: Path
    cards: Mapping[str, Any]
    names: Sequence[str]
    units: Sequence[str]
    nside: int

    @classmethod
    def open(cls, path: Path) -> "MapFile":
        with _table(path) as (table, primary):
            cards = {key: header[key] for header in (primary, table.header) for key in header if key}
            names = [name.upper() for name in table.columns.names]
            units = [
                unit or str(cards.get("BUNIT") or cards.get("UNITS") or "") for unit in table.columns.units
            ]
            pixels = cards["NAXIS2"] * table.columns[-1].format.repeat
        if str(cards.get("INDXSCHM")).upper() == "EXPLICIT" or "PIXEL" in names:
            raise UserError(f"{path} is a partial sky, which is not supported yet. Give a full-sky map.")
        nside = round((pixels / 12) ** 0.5)
        if 12 * nside**2 != pixels or nside.bit_count() != 1 or cards.get("NSIDE", nside) != nside:
            raise UserError(f"{path} has {pixels} pixels, which is no full HEALPix sky. Give a full-sky map.")
        if nside > MAX_NSIDE:
            raise UserError(
                f"{path} has nside {nside}, and the limit is {MAX_NSIDE}. Resample it in harmonic space."
            )
        return cls(path, cards, names, units, nside)

    def stokes_columns(self) -> list[int]:
        found = [
            [i for i, n in enumerate(self.names) if re.fullmatch(f"(STOKES.?)?{s}([-_ ].*)?", n)]
            for s in "QU"
        ]
        if all(found):
            return [columns[0] for columns in found]
        is_unnamed = all(re.fullmatch(r"(COLUMN|COL|FIELD|UNKNOWN|MAP)_?\d+", name) for name in self.names)
        if is_unnamed and len(self.names) in (2, 3):
            return [len(self.names) - 2, len(self.names) - 1]
        raise UserError(f"{self.path} has no Q and U, only {', '.join(self.names)}. Give an IQU or QU file.")

    def read(self, columns: Sequence[int], ordering: str) -> np.ndarray:
        """(column, pixel) in RING order and float64."""
        maps = np.empty((len(columns), 12 * self.nside**2))
        with _table(self.path) as (table, _):
            for values, column in zip(maps, columns, strict=True):
                stored = table.data.field(column)
                values.reshape(stored.shape)[:] = stored
        refuse_gaps(self.path, maps)
        if ordering == "NESTED":
            for values in maps:
                values[:] = hp.reorder(values, n2r=True)
        return maps


def read_mask(path: Path, nside: int, column: str | None = None) -> np.ndarray:
    """The pixels at this nside, in Galactic coordinates, of which the file keeps more than half."""
    file = MapFile.open(path)
    ordering = standard("ORDERING", file.cards.get("ORDERING"), path)
    if ordering is None:
        raise UserError(f"{path} has no ORDERING. Add RING or NESTED to its header.")
    if column and column.upper() not in file.names:
        raise UserError(f"mask.column = {column!r}, but {path} has only {', '.join(file.names)}.")
    columns = [file.names.index(column.upper())] if column else range(len(file.names))
    values = file.read(columns[:1], ordering)[0]
    if any(not np.array_equal(file.read([other], ordering)[0], values) for other in columns[1:]):
        raise UserError(f"{path} holds several masks. Set mask.column to one of {', '.join(file.names)}.")
    if values.min() < -1e-6 or values.max() > 1 + 1e-6:
        raise UserError(f"{path} runs from {values.min():g} to {values.max():g}. A mask runs from 0 to 1.")
    if (frame := standard("COORDSYS", file.cards.get("COORDSYS"), path) or "G") != "G":
        values = hp.Rotator(coord=[frame, "G"]).rotate_map_pixel(
            hp.ud_grade(values, min(file.nside, 4 * nside))
        )
    return hp.ud_grade(values, nside) > 0.5


def encode_maps(columns: Mapping[str, np.ndarray], cards: Mapping[str, Any]) -> bytes:
    """A file of RING maps in µK_CMB and Galactic coordinates."""
    table = fits.BinTableHDU.from_columns(
        [fits.Column(name, format="D", unit="uK_CMB", array=values) for name, values in columns.items()]
    )
    pixels = len(table.data)
    table.header.update(PIXTYPE="HEALPIX", ORDERING="RING", COORDSYS="G", NSIDE=hp.npix2nside(pixels))
    table.header.update(FIRSTPIX=0, LASTPIX=pixels - 1, INDXSCHM="IMPLICIT", OBJECT="FULLSKY")
    table.header.update(cards)
    content = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(), table]).writeto(content)
    return content.getvalue()

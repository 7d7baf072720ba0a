"""A survey from a user's masks, hit maps and observed maps, in any frame and at any resolution."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import healpy as hp
import numpy as np

from hpcsim.bmode.io.fits import MapFile
from hpcsim.bmode.io.gaps import unobserved
from hpcsim.bmode.sky.survey.footprint import HITS_NSIDE, LEAST_HITS, NSIDE, at_nside, neighbours
from hpcsim.bmode.transforms import directions
from hpcsim.engine.errors import UserError

# The power that turns a map into hits, by its column's unit or by a whole name that can mean nothing else.
_KELVIN = r"(n|u|mu|micro|m)?k(cmb|rj)?(arcmin|amin|rad)?"
_UNITS = {
    rf"hits?|counts?|s|1/{_KELVIN}2|{_KELVIN}-2(arcmin-2)?": 1,
    rf"{_KELVIN}2(arcmin2|sr)?": -1,
    _KELVIN: -2,
}
_NAMES = {
    r"N_?OBS|(N_?)?HITS?|IVAR|INV_?(VAR|COV)": 1,
    r"VAR(IANCE)?|(II|QQ|UU)_?(VAR|COV)": -1,
    r"RMS|SIGMA|STD": -2,
}
_QUANTITIES = {1: "hits", -1: "a variance", -2: "an rms"}
_TAPER = 0.1  # at a survey's edge, hits are less than this of their median, and a noise level never is


def shrunk(kept: np.ndarray) -> np.ndarray:
    """By a pixel, which is what a change of frame may move an edge by."""
    smaller = kept.copy()
    smaller[neighbours(hp.npix2nside(len(kept)), np.flatnonzero(~kept))[1]] = False
    return smaller


def in_frame(values: np.ndarray, frames: Sequence[str], nside: int) -> np.ndarray:
    """A map in the first frame, at the centres of the pixels of the second."""
    vectors = hp.Rotator(coord=[frames[1], frames[0]]).mat @ directions(nside).T
    return values[hp.vec2pix(hp.npix2nside(len(values)), *vectors)]


def _galactic(kept: np.ndarray, frame: str) -> np.ndarray:
    """The pixels at NSIDE that are wholly kept."""
    if frame != "G":
        kept = in_frame(shrunk(at_nside(kept, 2 * NSIDE)), (frame, "G"), 2 * NSIDE)
    return at_nside(kept, NSIDE)


def _open(path: Path, key: str, frame: str | None) -> tuple[MapFile, str, str]:
    """The file, with its ordering and its frame."""
    file = MapFile.open(path)
    if (ordering := file.card("ORDERING")) is None:
        raise UserError(f"{path} has no ORDERING. Add RING or NESTED to its header.")
    if len(frames := {frame, file.card("COORDSYS")} - {None}) > 1:
        raise UserError(
            f"{path} has COORDSYS = {file.card('COORDSYS')}, but {key}.coordsys is {frame}. Mend one."
        )
    return file, ordering, str(frames.pop()) if frames else "G"


def _columns(file: MapFile, key: str, column: str | None) -> list[int]:
    if column and column.upper() not in file.names:
        raise UserError(f"{key}.column = {column!r}, but {file.path} has only {', '.join(file.names)}.")
    return [file.names.index(column.upper())] if column else file.map_columns


def _one_map(file: MapFile, ordering: str, key: str, column: str | None) -> np.ndarray:
    """With zero where it is UNSEEN."""
    columns = _columns(file, key, column)
    maps = (np.where(abs(m) < -0.99 * hp.UNSEEN, m, 0) for c in columns for m in file.read([c], ordering))
    values = next(maps)
    if any(not np.array_equal(other, values) for other in maps):
        raise UserError(
            f"{file.path} holds several maps. Set {key}.column to one of {', '.join(file.names)}."
        )
    return values


def read_mask(path: Path, column: str | None = None, frame: str | None = None) -> tuple[np.ndarray, str]:
    """Values from 0 to 1, and their frame."""
    file, ordering, frame = _open(path, "mask", frame)
    values = _one_map(file, ordering, "mask", column)
    if values.min() < -1e-6 or values.max() > 1 + 1e-6:
        raise UserError(f"{path} runs from {values.min():g} to {values.max():g}. A mask runs from 0 to 1.")
    return values, frame


def kept_by_mask(path: Path, column: str | None, frame: str | None) -> np.ndarray:
    values, frame = read_mask(path, column, frame)
    return _galactic(values > 0.5, frame)


def kept_by_map(path: Path, frame: str | None) -> np.ndarray:
    """Where a map of Q and U is observed."""
    file, ordering, frame = _open(path, "mask", frame)
    return _galactic(~unobserved(file.read(file.stokes_columns(), ordering)), frame)


def _tapers(values: np.ndarray) -> bool:
    seen = values > 0
    rim = seen & ~shrunk(seen)
    return bool(rim.any() and np.median(values[rim]) < _TAPER * np.median(values[seen]))


def power_to_hits(path: Path, column: str | None, stated: int | None) -> int:
    """1 for hits, -1 for a variance and -2 for an rms. The job's keys, or else the name, must agree with the unit.

    With none of them it must fall to nothing at the survey's edge, as only hits do.
    """
    file, ordering, _ = _open(path, "noise", None)
    index = _columns(file, "noise", column)[0]
    name, unit = file.names[index], file.units[index] or file.text("BUNIT") or ""
    spelt = unicodedata.normalize("NFKC", unit).lower().translate(str.maketrans("\u03bc\u2212", "u-"))
    spelt = re.sub(r"[^\w/-]|_|-(?=[a-z])", "", spelt)
    by_unit = [power for form, power in _UNITS.items() if re.fullmatch(form, spelt)]
    by_name = [power for form, power in _NAMES.items() if re.fullmatch(form, name)]
    if len(found := {*by_unit, *([stated] if stated else by_name)}) > 1:
        raise UserError(
            f"{path} has {name} in {unit}, which is {_QUANTITIES[by_unit[0]]}, but "
            f"{'the job' if stated else 'that name'} says {_QUANTITIES[stated or by_name[0]]}. Mend the header, "
            "or set noise.is_variance or noise.is_rms to agree with it."
        )
    if stated or found == {1}:
        return found.pop()
    values = _one_map(file, ordering, "noise", column)
    if len(np.unique(values[values > 0])) <= 1 or _tapers(values) != bool(found):
        return min(found, default=1)
    raise UserError(
        f"{path} leaves in doubt what its column {name} holds. Set noise.is_variance to false for hits or inverse "
        "variances, or to true for variances; or set noise.is_rms to true."
    )


def power_of_format_2(path: Path, column: str | None) -> int:
    """What runs that record no power were made with."""
    file = MapFile.open(path)
    name = file.names[_columns(file, "noise", column)[0]]
    if re.search("INV|IVAR|HIT|OBS|WEIGHT", name):
        return 1
    return -1 if re.search("VAR|COV", name) else -2 if re.search("RMS|SIGMA|STD|DEPTH", name) else 1


def read_hits(
    path: Path,
    column: str | None,
    frame: str | None,
    *,
    is_variance: bool | None = None,
    sky_fraction: float | None,
    power: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The pixels with enough hits, and the hits as `Survey` has them.

    Spread evenly over `sky_fraction`, or else over the observed sky, they would be 1. A `power` is taken
    unchecked, in place of `power_to_hits`.
    """
    from scipy.spatial import KDTree

    file, ordering, frame = _open(path, "noise", frame)
    values = _one_map(file, ordering, "noise", column)
    if values.min() < 0 or not values.any():
        raise UserError(f"{path} runs from {values.min():g} to {values.max():g}. Give hits or variances.")
    power = power or power_to_hits(path, column, {True: -1, False: 1, None: None}[is_variance])
    hits = np.power(values, float(power), out=np.zeros_like(values), where=values > 0)
    hits *= (sky_fraction or np.mean(hits > 0)) / hits.mean()
    # The median of the weight, since a few very deep pixels would set its mean.
    kept = hits > LEAST_HITS * np.quantile(hits, 0.5, weights=hits, method="inverted_cdf")
    count, variance = (hp.ud_grade(m, HITS_NSIDE) for m in (kept * 1.0, kept / np.where(kept, hits, 1)))
    vectors, seen = directions(HITS_NSIDE), count > 0
    everywhere = (count[seen] / variance[seen])[KDTree(vectors[seen]).query(vectors)[1]]
    turned = everywhere if frame == "G" else hp.Rotator(coord=[frame, "G"]).rotate_map_pixel(everywhere)
    return _galactic(kept, frame), turned.astype(np.float32)

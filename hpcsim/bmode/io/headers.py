"""Which channel a user's file is, and how to read it, from its header and its row of a manifest."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.io.fits import MapFile, standard
from hpcsim.bmode.io.units import CHOICES, Unit, parse_unit
from hpcsim.engine.errors import UserError

_GHZ = {"": 1, "ghz": 1, "mhz": 1e-3, "hz": 1e-9}
_ARCMIN = {"": [1, 60], "arcmin": [1], "'": [1], "deg": [60]}  # a bare FWHM may be in either unit
_NOMINAL = 0.15  # how far a band's name may lie from its frequency, as 30 does from 28.4


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How to read one channel's Q and U. None is what nobody stated."""

    unit: Unit
    polcconv: str | None = None
    coordsys: str | None = None
    band_limit: int | None = None


@dataclass(frozen=True)
class Header:
    file: MapFile
    channel: int
    split: str
    ordering: str
    conventions: Conventions
    assumptions: list[str]


def resolve_unit(source: object, in_header: str, given: str | None = None) -> Unit:
    header, stated = parse_unit(in_header), parse_unit(given or "")
    if header and stated and (header.scale != stated.scale or not stated.base.startswith(header.base)):
        raise UserError(
            f"{source} has the unit {in_header!r}, but {given!r} is stated for it. Mend one of them."
        )
    unit, text = (stated, given) if given else (header, in_header)
    if unit is None or unit.base == "uK":
        problem = "has no unit" if not text else f"has the unknown unit {text!r}"
        problem = f"has the unit {text!r}, which could be CMB or RJ" if unit else problem
        raise UserError(f"{source} {problem}. Give {CHOICES}, in TUNITn, or as unit in a manifest or a call.")
    return unit


def band_limit_of(source: object, declared: object) -> int | None:
    if declared in (None, ""):
        return None
    if not (found := re.fullmatch(r"(\d+)(\.0*)?", str(declared))):
        raise UserError(
            f"{source}: the band limit {declared!r} is no multipole. Give the highest that the map holds."
        )
    return int(found[1])


def _agreed(file: MapFile, key: str, header: object, given: object) -> None:
    if header is not None and given is not None and header != given:
        raise UserError(f"{file.path} has {key} = {header}, but the manifest says {given}. Mend one of them.")


def _convention(file: MapFile, row: Mapping[str, str], key: str) -> str | None:
    given = standard(key, row.get(key.lower()), file.path)
    _agreed(file, key, file.card(key), given)
    return file.card(key) or given


def _unit(file: MapFile, given: str | None, assumptions: list[str]) -> Unit:
    general = file.text("BUNIT") or ""
    texts = {file.units[column] or general for column in file.stokes_columns()}
    units = {resolve_unit(file.path, text, given) for text in texts}
    if len(units) > 1:
        raise UserError(f"{file.path} has different units for Q and U. Give them one.")
    unit, other = units.pop(), parse_unit(general)
    if other and (other.scale != unit.scale or not unit.base.startswith(other.base)):
        raise UserError(f"{file.path} has the units {general!r} and {min(texts)!r}. Remove the wrong card.")
    assumptions += [
        f"The manifest's unit stands for the unknown {t!r}" for t in texts if t and not parse_unit(t)
    ]
    return unit


def _ghz(text: object) -> float:
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?)\s*(ghz|mhz|hz|)", str(text).strip().lower())
    return float(found[1]) * _GHZ[found[2]] if found else np.nan


def _match(
    file: MapFile,
    row: Mapping[str, str],
    instrument: Instrument,
    dropped: Collection[str],
    assumptions: list[str],
) -> int:
    """The one channel that the file's header and its manifest row allow."""
    labels, ghz = [label.casefold() for label in instrument.labels], instrument.frequency_ghz
    own_names = labels != [f"{value:g}" for value in ghz]
    clues: list[set[int]] = []
    for name, is_card in ((row.get("channel"), False), (file.text("CHANNEL"), True)):
        if name is None:
            continue
        if name.casefold() in map(str.casefold, dropped):
            raise UserError(f"{file.path} is the channel {name}, which the run drops. Leave it out.")
        if name.casefold() in labels:
            clues.append({labels.index(name.casefold())})
        elif is_card and (clues or not own_names):
            assumptions.append("CHANNEL is set aside, since it is none of the run's labels")
        else:
            raise UserError(
                f"{file.path}: the channel {name!r} is none of {', '.join(instrument.labels)}. "
                "Leave it out, or name its channel in a manifest."
            )
    for text, is_card in ((row.get("frequency_ghz"), False), (file.card("FREQ"), True)):
        if text is None:
            continue
        if exact := set(np.flatnonzero(np.isclose(ghz, _ghz(text), rtol=1e-3)).tolist()):
            clues.append(exact)
        elif is_card and clues and not abs(_ghz(text) / ghz[min(clues[0])] - 1) > _NOMINAL:
            assumptions.append("FREQ is taken as the mere name of a band, since the channel is given")
        else:
            raise UserError(
                f"{file.path} has the frequency {text!r}, but the run's are "
                f"{', '.join(f'{value:g}' for value in np.unique(ghz))} GHz. Leave it out, or if that is only "
                "its band's name, give its channel in a manifest."
            )
    if not clues:
        raise UserError(f"{file.path} has no FREQ. Add it in GHz, or give its channel in a manifest.")
    channels = set.intersection(*clues)
    if len(channels) != 1:
        options = " or ".join(instrument.labels[channel] for channel in sorted(set.union(*clues)))
        raise UserError(
            f"{file.path} could be the channel {options}. Make FREQ, CHANNEL and the manifest name one."
        )
    return channels.pop()


def _check_beam(file: MapFile, own_arcmin: float) -> None:
    if (fwhm := file.card("FWHM")) is None:
        return
    found = re.fullmatch(r"(\d*\.?\d+)\s*(arcmin|'|deg|)[a-z]*", str(fwhm).lower())
    arcmin = float(found[1]) * np.array(_ARCMIN[found[2]]) if found else np.nan
    if not np.isclose(arcmin, own_arcmin, rtol=0.05).any():
        beam = f"at its channel's own beam of {own_arcmin:g} arcmin" if own_arcmin else "with no beam"
        raise UserError(f"{file.path} has FWHM = {fwhm}. Give the map {beam}.")


def read_header(
    path: Path, row: Mapping[str, str], instrument: Instrument, dropped: Collection[str]
) -> Header:
    """`dropped` are the labels of the channels that the job leaves out."""
    file, assumptions = MapFile.open(path), list[str]()
    unit = _unit(file, row.get("unit"), assumptions)
    channel, ordering = (
        _match(file, row, instrument, dropped, assumptions),
        _convention(file, row, "ORDERING"),
    )
    if ordering is None:
        raise UserError(f"{path} has no ORDERING. Give RING or NESTED, in its header or a manifest.")
    _check_beam(file, instrument.fwhm_arcmin[channel])
    in_header, given = (band_limit_of(path, value) for value in (file.card("BANDLIM"), row.get("lmax")))
    _agreed(file, "BANDLIM", in_header, given)
    if file.is_unnamed or len(file.map_columns) > 3:
        q, u = (file.names[column] for column in file.stokes_columns())
        assumptions.append(f"Q and U are the columns {q} and {u}, and no other column is used")
    conventions = Conventions(
        unit=unit,
        polcconv=_convention(file, row, "POLCCONV"),
        coordsys=_convention(file, row, "COORDSYS"),
        band_limit=given if in_header is None else in_header,
    )
    _agreed(file, "SPLIT", file.text("SPLIT"), row.get("split"))
    return Header(
        file, channel, row.get("split") or file.text("SPLIT") or "", ordering, conventions, assumptions
    )

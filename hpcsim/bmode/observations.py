"""From a user's Q/U maps, one a channel, to B harmonics in µK_CMB with no beam."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import healpy as hp
import numpy as np

from hpcsim.bmode.fits import MapFile, refuse_gaps, standard
from hpcsim.bmode.harmonics import LMIN, count_modes, from_complex, per_mode, to_complex
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.manifest import read_manifest
from hpcsim.bmode.transforms import b_modes, highest_multipole
from hpcsim.bmode.units import CHOICES, Unit, parse_unit
from hpcsim.bmode.windows import gaussian_beam, pixel_window
from hpcsim.engine.errors import UserError

MIN_NSIDE = 256  # below this, the E modes of a sharp-beam sky alias into B
_GHZ = {"": 1, "ghz": 1, "mhz": 1e-3, "hz": 1e-9}
_ARCMIN = {"": [1, 60], "arcmin": [1], "'": [1], "deg": [60]}  # a bare FWHM may be in either unit


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How to read one channel's Q and U."""

    unit: Unit
    polcconv: str = "COSMO"
    coordsys: str = "G"
    band_limit: int | None = None


def resolve_unit(source: object, in_header: str, given: str | None = None) -> Unit:
    header, stated = parse_unit(in_header), parse_unit(given or "")
    if header and stated and (header.scale != stated.scale or not stated.base.startswith(header.base)):
        raise UserError(
            f"{source} has the unit {in_header!r}, but the manifest says {given!r}. Mend one of them."
        )
    unit, text = (stated, given) if given else (header, in_header)
    if unit is None or unit.base == "uK":
        problem = "has no unit" if not text else f"has the unknown unit {text!r}"
        problem = f"has the unit {text!r}, which could be CMB or RJ" if unit else problem
        raise UserError(f"{source} {problem}. Give {CHOICES}, in TUNITn or a manifest's column unit.")
    return unit


def check_resolution(source: object, nside: int, lmax: int, band_limit: int | None) -> int:
    """The multipole up to which a map must be analysed."""
    needed = max(MIN_NSIDE, 1 << (4 * lmax - 1).bit_length())
    if nside >= needed:
        return lmax
    if band_limit is None:
        raise UserError(
            f"{source} has nside {nside}, where E modes alias into B. Give nside {needed} or more. If it was made "
            "from harmonics up to some multipole, declare that as BANDLIM or in a manifest's column lmax."
        )
    if not lmax <= band_limit <= highest_multipole(nside):
        raise UserError(
            f"{source} is band-limited at {band_limit}, but the run needs multipoles up to {lmax}, and nside "
            f"{nside} resolves them up to {highest_multipole(nside)}. Make it again within these limits."
        )
    return band_limit


def channel_harmonics(
    source: object,
    stokes: np.ndarray,
    conventions: Conventions,
    instrument: Instrument,
    channel: int,
    lmax: int,
) -> np.ndarray:
    """From RING Q and U (2, pixel), at the channel's beam and with their own pixel window."""
    nside = hp.npix2nside(stokes.shape[1])
    limit = check_resolution(source, nside, lmax, conventions.band_limit)
    if not stokes.any(axis=1).all():
        raise UserError(f"{source} has a Q or U that is zero everywhere. Give a polarization map.")
    alm = b_modes(stokes * [[1], [-1]] if conventions.polcconv == "IAU" else stokes, limit)[
        : count_modes(lmax)
    ]
    if conventions.coordsys != "G":
        alm = from_complex(hp.Rotator(coord=[conventions.coordsys, "G"]).rotate_alm(to_complex(alm)), lmax)
    window = gaussian_beam(instrument.fwhm_arcmin[channel], lmax) * pixel_window(nside, lmax)
    scale = conventions.unit.scale * instrument.uk_cmb_per(conventions.unit.base, channel)
    return alm * scale / per_mode(window[LMIN:])


def _agreed(file: MapFile, row: Mapping[str, str], key: str) -> str | None:
    header, given = (
        standard(key, file.cards.get(key), file.path),
        standard(key, row.get(key.lower()), file.path),
    )
    if header and given and header != given:
        raise UserError(f"{file.path} has {key} = {header}, but the manifest says {given}. Mend one of them.")
    return header or given


def _channels_at(file: MapFile, text: object, instrument: Instrument) -> set[int]:
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?)\s*(ghz|mhz|hz|)", str(text).strip().lower())
    ghz = float(found[1]) * _GHZ[found[2]] if found else np.nan
    channels = set(np.flatnonzero(np.isclose(instrument.frequency_ghz, ghz, rtol=1e-3)).tolist())
    if not channels:
        known = ", ".join(f"{value:g}" for value in np.unique(instrument.frequency_ghz))
        raise UserError(
            f"{file.path} has the frequency {text!r}, but the run's are {known} GHz. Leave it out."
        )
    return channels


def _match(file: MapFile, row: Mapping[str, str], instrument: Instrument) -> int:
    """The one channel that the file's header and its manifest row allow."""
    labels = [label.casefold() for label in instrument.labels]
    if "channel" in row and row["channel"].casefold() not in labels:
        raise UserError(
            f"{file.path}: the channel {row['channel']!r} is none of {', '.join(instrument.labels)}."
        )
    names = (row.get("channel", "").casefold(), str(file.cards.get("CHANNEL")).strip().casefold())
    clues = [{labels.index(name)} for name in names if name in labels]
    frequencies = (file.cards.get("FREQ"), row.get("frequency_ghz"))
    clues += [_channels_at(file, text, instrument) for text in frequencies if text]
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
    if (fwhm := file.cards.get("FWHM")) in (None, ""):
        return
    found = re.fullmatch(r"(\d*\.?\d+)\s*(arcmin|'|deg|)[a-z]*", str(fwhm).strip().lower())
    arcmin = float(found[1]) * np.array(_ARCMIN[found[2]]) if found else np.nan
    if not np.isclose(arcmin, own_arcmin, rtol=0.05).any():
        raise UserError(
            f"{file.path} has FWHM = {fwhm}. Give the map at its channel's own beam of {own_arcmin:g} arcmin."
        )


def _band_limit(source: object, declared: object) -> int | None:
    if declared in (None, ""):
        return None
    if not (found := re.fullmatch(r"(\d+)(\.0*)?", str(declared))):
        raise UserError(
            f"{source}: the band limit {declared!r} is no multipole. Give the highest that the map holds."
        )
    return int(found[1])


@dataclass(frozen=True)
class _Source:
    file: MapFile
    channel: int
    ordering: str
    conventions: Conventions


def _examine(path: Path, row: Mapping[str, str], instrument: Instrument, lmax: int) -> _Source:
    file = MapFile.open(path)
    units = {resolve_unit(path, file.units[column], row.get("unit")) for column in file.stokes_columns()}
    if len(units) > 1:
        raise UserError(f"{path} has different units for Q and U. Give them one.")
    channel, ordering = _match(file, row, instrument), _agreed(file, row, "ORDERING")
    if ordering is None:
        raise UserError(f"{path} has no ORDERING. Give RING or NESTED, in its header or a manifest.")
    _check_beam(file, instrument.fwhm_arcmin[channel])
    conventions = Conventions(
        unit=units.pop(),
        polcconv=_agreed(file, row, "POLCCONV") or "COSMO",
        coordsys=_agreed(file, row, "COORDSYS") or "G",
        band_limit=_band_limit(path, row.get("lmax") or file.cards.get("BANDLIM")),
    )
    check_resolution(path, file.nside, lmax, conventions.band_limit)
    return _Source(file, channel, ordering, conventions)


def read_channels(
    files: Sequence[Path], instrument: Instrument, lmax: int, manifest: Path | None = None
) -> tuple[np.ndarray, list[Path]]:
    """Harmonics (channel, mode), and each channel's file. Every header is checked before any map is read."""
    rows = read_manifest(manifest) if manifest else {}
    given = {path.resolve() for path in files}
    if (unused := sorted(rows.keys() - given)) and (unlisted := sorted(given - rows.keys())):
        raise UserError(
            f"{manifest} lists {unused[0]}, which was not given, and not {unlisted[0]}, which was. "
            "Its paths are relative to it: mend them."
        )
    sources: dict[int, _Source] = {}
    for path in files or rows:
        source = _examine(path, rows.get(path.resolve(), {}), instrument, lmax)
        if other := sources.get(source.channel):
            label = instrument.labels[source.channel]
            raise UserError(
                f"{other.file.path} and {path} are both the channel {label}. Give one file for each."
            )
        sources[source.channel] = source
    if missing := [label for channel, label in enumerate(instrument.labels) if channel not in sources]:
        raise UserError(
            f"No file is given for the channels {', '.join(missing)}. Add them, or train with instrument.drop."
        )
    alm = [
        channel_harmonics(
            s.file.path, s.file.read(s.file.stokes_columns(), s.ordering), s.conventions, instrument, c, lmax
        )
        for c, s in sorted(sources.items())
    ]
    return np.array(alm), [sources[channel].file.path for channel in range(len(instrument))]


def read_arrays(
    maps: Mapping[str | float, np.ndarray],
    instrument: Instrument,
    lmax: int,
    *,
    unit: str,
    band_limit: int | None,
) -> np.ndarray:
    """Harmonics (channel, mode), from QU or IQU arrays by channel label: RING, Galactic and COSMO."""
    if not isinstance(maps, Mapping):
        raise UserError(f"Give the maps as a dict by channel label: {', '.join(instrument.labels)}.")
    named = {key if isinstance(key, str) else f"{key:g}": values for key, values in maps.items()}
    if len(named) != len(maps) or set(named) != set(instrument.labels):
        raise UserError(
            f"The maps are for {', '.join(map(str, maps))}. Give one for each of {', '.join(instrument.labels)}."
        )
    conventions = Conventions(
        unit=resolve_unit("The call", unit), band_limit=_band_limit("The call", band_limit)
    )
    alm = []
    for channel, label in enumerate(instrument.labels):
        source = f"maps[{label!r}]"
        stokes: np.ndarray = np.ma.asarray(named[label], float).filled(np.nan)
        if stokes.ndim != 2 or len(stokes) not in (2, 3) or not hp.isnpixok(stokes.shape[1]):
            raise UserError(
                f"{source} has the shape {stokes.shape}. Give Q and U, or I, Q and U, as HEALPix maps."
            )
        refuse_gaps(source, stokes[-2:])
        alm.append(channel_harmonics(source, stokes[-2:], conventions, instrument, channel, lmax))
    return np.array(alm)

"""From a user's Q/U maps, one a channel, to E and B harmonics in µK_CMB with no beam."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import healpy as hp
import numpy as np

from hpcsim.bmode.harmonics import LMIN, count_modes, from_complex, per_mode, to_complex
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.io.fits import standard
from hpcsim.bmode.io.gaps import refuse_gaps
from hpcsim.bmode.io.headers import Conventions, Header, band_limit_of, read_header, resolve_unit
from hpcsim.bmode.io.manifest import read_manifest
from hpcsim.bmode.transforms import e_and_b_modes, highest_multipole
from hpcsim.bmode.windows import gaussian_beam, pixel_window
from hpcsim.engine.errors import UserError

MIN_NSIDE = 256  # below this, the E modes of a sharp-beam sky alias into B


def check_resolution(source: object, nside: int, lmax: int, band_limit: int | None, is_template: bool) -> int:
    """The multipole up to which a map must be analysed."""
    if is_template and band_limit is None:
        band_limit = lmax
    needed = max(MIN_NSIDE, 1 << (4 * lmax - 1).bit_length())
    if nside >= needed and (band_limit is None or band_limit >= lmax):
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


@dataclass(frozen=True)
class ChannelMap:
    """`read` gives RING Q and U (2, pixel), at the channel's beam and with their own pixel window."""

    source: object
    read: Callable[[], np.ndarray]
    conventions: Conventions
    remarks: Sequence[str] = ()

    def assumptions(self) -> Iterator[str]:
        yield from self.remarks
        if self.conventions.polcconv is None:
            yield "U follows the COSMO convention, since none is stated"
        if self.conventions.coordsys is None:
            yield "The coordinates are Galactic, since none are stated"
        if limit := self.conventions.band_limit:
            yield f"No multipole above {limit} is in the map, as declared"


@dataclass(frozen=True)
class Observation:
    """A map for each channel of an instrument. They are read one at a time, when first needed."""

    maps: Sequence[ChannelMap]
    instrument: Instrument
    lmax: int
    is_template: bool = False  # a foreground alone: no noise, beam or pixel window, and aliasing does no harm

    @property
    def sources(self) -> list[str]:
        return [str(one.source) for one in self.maps]

    @property
    def frames(self) -> list[str]:
        return [one.conventions.coordsys or "G" for one in self.maps]

    @cached_property
    def e_and_b(self) -> np.ndarray:
        """(channel, 2, mode) in Galactic coordinates."""
        return np.array([self._harmonics(channel, 1) for channel in range(len(self.maps))])

    def with_u_flipped(self) -> np.ndarray:
        return np.array([self._harmonics(channel, -1) for channel in range(len(self.maps))])

    def _harmonics(self, channel: int, sign: int) -> np.ndarray:
        one, lmax = self.maps[channel], self.lmax
        stokes, unit = one.read(), one.conventions.unit
        nside = hp.npix2nside(stokes.shape[1])
        limit = check_resolution(one.source, nside, lmax, one.conventions.band_limit, self.is_template)
        refuse_gaps(one.source, stokes, has_noise=not self.is_template)
        if (one.conventions.polcconv == "IAU") == (sign == 1):
            stokes = stokes * [[1], [-1]]
        alm = e_and_b_modes(stokes, limit)[:, : count_modes(lmax)]
        if self.frames[channel] != "G":
            rotator = hp.Rotator(coord=[self.frames[channel], "G"])
            alm = from_complex(np.array([rotator.rotate_alm(part) for part in to_complex(alm)]), lmax)
        window = gaussian_beam(self.instrument.fwhm_arcmin[channel], lmax) * pixel_window(nside, lmax)
        alm *= unit.scale * self.instrument.uk_cmb_per(unit.base, channel)
        return alm if self.is_template else alm / per_mode(window[LMIN:])

    @property
    def assumptions(self) -> list[str]:
        """Each once, with the channels that it concerns."""
        channels: dict[str, list[str]] = {}
        for label, one in zip(self.instrument.labels, self.maps, strict=True):
            for text in one.assumptions():
                channels.setdefault(text, []).append(label)
        return [
            f"{text} ({'every map' if len(labels) == len(self.maps) else 'channels: ' + ', '.join(labels)})."
            for text, labels in channels.items()
        ]


def read_channels(
    files: Sequence[Path],
    instrument: Instrument,
    lmax: int,
    manifest: Path | None = None,
    *,
    dropped: Collection[str] = (),
    is_template: bool = False,
) -> Observation:
    """Every header is checked before any map is read."""
    if is_template:
        instrument = replace(instrument, fwhm_arcmin=np.zeros(len(instrument)))
    rows = read_manifest(manifest) if manifest else {}
    given = {path.resolve() for path in files}
    if (unused := sorted(rows.keys() - given)) and (unlisted := sorted(given - rows.keys())):
        raise UserError(
            f"{manifest} lists {unused[0]}, which was not given, and not {unlisted[0]}, which was. "
            "Its paths are relative to it: mend them."
        )
    headers: dict[int, Header] = {}
    for path in files or rows:
        header = read_header(path, rows.get(path.resolve(), {}), instrument, dropped)
        check_resolution(path, header.file.nside, lmax, header.conventions.band_limit, is_template)
        if other := headers.get(header.channel):
            label = instrument.labels[header.channel]
            raise UserError(
                f"{other.file.path} and {path} are both the channel {label}. Give one file for each."
            )
        headers[header.channel] = header
    if missing := [label for channel, label in enumerate(instrument.labels) if channel not in headers]:
        raise UserError(
            f"No file is given for the channels {', '.join(missing)}. Add them, or train with instrument.drop."
        )
    left = [
        f"The manifest's rows for {', '.join(p.name for p in unused)} are not used, since those files are not given"
    ]
    maps = [
        ChannelMap(
            h.file.path,
            partial(h.file.read, h.file.stokes_columns(), h.ordering),
            h.conventions,
            h.assumptions + left * bool(files and unused),
        )
        for _, h in sorted(headers.items())
    ]
    return Observation(maps, instrument, lmax, is_template)


def _stokes_of(source: str, values: np.ndarray) -> np.ndarray:
    stokes: np.ndarray = np.ma.asarray(values, float).filled(np.nan)
    if stokes.ndim != 2 or len(stokes) not in (2, 3) or not hp.isnpixok(stokes.shape[1]):
        raise UserError(
            f"{source} has the shape {stokes.shape}. Give Q and U, or I, Q and U, as HEALPix maps."
        )
    return stokes[-2:]


def read_arrays(
    maps: Mapping[str | float, np.ndarray],
    instrument: Instrument,
    lmax: int,
    *,
    unit: str,
    band_limit: int | None = None,
    polcconv: str | None = None,
    coordsys: str | None = None,
) -> Observation:
    """From QU or IQU arrays in RING order, by channel label."""
    if not isinstance(maps, Mapping):
        raise UserError(f"Give the maps as a dict by channel label: {', '.join(instrument.labels)}.")
    named = {key if isinstance(key, str) else f"{key:g}": values for key, values in maps.items()}
    if len(named) != len(maps) or set(named) != set(instrument.labels):
        raise UserError(
            f"The maps are for {', '.join(map(str, maps))}. Give one for each of {', '.join(instrument.labels)}."
        )
    conventions = Conventions(
        unit=resolve_unit("The call", unit),
        band_limit=band_limit_of("The call", band_limit),
        polcconv=standard("POLCCONV", polcconv, "The call"),
        coordsys=standard("COORDSYS", coordsys, "The call"),
    )
    sources = {f"maps[{label!r}]": named[label] for label in instrument.labels}
    channels = [
        ChannelMap(name, partial(_stokes_of, name, values), conventions) for name, values in sources.items()
    ]
    return Observation(channels, instrument, lmax)

"""From a user's Q/U maps, one for each channel and split, to E and B harmonics in µK_CMB with no beam."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import healpy as hp
import numpy as np
from scipy.linalg import helmert

from hpcsim.bmode.harmonics import LMIN, Modes, per_mode
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.instrument.windows import pixel_window
from hpcsim.bmode.io import windowing
from hpcsim.bmode.io.fits import standard
from hpcsim.bmode.io.gaps import gaps_in
from hpcsim.bmode.io.headers import Conventions, Header, band_limit_of, read_header, resolve_unit
from hpcsim.bmode.io.manifest import read_manifest
from hpcsim.bmode.io.units import Unit
from hpcsim.bmode.sky.survey.coverage import ObservedAlm, WholeSky
from hpcsim.bmode.transforms import highest_multipole
from hpcsim.engine.errors import RetrainError, UserError

MIN_NSIDE = 256  # below this, the E modes of a sharp-beam sky alias into B
MAX_SPLITS = 16


def check_resolution(
    source: object, nside: int, coverage: WholeSky, band_limit: int | None, is_template: bool
) -> int:
    """The multipole up to which a map must be analysed."""
    lmax = coverage.scales.lmax
    if is_template and band_limit is None:
        band_limit = lmax
    needed = MIN_NSIDE * (1 + (lmax > 128))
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
    if coverage.is_cut and nside < windowing.MIN_CUT_NSIDE:
        raise UserError(
            f"{source} has nside {nside}, on which a footprint's edge turns E into B. "
            f"Make it again at nside {windowing.MIN_CUT_NSIDE} or more."
        )
    return band_limit


@dataclass(frozen=True)
class ChannelMap:
    """`read` gives RING Q and U (2, pixel), at the channel's beam and with their own pixel window."""

    source: object
    read: Callable[[], np.ndarray]
    conventions: Conventions
    remarks: Sequence[str] = ()

    @property
    def frame(self) -> str:
        return self.conventions.coordsys or "G"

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
    """For each channel of an instrument, a map of each split. They are read one at a time, when first needed."""

    maps: Sequence[Sequence[ChannelMap]]
    instrument: Instrument
    coverage: WholeSky
    is_template: bool = False  # a foreground alone: no noise, beam or pixel window, and aliasing does no harm
    needs_plain: bool = True  # or else the pure harmonics stand in

    @property
    def sources(self) -> list[str]:
        return [" and ".join(str(one.source) for one in splits) for splits in self.maps]

    @property
    def frames(self) -> list[str]:
        return [splits[0].frame for splits in self.maps]

    @cached_property
    def _splits(self) -> np.ndarray:
        """(plain and pure, split, channel, E and B, mode)."""
        gaps: dict[object, str] = {}
        found = [[self._harmonics(c, one, gaps) for one in splits] for c, splits in enumerate(self.maps)]
        if gaps:
            raise self._refusal(gaps)
        return np.transpose(found, (2, 1, 0, 3, 4))

    @property
    def plain(self) -> np.ndarray:
        """(channel, E and B, mode) in Galactic coordinates: the mean of the splits."""
        return self._splits[0].mean(axis=0)

    @property
    def pure(self) -> np.ndarray:
        return self.splits.mean(axis=0)

    @property
    def splits(self) -> np.ndarray:
        """Pure, (split, channel, E and B, mode)."""
        return self._splits[1]

    @cached_property
    def seen(self) -> ObservedAlm:
        """As a batch of one sky. Each null sets a split against the mean of those before it."""
        count = len(self.maps[0])
        fields = [
            self.plain,
            self.pure,
            *[np.tensordot(helmert(count) / count**0.5, self.splits, 1)] * (count > 1),
        ]
        return ObservedAlm(*(Modes(alm[None, ..., 1, :], alm[None, ..., 0, :]) for alm in fields))

    def _refusal(self, gaps: Mapping[object, str]) -> UserError:
        (source, cause), *others = gaps.items()
        more = f", and {len(others)} more maps have gaps" * bool(others)
        problem = f"{source} has {cause}{more}. That is unobserved sky"
        if self.is_template:
            return UserError(f"{problem}. A template needs the whole sky.")
        problem += (
            ", inside the footprint that the run was trained for. Check the frame, and do not fill the gaps."
        )
        if not isinstance(source, Path):
            return UserError(f"{problem} Train for their footprint, with it as mask.file.")
        files = json.dumps([str(Path(str(file)).absolute()) for file in gaps], ensure_ascii=False)
        return RetrainError(f"{problem} To train for their footprint", f"mask.maps={files}")

    def _harmonics(self, channel: int, one: ChannelMap, gaps: dict[object, str]) -> np.ndarray:
        """It adds to `gaps`, and is empty once that is not."""
        stokes, unit, lmax = one.read(), one.conventions.unit, self.coverage.scales.lmax
        nside = hp.npix2nside(stokes.shape[1])
        limit = check_resolution(
            one.source, nside, self.coverage, one.conventions.band_limit, self.is_template
        )
        used = windowing.used_pixels(self.coverage, nside, one.frame)
        if cause := gaps_in(one.source, stokes, used, has_noise=not self.is_template):
            gaps[one.source] = cause
        if gaps:
            return np.empty(0)
        if one.conventions.polcconv == "IAU":
            stokes = stokes * [[1], [-1]]
        alm = windowing.harmonics(stokes, self.coverage, one.frame, limit, plain=self.needs_plain)
        alm = alm * (unit.scale * self.instrument.uk_cmb_per(unit.base, channel))
        window = self.instrument.beams(lmax)[channel] * pixel_window(nside, lmax)[LMIN:]
        return alm if self.is_template else alm / per_mode(window)

    @property
    def assumptions(self) -> list[str]:
        """Each once, with the channels that it concerns."""
        channels: dict[str, list[str]] = {}
        for label, splits in zip(self.instrument.labels, self.maps, strict=True):
            for text in dict.fromkeys(text for one in splits for text in one.assumptions()):
                channels.setdefault(text, []).append(label)
        return [
            f"{text} ({'every map' if len(labels) == len(self.maps) else 'channels: ' + ', '.join(labels)})."
            for text, labels in channels.items()
        ]


def _check_splits(headers: Collection[tuple[int, str]], instrument: Instrument) -> list[str]:
    """Their names, once every channel has each. `headers` are each file's channel and split."""
    channels, splits = {channel for channel, _ in headers}, sorted({split for _, split in headers})
    if missing := [label for channel, label in enumerate(instrument.labels) if channel not in channels]:
        raise UserError(
            f"There are too few channels: no map is given for the channels {', '.join(missing)}. "
            "Add them, or train with instrument.drop."
        )
    if lacking := [(c, split) for c in sorted(channels) for split in splits if (c, split) not in headers]:
        channel, split = lacking[0]
        problem = (
            f"Channel {instrument.labels[channel]} lacks the split {split!r}"
            if split
            else "Some files have no split"
        )
        raise UserError(
            f"{problem}. Give every channel the same splits, which share no data, and no map of their sum."
        )
    if "" in splits[:-1] or len(splits) > MAX_SPLITS:
        raise UserError(f"Give up to {MAX_SPLITS} splits, each with a name, and no map of their sum.")
    return splits


def read_channels(
    files: Sequence[Path],
    instrument: Instrument,
    coverage: WholeSky,
    manifest: Path | None = None,
    *,
    dropped: Collection[str] = (),
    is_template: bool = False,
) -> Observation:
    """Every header is checked before any map is read."""
    if is_template:
        instrument = instrument.without_beams()
    rows = read_manifest(manifest) if manifest else {}
    given = {path.resolve() for path in files}
    if (unused := sorted(rows.keys() - given)) and (unlisted := sorted(given - rows.keys())):
        raise UserError(
            f"{manifest} lists {unused[0]}, which was not given, and not {unlisted[0]}, which was. "
            "Its paths are relative to it: mend them."
        )
    headers: dict[tuple[int, str], Header] = {}
    for path in files or rows:
        header = read_header(path, rows.get(path.resolve(), {}), instrument, dropped)
        if other := headers.get(key := (header.channel, header.split.casefold())):
            raise UserError(
                f"{other.file.path} and {path} are both the channel {instrument.labels[header.channel]}. "
                "Give one file for each, or name their splits in a manifest's column split."
            )
        headers[key] = header
    splits = _check_splits(headers, instrument)
    for h in headers.values():
        check_resolution(h.file.path, h.file.nside, coverage, h.conventions.band_limit, is_template)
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
    by_channel = [maps[start : start + len(splits)] for start in range(0, len(maps), len(splits))]
    return Observation(by_channel, instrument, coverage, is_template)


def _unit_of(source: str, values: np.ndarray, given: str | None) -> Unit:
    """Arrays from astropy or pysm3 have a unit of their own, which must agree with any that is given."""
    own = {str(getattr(row, "unit", "")) for row in values} if np.iterable(values) else set()
    if len(own) > 1:
        raise UserError(f"{source} has the units {' and '.join(map(repr, sorted(own)))}. Give Q and U one.")
    return resolve_unit(source, "".join(own), given)


def _stokes_of(source: str, values: np.ndarray) -> np.ndarray:
    bare = [getattr(row, "value", row) for row in values] if isinstance(values, list | tuple) else values
    stokes: np.ndarray = np.ma.asarray(getattr(bare, "value", bare), float).filled(np.nan)
    if stokes.ndim != 2 or len(stokes) not in (2, 3) or not hp.isnpixok(stokes.shape[1]):
        raise UserError(
            f"{source} has the shape {stokes.shape}. Give Q and U, or I, Q and U, as HEALPix maps."
        )
    return stokes[-2:]


def read_arrays(
    maps: Mapping[str | float, np.ndarray],
    instrument: Instrument,
    coverage: WholeSky,
    *,
    unit: str | None = None,
    band_limit: int | None = None,
    polcconv: str | None = None,
    coordsys: str | None = None,
) -> Observation:
    """From QU or IQU arrays in RING order, by channel label. Each may have a first axis of splits."""
    if not isinstance(maps, Mapping):
        raise UserError(f"Give the maps as a dict by channel label: {', '.join(instrument.labels)}.")
    named = {key if isinstance(key, str) else f"{key:g}": values for key, values in maps.items()}
    if (
        strays := [key for key in named if key not in instrument.labels]
        or list(named)[: len(maps) - len(named)]
    ):
        raise UserError(
            f"The map {strays[0]} is for no channel, or for one that has two. Give one for each of "
            f"{', '.join(instrument.labels)}."
        )
    conventions = partial(
        Conventions,
        band_limit=band_limit_of("The call", band_limit),
        polcconv=standard("POLCCONV", polcconv, "The call"),
        coordsys=standard("COORDSYS", coordsys, "The call"),
    )

    def splits_of(label: str) -> Iterator[ChannelMap]:
        values, name = named[label], f"maps[{label!r}]"
        is_split = np.iterable(values) and len(values) and np.ndim(values[0]) == 2
        splits = {f"{name}[{n}]": split for n, split in enumerate(values)} if is_split else {name: values}
        for key, one in splits.items():
            yield ChannelMap(key, partial(_stokes_of, key, one), conventions(unit=_unit_of(key, one, unit)))

    channels = [list(splits_of(label)) if label in named else [] for label in instrument.labels]
    _check_splits([(c, f"{n}") for c, splits in enumerate(channels) for n in range(len(splits))], instrument)
    return Observation(channels, instrument, coverage)

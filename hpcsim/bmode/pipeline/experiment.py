"""The keys that describe an experiment: its channels, footprint and noise, and what is not known of them."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from hpcsim.bmode.instrument import Instrument, mission, read_instrument
from hpcsim.bmode.instrument.tables import MISSIONS, named_files
from hpcsim.bmode.pipeline.cases import Lower
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.survey.footprint import MIN_SKY_FRACTION
from hpcsim.bmode.sky.systematics import Systematics
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import InputFile, Settings

EVERY_CHANNEL = "all"


def _mission(name: str) -> str:
    if name not in MISSIONS:
        raise ValueError(f"it should be one of {', '.join(MISSIONS)}; give your own table as instrument.file")
    return name


Frame = Annotated[
    Literal["G", "C", "E"], BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
]
ByChannel = BeforeValidator(lambda value: {EVERY_CHANNEL: value} if isinstance(value, str) else value)
Label = Annotated[str, BeforeValidator(lambda value: f"{value:g}" if type(value) in (int, float) else value)]


class InstrumentSettings(Settings):
    name: Annotated[str, Lower, AfterValidator(_mission)] | None = None
    """A built-in instrument: `echo`, `litebird`, `pico` or `so-sat`. With neither `name` nor `file`, it is `echo`."""
    file: InputFile | None = None
    """Your own table of channels, in place of `name`."""
    drop: list[Label] = []
    """The labels of channels to leave out."""
    ignore: list[str] = []
    """Columns of the table that are to have no effect on the simulations."""
    bandpass: bool = False
    """Integrate over top-hat bands that are flat in intensity. ECHO's table has no bandwidths."""
    copies: dict[str, InputFile] = {}
    """Filled in by hpcsim: the run's copies of the bands and beams that the table names."""
    _stored: dict[str, list[float]] = PrivateAttr(default={})  # the channels that a stored run was made with
    _is_as_sampled: bool = PrivateAttr(default=False)

    def as_sampled(self) -> Self:
        """For a stored run that was made with its bands and beams just as their files have them."""
        settings = self.model_copy()
        settings._is_as_sampled = True
        return settings

    def read(self) -> Instrument:
        if self.file:
            return read_instrument(self.file.path, self.named_paths, as_sampled=self._is_as_sampled)
        return mission(self.name or "echo")

    def as_stored(self, channels: dict[str, list[float]]) -> Self:
        settings = self.model_copy()
        settings._stored = channels
        return settings

    @property
    def stored(self) -> dict[str, list[float]]:
        return self._stored

    @model_validator(mode="after")
    def _one_table(self) -> Self:
        if self.name and self.file:
            raise ValueError("give name or file, not both")
        copies = {}
        with suppress(UserError):  # a table's faults are told when it is read in full
            for name in named_files(self.file.path) if self.file else ():
                key, path = self._key(name), self.file.path.parent / Path(name).expanduser()  # type: ignore[union-attr]
                if key in self.copies or path.is_file():
                    copies[key] = self.copies.get(key) or InputFile.of(path)
        self.copies.clear()
        self.copies.update(copies)
        return self

    def _key(self, name: str) -> str:
        """With the table's checksum, since another table may mean other files by the same names."""
        return f"{self.file and self.file.checksum[:8]} {name}"

    @property
    def named_paths(self) -> dict[str, Path]:
        return {key.partition(" ")[2]: file.path for key, file in self.copies.items()}


class MaskSettings(Settings):
    sky_fraction: float = Field(default=1.0, ge=MIN_SKY_FRACTION, le=1)
    """The share of the sky that a cut in Galactic latitude keeps."""
    file: InputFile | None = None
    """A HEALPix mask, in place of `sky_fraction`. Pixels above 0.5 are kept."""
    column: str | None = None
    """The mask's column, if the file holds several."""
    coordsys: Frame | None = None
    """The mask's frame, if its header has none: Galactic, equatorial (C) or ecliptic."""
    maps: list[InputFile] = []
    """Q/U maps whose unobserved pixels are cut too."""

    @model_validator(mode="after")
    def _one_mask(self) -> Self:
        if self.file and self.sky_fraction < 1:
            raise ValueError("give sky_fraction or file, not both")
        return self


@cache
def _power(file: InputFile, column: str | None, stated: int | None, of_format_2: bool) -> int:
    from hpcsim.bmode.io.survey import power_of_format_2, power_to_hits

    if of_format_2:
        return stated or power_of_format_2(file.path, column)
    return power_to_hits(file.path, column, stated)


class NoiseSettings(Settings):
    hits: Annotated[dict[str, InputFile], ByChannel] = {}
    """A map of hits or of variance, or a table of them by channel label. Only its pattern counts."""
    column: str | None = None
    """The map's column, if the file holds several."""
    coordsys: Frame | None = None
    """The map's frame, if its header has none."""
    is_variance: bool | None = None
    """Whether the map is a variance, or else hits. Needed unless [the file says so](cut-skies.md#hits)."""
    is_rms: bool = False
    """Whether the map is the root of a variance, such as a depth."""
    sky_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of the sky to which the table's depths refer. By default, the observed sky, or 0.1 for `so-sat`."""
    splits: int = Field(default=1, ge=1, le=16)
    """The number of splits of each channel. With 2 or more, `robust` learns to measure the noise from their
    differences, and refuses fewer."""
    _is_of_format_2: bool = PrivateAttr(default=False)

    @model_validator(mode="after")
    def _one_meaning(self) -> Self:
        if self.is_variance and self.is_rms:
            raise ValueError("set is_variance or is_rms, not both")
        return self

    def of_format_2(self) -> Self:
        """For a stored run whose hit maps mean what format 2 took them for."""
        settings = self.model_copy()
        settings._is_of_format_2 = True
        return settings

    def powers(self, *, of_format_2: bool = False) -> dict[InputFile, int]:
        """What turns each map into hits."""
        stated = -2 if self.is_rms else {True: -1, False: 1, None: None}[self.is_variance]
        is_old = of_format_2 or self._is_of_format_2
        return {file: _power(file, self.column, stated, is_old) for file in self.hits.values()}


class Errors(Settings):
    """What is not known of the instrument. `robust` learns from skies with such errors, so a change retrains it."""

    noise: float = Field(default=0.3, ge=0, le=0.7)
    """The largest share by which a channel's noise amplitude differs from the table's."""
    ell_knee: float = Field(default=30.0, ge=0, le=200)
    """The highest knee of any 1/f noise beyond the table's."""
    alpha_knee: Annotated[list[Annotated[float, Field(ge=0.5, le=4)]], AfterValidator(sorted)] = Field(
        default=[1.0, 3.0], min_length=2, max_length=2
    )
    """The range of that noise's slope, as [low, high]."""
    gain: float = Field(default=0.005, ge=0, le=0.03)
    """The rms error of each channel's gain, as a share."""
    common_gain: float = Field(default=0.01, ge=0, le=0.1)
    """The rms error of a gain that all channels share."""
    angle_deg: float = Field(default=0.1, ge=0, le=2)
    """The rms error of each channel's polarization angle."""
    common_angle_deg: float = Field(default=0.5, ge=0, le=3)
    """The rms error of an angle that all channels share."""

    @property
    def calibration(self) -> Calibration:
        return Calibration(
            gain_rms=self.gain,
            common_gain_rms=self.common_gain,
            angle_rms_deg=self.angle_deg,
            common_angle_rms_deg=self.common_angle_deg,
        )

    @property
    def flaws(self) -> Systematics:
        low, high = self.alpha_knee
        return Systematics(
            is_family=True,
            depth_error=self.noise,
            ell_knee=self.ell_knee,
            alpha_knee=(low, high),
            calibration=self.calibration,
        )

"""The keys of a 21-cm job. The defaults are the paper's experiment with the robust estimator."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from hpcsim.engine.job import InputFile, Job, Settings, Storage
from hpcsim.engine.parts import Parts, part_names, refuse_unused
from hpcsim.global21.curves import free_ranges
from hpcsim.global21.foreground import FiveTerm, LogPolynomial
from hpcsim.global21.io.spectrum import Columns, FrequencyUnit
from hpcsim.global21.signal import SIGNALS

LOWEST_MHZ, HIGHEST_MHZ = 1.0, 1400.0
MAX_CHANNELS = 32768

INSTRUMENTS = ("perfect", "simple", "moderate", "simple-varying", "moderate-varying", "measured")
SIGNAL_NAMES = (*SIGNALS, "free-form", "table")
FOREGROUNDS, NOISES = ("log-polynomial", "five-term"), ("radiometer", "uniform")


def _part_or(*built_in: str) -> AfterValidator:
    def check(name: str, info: ValidationInfo) -> str:
        if name not in (*built_in, *part_names(info)):
            raise ValueError(f"it should be one of {', '.join(built_in)}, or have a section [parts.{name}]")
        return name

    return AfterValidator(check)


def _ordered(ends: list[float]) -> list[float]:
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError("a range is [low, high], with low below high")
    return ends


Range = Annotated[list[float], AfterValidator(_ordered)]


def _check_ranges(
    section: str, ranges: dict[str, list[float]], known: list[str], positive: tuple[str, ...]
) -> None:
    for name, (low, _) in ranges.items():
        if name not in known:
            raise ValueError(
                f"{section}.ranges.{name} is no parameter of this model. Choose from: {', '.join(known)}"
            )
        if (name in positive and low <= 0) or (name == "J_ref" and low < 0):
            raise ValueError(f"{section}.ranges.{name} starts at {low:g}. Start it above zero")


class Channels(Settings):
    """An even grid of frequencies, or else the channels of a file."""

    first_mhz: float = Field(default=20.0, ge=LOWEST_MHZ)
    """The centre of the first channel."""
    last_mhz: float = Field(default=160.0, le=HIGHEST_MHZ)
    """The centre of the last channel."""
    count: int = Field(default=1024, ge=2, le=MAX_CHANNELS)
    """The number of channels."""
    unused: list[int] = []
    """Channels to leave out, counted from 0."""
    file: InputFile | None = None
    """A spectrum whose channels and weights replace the grid."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.first_mhz >= self.last_mhz:
            raise ValueError(f"first_mhz = {self.first_mhz:g} must lie below last_mhz = {self.last_mhz:g}")
        if strays := [index for index in self.unused if not 0 <= index < self.count]:
            raise ValueError(f"unused holds {strays[0]}, but the channels are 0 to {self.count - 1}")
        return self


class SignalSettings(Settings):
    model: Annotated[str, _part_or(*SIGNAL_NAMES)] = "tanh"
    """`tanh`, `flattened-gaussian`, `gaussian`, `free-form`, `table`, or a part of yours."""
    ranges: dict[str, Range] = {}
    """Flat priors in place of the model's own, as `NAME = [low, high]`."""
    knots: int = Field(default=7, ge=1, le=16)
    """The number of knots of `free-form`."""
    file: InputFile | None = None
    """The curves of `table`: a column `frequency` or `z`, and a column for each curve."""
    unit: Literal["K", "mK"] | None = None
    """The unit of those curves, if the header has none."""

    @model_validator(mode="after")
    def _a_table_has_its_file(self) -> Self:
        if self.file and self.model != "table":
            raise ValueError('file is for model = "table". Set that, or remove it')
        return self

    @property
    def names(self) -> list[str]:
        """Of a built-in model's parameters."""
        others = {"free-form": list(free_ranges(self.knots)), "table": ["curve", "scale"]}
        return others.get(self.model) or list(SIGNALS[self.model].ranges)


class ForegroundSettings(Settings):
    model: Annotated[str, _part_or(*FOREGROUNDS)] = "log-polynomial"
    """`log-polynomial`, `five-term`, or a part of yours."""
    order: int = Field(default=3, ge=0, le=100)
    """The highest power in `log-polynomial`."""
    ranges: dict[str, Range] = {}
    """Ranges in place of the model's own, as `NAME = [low, high]`. Those of `log-polynomial` are the paper's,
    and ±0.001 from `a4` on."""

    def build(self) -> LogPolynomial | FiveTerm:
        return LogPolynomial(self.order) if self.model == "log-polynomial" else FiveTerm()


class InstrumentSettings(Settings):
    cases: list[Annotated[str, _part_or(*INSTRUMENTS)]] = Field(default=["perfect"], min_length=1)
    """The antennas, each with its own network: any of `perfect`, `simple`, `moderate`, `simple-varying`,
    `moderate-varying`, `measured` and parts of yours."""
    variation: float = Field(default=0.05, gt=0, le=0.05)
    """The share by which each parameter of a varying antenna may differ. Beyond 5%, the reflection can exceed 1."""
    reflection_file: InputFile | None = None
    """The reflection coefficient of `measured`: a Touchstone file (`.s1p`), or a table. Its columns are
    `frequency`, `real` and `imag` (in this order if there is no header), or `frequency` and `magnitude`,
    which may be in `[dB]`."""
    reflection_unit: FrequencyUnit = "Hz"
    """The unit of that table's frequencies, if the header has none."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.cases)) < len(self.cases):
            raise ValueError("cases names an instrument twice. Name each once")
        if ("measured" in self.cases) != (self.reflection_file is not None):
            raise ValueError('reflection_file and the case "measured" go together. Give both or neither')
        return self


class NoiseSettings(Settings):
    model: Annotated[str, _part_or(*NOISES)] = "radiometer"
    """`radiometer`, `uniform` (the same in every channel, with a free level), or a part of yours."""
    hours: float = Field(default=1000.0, gt=0)
    """The observing time of `radiometer`."""
    level_mk: Range = [10.0, 50.0]
    """The range of the rms of `uniform`, as [low, high]."""

    @model_validator(mode="after")
    def _positive(self) -> Self:
        if self.level_mk[0] <= 0:
            raise ValueError(f"level_mk starts at {self.level_mk[0]:g}. Start it above zero")
        return self


class Simulation(Settings):
    realizations: int = Field(default=30000, ge=20, le=100_000_000)
    """The number of spectra for each instrument, for training and validation together."""
    storage: Storage = "seeds"
    """`maps` stores every spectrum, and `seeds` only its parameters."""


class Evaluation(Settings):
    realizations: int = Field(default=3000, ge=1, le=1_000_000)
    """The number of fresh test spectra for each instrument."""
    verdicts: int = Field(default=60, ge=0)
    """How many of them also get the verdict of `apply`, with a flaw, with and without their signal."""
    other_hours: list[Annotated[float, Field(gt=0)]] = []
    """Further observing times at which to test the paper's recipe."""
    starts: int = Field(default=48, ge=1, le=1024)
    """The number of least-squares fits that start from the network's mixture, for each test spectrum."""
    particles: int = Field(default=384, ge=32, le=8192)
    """The number of the sampler's particles, for each test spectrum."""
    moves: int = Field(default=8, ge=1)
    """How often each particle moves in a stage of the sampler."""


class Training(Settings):
    max_epochs: int = Field(default=30, ge=1)
    """Passes through the training spectra."""
    batch_size: int = Field(default=256, ge=1)
    """Samples in one step of training, over all ranks."""
    learning_rate: float = Field(default=4e-3, gt=0)
    """The optimiser's learning rate, or its peak for the robust network."""
    validation_share: float = Field(default=0.05, gt=0, le=0.5)
    """The share of the spectra that is kept for validation."""
    width: int = Field(default=128, ge=1, le=16384)
    """Neurons in each hidden layer of the robust network."""
    layers: int = Field(default=3, ge=1, le=1000)
    """The number of those layers."""
    components: int = Field(default=6, ge=1, le=1000)
    """The number of Gaussians in its mixture."""


class SpectralJob(Job):
    """What jobs of single spectra and of drift scans share."""

    parts: Parts = {}
    channels: Channels = Channels()
    columns: Columns = Columns()
    signal: SignalSettings = SignalSettings()

    @property
    def models_named(self) -> list[str]:
        return [self.signal.model]

    @model_validator(mode="after")
    def _the_signal_fits_its_use(self) -> Self:
        if taken := {*SIGNAL_NAMES, *FOREGROUNDS, *NOISES, *INSTRUMENTS} & set(self.parts):
            raise ValueError(f"parts.{taken.pop()} has a built-in part's name. Give it another")
        refuse_unused(
            self.parts, self.models_named, "signal.model, foreground.model, noise.model or instrument.cases"
        )
        own, built_in = _with_ranges(self.parts, self.signal.model), SIGNALS.get(self.signal.model)
        names = list(own.ranges) if own else self.signal.names
        _check_ranges("signal", self.signal.ranges, names, built_in.divisors if built_in else ())
        return self


def _with_ranges(parts: Parts, name: str) -> Any:
    """The user's part of this name, or None."""
    if (part := parts.get(name)) and not part.ranges:
        raise ValueError(f"the part {part.code or part.folder} should be a class with an attribute ranges")
    return part


class Global21Job(SpectralJob):
    recipe: Literal["robust", "paper"] = "robust"
    """The estimator. `paper` needs the `tanh` signal and radiometer noise, and cannot be applied to your spectra."""
    foreground: ForegroundSettings = ForegroundSettings()
    instrument: InstrumentSettings = InstrumentSettings()
    noise: NoiseSettings = NoiseSettings()
    simulation: Simulation = Simulation()
    evaluation: Evaluation = Evaluation()
    training: Training = Training()

    @property
    def models_named(self) -> list[str]:
        return [self.signal.model, self.foreground.model, self.noise.model, *self.instrument.cases]

    @model_validator(mode="after")
    def _parts_fit_their_uses(self) -> Self:
        foreground = _with_ranges(self.parts, self.foreground.model)
        _check_ranges(
            "foreground",
            self.foreground.ranges,
            list((foreground or self.foreground.build()).ranges),
            ("T0",),
        )
        if (noise := self.parts.get(self.noise.model)) and [p.low > 0 for p in noise.parameters] not in (
            [],
            [True],
        ):
            raise ValueError("a noise may have one parameter, its level, whose range starts above zero")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.recipe == "paper" and (self.signal.model, self.noise.model) != ("tanh", "radiometer"):
            raise ValueError('recipe = "paper" needs the tanh signal and radiometer noise. Use "robust"')
        if self.recipe == "robust" and self.evaluation.other_hours:
            raise ValueError("evaluation.other_hours is for the paper's recipe. Set noise.hours instead")
        return self

"""The keys of a B-mode job. docs/jobs.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from hpcsim.bmode.instrument import MISSIONS
from hpcsim.bmode.sky import pysm
from hpcsim.bmode.sky.footprint import MIN_SKY_FRACTION
from hpcsim.bmode.sky.foregrounds import MAX_DRAWS
from hpcsim.bmode.theory import R_MAX
from hpcsim.bmode.transforms import highest_multipole
from hpcsim.bmode.windows import gaussian_beam
from hpcsim.engine.job import InputFile, Job, Settings, Storage
from hpcsim.engine.parts import Parts, part_names, refuse_unused

MIN_BEAM = 1e-4  # at lmax; float32 maps lose what a wider beam leaves
MAX_REALIZATIONS = 100_000_000


def _sum_of(*built_in: str) -> AfterValidator:
    """A foreground is one name, or several joined by +."""

    def check(text: str, info: ValidationInfo) -> str:
        names = _distinct([name.strip() for name in text.split("+")])
        for name in set(names) - {*built_in, *part_names(info)}:
            try:
                pysm.components(name)
            except ValueError as error:
                raise ValueError(
                    f"{error}. A foreground of your own needs a section [parts.{name}]"
                ) from None
        return "+".join(names)

    return AfterValidator(check)


def _distinct(values: list) -> list:
    if len(set(values)) < len(values):
        raise ValueError("it should name each only once")
    return values


def _mission(name: str) -> str:
    if name not in MISSIONS:
        raise ValueError(f"it should be one of {', '.join(MISSIONS)}; give your own table as instrument.file")
    return name


Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Distinct = AfterValidator(_distinct)
OneSky = Annotated[str, Lower, _sum_of("synthetic")]
TrainingSky = Annotated[str, Lower, _sum_of("synthetic", "random")]
Label = Annotated[str, BeforeValidator(lambda value: f"{value:g}" if type(value) in (int, float) else value)]


class Cosmology(Settings):
    """Planck 2018, by CAMB's names."""

    H0: float = Field(default=67.66, ge=40, le=100)
    ombh2: float = Field(default=0.02242, ge=0.01, le=0.04)
    omch2: float = Field(default=0.11933, ge=0.05, le=0.3)
    tau: float = Field(default=0.0561, ge=0.02, le=0.2)
    mnu: float = Field(default=0.06, ge=0, le=1)
    As: float = Field(default=2.105e-9, ge=1e-9, le=5e-9)
    ns: float = Field(default=0.9665, ge=0.8, le=1.2)


class Sky(Settings):
    nside: Literal[8, 16, 32, 64] = 16
    lmax: int = Field(default=47, ge=16)
    beam_fwhm_deg: float = Field(default=9.0, ge=0)
    lensing: float = Field(default=1.0, ge=0.01, le=10)
    pysm_nside: Literal[64, 128, 256, 512, 1024, 2048] | None = None

    @model_validator(mode="after")
    def _maps_hold_every_multipole(self) -> Self:
        if self.lmax > (limit := highest_multipole(self.nside)):
            raise ValueError(
                f"lmax = {self.lmax} is more than nside {self.nside} resolves: the limit is {limit}"
            )
        if gaussian_beam(60 * self.beam_fwhm_deg, self.lmax)[-1] < MIN_BEAM:
            raise ValueError(
                f"beam_fwhm_deg = {self.beam_fwhm_deg} erases lmax = {self.lmax}: lower one of them"
            )
        return self


class InstrumentSettings(Settings):
    name: Annotated[str, Lower, AfterValidator(_mission)] | None = None
    file: InputFile | None = None
    drop: list[Label] = []
    ignore: list[str] = []
    bandpass: bool = False
    _stored: dict[str, list[float]] = PrivateAttr(default={})  # the channels that a stored run was made with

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
        return self


class MaskSettings(Settings):
    sky_fraction: float = Field(default=1.0, ge=MIN_SKY_FRACTION, le=1)
    file: InputFile | None = None
    column: str | None = None

    @model_validator(mode="after")
    def _one_mask(self) -> Self:
        if self.file and self.sky_fraction < 1:
            raise ValueError("give sky_fraction or file, not both")
        return self


class Simulation(Settings):
    realizations: int = Field(default=20_000, ge=20, le=MAX_REALIZATIONS)
    storage: Storage = "maps"
    foreground: TrainingSky = "random"
    realizations_per_galaxy: int = Field(default=25, ge=1)
    r_prior: Literal["mixed", "paper"] = "mixed"
    noise_scatter: float = Field(default=0.1, ge=0, le=0.5)
    noise: str = "white"
    effects: Annotated[list[str], Distinct] = []
    e_modes: bool = False

    @model_validator(mode="after")
    def _maps_hold_b_alone(self) -> Self:
        if self.storage == "maps" and (self.effects or self.e_modes):
            raise ValueError('stored maps are plain sums of B: for effects or e_modes, set storage = "seeds"')
        return self


class Stress(Settings):
    """A further test case, at each of the evaluation's values of r."""

    foreground: OneSky
    draws: int = Field(default=1, ge=1, le=MAX_DRAWS)
    lensing: float = Field(default=1.0, gt=0, le=10)  # times the training value

    @property
    def label(self) -> str:
        draws = f" ({self.draws} draws)" if self.draws > 1 else ""
        return self.foreground + draws + (f" (lensing x{self.lensing:g})" if self.lensing != 1 else "")


class Evaluation(Settings):
    realizations: int = Field(default=200, ge=2, le=1_000_000)
    foregrounds: Annotated[list[OneSky], Distinct] = Field(default=["synthetic"], min_length=1, max_length=16)
    r: Annotated[list[Annotated[float, Field(ge=0, le=R_MAX)]], Distinct] = Field(
        default=[0.01, 0.005, 0.001, 0.0], min_length=1, max_length=16
    )
    calibration: int = Field(default=0, ge=0, le=1_000_000)
    stress: Annotated[list[Stress], Distinct] = []

    @model_validator(mode="after")
    def _cases_differ(self) -> Self:
        if same := [case.label for case in self.stress if case.label in self.foregrounds]:
            raise ValueError(f"the stress case {same[0]} is in foregrounds already: give it draws or lensing")
        return self


class Ilc(Settings):
    """The paper's pixel ILC is always made. These are scored beside it."""

    methods: Annotated[list[Literal["pixel", "harmonic", "constrained", "needlet"]], Distinct] = []
    needlet_bias: float = Field(default=0.05, ge=0.001, le=0.2)


class PaperTraining(Settings):
    learning_rate: float = Field(default=0.00065, gt=0, le=1)
    batch_size: int = Field(default=4096, ge=1)
    patience: int = Field(default=10, ge=1)


class RobustTraining(Settings):
    learning_rate: float = Field(default=0.002, gt=0, le=1)
    batch_size: int = Field(default=512, ge=1)
    epochs: int = Field(default=28, ge=1)
    width: int = Field(default=128, ge=8, le=4096)
    weight_decay: float = Field(default=0.6, ge=0, le=10)


class Training(Settings):
    estimators: Annotated[list[Literal["robust", "paper"]], Distinct] = Field(
        default=["robust", "paper"], min_length=1
    )
    seed: int = Field(default=0, ge=0)
    max_epochs: int = Field(default=1500, ge=1)
    paper: PaperTraining = PaperTraining()
    robust: RobustTraining = RobustTraining()


class BModeJob(Job):
    parts: Parts = {}
    cosmology: Cosmology = Cosmology()
    sky: Sky = Sky()
    instrument: InstrumentSettings = InstrumentSettings()
    mask: MaskSettings = MaskSettings()
    simulation: Simulation = Simulation()
    evaluation: Evaluation = Evaluation()
    ilc: Ilc = Ilc()
    training: Training = Training()

    @property
    def has_robust(self) -> bool:
        return "robust" in self.training.estimators

    @property
    def trains_on_a_family(self) -> bool:
        names = self.simulation.foreground.split("+")
        return any(name == "random" or (name in self.parts and self.parts[name].code) for name in names)

    @model_validator(mode="after")
    def _parts_and_their_uses_agree(self) -> Self:
        simulation, evaluation = self.simulation, self.evaluation
        if taken := {"random", "synthetic", "white"} & set(self.parts):
            raise ValueError(f"parts.{taken.pop()} has a built-in part's name. Give it another")
        others = [
            name
            for name in (simulation.noise, *simulation.effects)
            if name != "white" or name in simulation.effects
        ]
        if unknown := [name for name in others if name not in self.parts]:
            raise ValueError(
                f"simulation names the noise or effect {unknown[0]!r}. Give it a section [parts.{unknown[0]}]"
            )
        skies = [
            simulation.foreground,
            *evaluation.foregrounds,
            *(case.foreground for case in evaluation.stress),
        ]
        refuse_unused(
            self.parts,
            [*"+".join(skies).split("+"), *others],
            "a foreground, simulation.noise or simulation.effects",
        )
        return self

    @model_validator(mode="after")
    def _robust_sees_many_skies(self) -> Self:
        if self.has_robust and not self.trains_on_a_family:
            raise ValueError(
                f"robust would learn simulation.foreground = {self.simulation.foreground!r} by heart: "
                'set that to "random" or a class of your own, or training.estimators to ["paper"]'
            )
        return self

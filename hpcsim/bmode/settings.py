"""The keys of a B-mode job. docs/jobs.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from hpcsim.bmode import pysm
from hpcsim.bmode.instrument import MISSIONS
from hpcsim.bmode.mask import MIN_SKY_FRACTION
from hpcsim.bmode.theory import R_MAX
from hpcsim.bmode.transforms import highest_multipole
from hpcsim.bmode.windows import gaussian_beam
from hpcsim.engine.job import InputFile, Job, Settings, Storage

MIN_BEAM = 1e-4  # at lmax; float32 maps lose what a wider beam leaves
MAX_REALIZATIONS = 100_000_000


def _one_sky(name: str) -> str:
    if name != "synthetic":
        pysm.components(name)
    return name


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
OneSky = Annotated[str, Lower, AfterValidator(_one_sky)]
TrainingSky = Annotated[str, Lower, AfterValidator(lambda name: name if name == "random" else _one_sky(name))]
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


class Stress(Settings):
    """A further test case, at each of the evaluation's values of r."""

    foreground: OneSky
    draws: int = Field(default=1, ge=1, le=200)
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

    @model_validator(mode="after")
    def _robust_sees_many_skies(self) -> Self:
        if self.has_robust and self.simulation.foreground != "random":
            raise ValueError(
                f"robust would learn simulation.foreground = {self.simulation.foreground!r} by heart: "
                'set that to "random", or training.estimators to ["paper"]'
            )
        return self

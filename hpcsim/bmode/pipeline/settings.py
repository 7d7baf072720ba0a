"""The keys of a B-mode job."""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PrivateAttr, model_validator

from hpcsim.bmode.instrument.tables import FIELDS
from hpcsim.bmode.instrument.windows import gaussian_beam
from hpcsim.bmode.pipeline.cases import Distinct, Evaluation, TrainingSky
from hpcsim.bmode.pipeline.experiment import Errors, InstrumentSettings, MaskSettings, NoiseSettings
from hpcsim.bmode.pipeline.shared_model import context_of, footprint_of
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.bmode.theory import R_LIMIT, R_MAX
from hpcsim.bmode.transforms import highest_multipole
from hpcsim.engine.job import InputFile, Job, Settings, Storage
from hpcsim.engine.parts import Parts, refuse_unused

METHOD = 4  # of robust. 1 read spectra, and 3, of format 2, the power of its cleaned map
MIN_BEAM = 1e-4  # at lmax; float32 maps lose what a wider beam leaves
LEAST_REALIZATIONS, MAX_REALIZATIONS = 20, 100_000_000


class Cosmology(Settings):
    """Planck 2018, by CAMB's names. The pivot of `As` and of r is k = 0.05/Mpc."""

    H0: float = Field(default=67.66, ge=40, le=100)
    """The Hubble constant, in km/s/Mpc."""
    ombh2: float = Field(default=0.02242, ge=0.01, le=0.04)
    """The baryon density, Ω_b h²."""
    omch2: float = Field(default=0.11933, ge=0.05, le=0.3)
    """The density of cold dark matter, Ω_c h²."""
    tau: float = Field(default=0.0561, ge=0.02, le=0.2)
    """The optical depth to reionization."""
    mnu: float = Field(default=0.06, ge=0, le=1)
    """The sum of the neutrino masses, in eV."""
    As: float = Field(default=2.105e-9, ge=1e-9, le=5e-9)
    """The amplitude of the scalar power spectrum."""
    ns: float = Field(default=0.9665, ge=0.8, le=1.2)
    """The scalar spectral index."""


class Sky(Settings):
    nside: Literal[8, 16, 32, 64, 128] = 16
    """The HEALPix resolution of the simulated maps."""
    lmin: int | None = Field(default=None, ge=2)
    """No multipole below it is used. By default, the lowest that the footprint resolves."""
    lmax: int = Field(default=47, ge=16, le=320)
    """The highest multipole: up to 3 nside − 1, or 2.5 nside above nside 16, where the harmonic analysis
    stops converging."""
    beam_fwhm_deg: float = Field(default=9.0, ge=0)
    """The Gaussian beam to which all channels are brought."""
    lensing: float = Field(default=1.0, ge=0.01, le=10)
    """The lensing amplitude of the simulated skies. Set it below 1 for a delensing forecast."""
    pysm_nside: Literal[64, 128, 256, 512, 1024, 2048] | None = None
    """The nside at which PySM runs. By default, what PySM advises (512, or 2048 for `d9`, `d10`, `d12`, `s4`,
    `s5` and `s7`), or the templates' own if that is lower. Any other value degrades the templates, which
    lowers BB. A template adds nothing above ell = 2.5 times its nside."""

    @model_validator(mode="after")
    def _maps_hold_every_multipole(self) -> Self:
        if self.lmax > (limit := highest_multipole(self.nside)):
            raise ValueError(
                f"lmax = {self.lmax} is more than nside {self.nside} resolves: the limit is {limit}"
            )
        if len(Scales(self.lmin or 2, self.lmax).edges) < 4:
            raise ValueError(f"lmin = {self.lmin} leaves fewer than three bands up to lmax = {self.lmax}")
        if gaussian_beam(60 * self.beam_fwhm_deg, self.lmax)[-1] < MIN_BEAM:
            raise ValueError(
                f"beam_fwhm_deg = {self.beam_fwhm_deg} erases lmax = {self.lmax}: lower one of them"
            )
        return self


class Simulation(Settings):
    realizations: int = Field(default=20_000, ge=LEAST_REALIZATIONS, le=MAX_REALIZATIONS)
    """The number of skies, for training, validation and test together. A job with no network makes 20."""
    storage: Storage = "maps"
    """`maps` stores every sky. `seeds` stores no CMB or noise, and the reduce stage draws them."""
    foreground: TrainingSky = "random"
    """The training foreground: `random` Galaxies, `synthetic` (one fixed such Galaxy), PySM presets such as
    `d1s1a2`, a part of yours, or a sum of these with `+`."""
    realizations_per_galaxy: int = Field(default=25, ge=1)
    """How many skies share one draw of a random foreground."""
    r_prior: Literal["mixed", "paper"] = "mixed"
    """How training skies draw r. `mixed` is 45% log-uniform on 1e-5 to 0.1, 45% flat on 0 to 0.02 and 10%
    flat on 0 to 0.1. `paper` has a fifth in each decade from 1e-6 to 0.1."""
    noise_scatter: float = Field(default=0.1, ge=0, le=0.5)
    """The share by which each channel's noise amplitude may vary, in the training of `paper` only."""
    noise: str = "white"
    """`white` for the noise of the instrument's table, with any knee that it has, or a part of yours."""
    effects: Annotated[list[str], Distinct] = []
    """Parts that act on the sky before the noise is added, in this order. They need `storage = "seeds"`."""
    e_modes: bool = False
    """Simulate E too, for effects and exports. It needs `storage = "seeds"`. A job that trains `robust` or
    has a footprint has E anyway."""

    @model_validator(mode="after")
    def _maps_hold_b_alone(self) -> Self:
        if self.storage == "maps" and (self.effects or self.e_modes):
            raise ValueError('stored maps are plain sums of B: for effects or e_modes, set storage = "seeds"')
        return self


class PriorSettings(Settings):
    """The priors of the fit for r. No network depends on them, so a change only scores the run again."""

    r_max: float = Field(default=R_MAX, ge=0.001, le=R_LIMIT)
    """Where the flat prior on r ends. `apply --r-max` overrides it."""
    tau_sigma: float = Field(default=0.0071, ge=0, le=0.02)
    """The width of the Gaussian prior about `cosmology.tau`. The default is that of Planck 2018."""


class Ilc(Settings):
    """The paper's pixel ILC is always made. These are scored beside it."""

    methods: Annotated[list[Literal["pixel", "harmonic", "constrained", "needlet"]], Distinct] = []
    """Further ILCs to score: any of `harmonic`, `constrained` and `needlet`."""
    needlet_bias: float = Field(default=0.05, ge=0.001, le=0.2)
    """The ILC bias that the needlet ILC accepts. Larger values make its weights more local."""


class PaperTraining(Settings):
    learning_rate: float = Field(default=0.00065, gt=0, le=1)
    """Adam's learning rate."""
    batch_size: int = Field(default=4096, ge=1)
    """Samples in one step of training, over all ranks."""
    patience: int = Field(default=10, ge=1)
    """Training stops after this many epochs with no gain in the validation loss."""


class RobustTraining(Settings):
    skies: int = Field(default=20_000, ge=1000)
    """The most skies that it takes of `simulation.realizations`, spread over all Galaxies."""
    learning_rate: float = Field(default=0.004, gt=0, le=1)
    """The optimiser's peak learning rate."""
    batch_size: int = Field(default=16, ge=1)
    """Samples in one step of training, over all ranks."""
    epochs: int = Field(default=5, ge=1)
    """Passes through those skies. The cost is `skies` times `epochs`."""
    width: int = Field(default=128, ge=8, le=4096)
    """Neurons in each hidden layer."""
    weight_decay: float = Field(default=0.01, ge=0, le=10)
    """The optimiser's weight decay."""


class Training(Settings):
    estimators: Annotated[list[Literal["robust", "paper", "parametric"]], Distinct] = Field(
        default=["robust", "paper"], min_length=1
    )
    """The networks to train: `robust`, `paper` or both. `robust` needs a random foreground and four frequencies.
    `parametric` is scored wherever it serves, and needs no training; listed without `robust`, it answers `apply`."""
    seed: int = Field(default=0, ge=0)
    """The seed of the first weights, and of the order of samples."""
    max_epochs: int = Field(default=1500, ge=1)
    """The most epochs, for either network."""
    paper: PaperTraining = PaperTraining()
    robust: RobustTraining = RobustTraining()


class Made(NamedTuple):
    """What a stored run was made with. A new job has the defaults."""

    robust_method: int = METHOD
    has_first_mask: bool = False  # that of format 1, which acted on B maps of the whole sky
    unscored: frozenset[str] = frozenset()


class BModeJob(Job):
    experiment: InputFile | None = None
    """A model file, whose channels, footprint and hits stand for `instrument`, `mask` and `noise.hits`."""
    parts: Parts = {}
    cosmology: Cosmology = Cosmology()
    sky: Sky = Sky()
    instrument: InstrumentSettings = InstrumentSettings()
    mask: MaskSettings = MaskSettings()
    noise: NoiseSettings = NoiseSettings()
    simulation: Simulation = Simulation()
    evaluation: Evaluation = Evaluation()
    ilc: Ilc = Ilc()
    training: Training = Training()
    errors: Errors = Errors()
    priors: PriorSettings = PriorSettings()
    _made: Made = PrivateAttr(default=Made())

    def as_made(self, made: Made) -> Self:
        job = self.model_copy()
        job._made = made
        return job

    @property
    def robust_method(self) -> int:
        return self._made.robust_method

    @property
    def is_retired(self) -> bool:
        """Whether it is a stored run whose robust is gone. Its work opens, and that network is not used."""
        return self.robust_method != METHOD

    def scores(self, estimator: str) -> bool:
        """Unless it is a stored run from before reports gave r by that estimator."""
        return estimator not in self._made.unscored

    @property
    def networks(self) -> list[str]:
        return [name for name in self.training.estimators if name != "parametric"]

    @property
    def answers_with_parametric(self) -> bool:
        return "parametric" in self.training.estimators and not self.has_robust

    @property
    def has_first_mask(self) -> bool:
        return self._made.has_first_mask

    @property
    def is_cut(self) -> bool:
        """Whether it sees a part of the sky, or has uneven noise."""
        if self.experiment:
            return bool(footprint_of(context_of(self.experiment)))
        mask = self.mask.file or self.mask.maps or self.mask.sky_fraction < 1
        return bool(mask or self.noise.hits or self.instrument.name in FIELDS) and not self.has_first_mask

    @property
    def has_hits(self) -> bool:
        footprint = footprint_of(context_of(self.experiment)) if self.experiment else {}
        return bool(self.noise.hits) or bool(np.any(footprint.get("hits", 1) != 1))

    @property
    def uses_robust(self) -> bool:
        """Whether it has the stores that any robust but the first needs."""
        return self.has_robust and self.robust_method > 1

    @property
    def has_e(self) -> bool:
        turned = any(case.angle_deg or case.common_angle_deg for case in self.evaluation.stress)
        return self.simulation.e_modes or self.uses_robust or turned or self.is_cut

    @property
    def has_robust(self) -> bool:
        return "robust" in self.training.estimators

    @property
    def trains_on_a_family(self) -> bool:
        names = self.simulation.foreground.split("+")
        return any(name == "random" or (name in self.parts and self.parts[name].code) for name in names)

    @model_validator(mode="after")
    def _one_experiment(self) -> Self:
        if not self.experiment:
            return self
        if (self.instrument, self.mask) != (InstrumentSettings(), MaskSettings()) or self.noise.hits:
            raise ValueError("experiment stands for instrument, mask and noise.hits. Give it, or those")
        own = context_of(self.experiment).notes["resolution"]
        if self.is_cut and (self.sky.lmin, self.sky.lmax) != (own["lmin"], own["lmax"]):
            raise ValueError(
                f"the footprint of experiment is for sky.lmin = {own['lmin']} and sky.lmax = {own['lmax']}"
            )
        return self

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
    def _test_cases_lie_within_the_run(self) -> Self:
        cases = self.evaluation.stress
        if any(case.bump and case.bump.last > self.sky.lmax for case in cases):
            raise ValueError(f"a stress case has a bump beyond sky.lmax = {self.sky.lmax}")
        highest = max(r for grid in (self.evaluation.r, *(case.r or [] for case in cases)) for r in grid)
        if highest > self.priors.r_max:
            raise ValueError(f"r = {highest} is tested, but lies beyond priors.r_max = {self.priors.r_max}")
        return self

    @model_validator(mode="after")
    def _robust_sees_many_skies(self) -> Self:
        if self.has_robust and not self.trains_on_a_family:
            raise ValueError(
                f"robust would learn simulation.foreground = {self.simulation.foreground!r} by heart: "
                'set that to "random" or a class of your own, or training.estimators to ["paper"]'
            )
        return self

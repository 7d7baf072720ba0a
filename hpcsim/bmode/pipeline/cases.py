"""The keys of a B-mode job that name foregrounds and test cases."""

from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from hpcsim.bmode.sky import pysm
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.foregrounds import MAX_DRAWS
from hpcsim.bmode.sky.systematics import Systematics
from hpcsim.bmode.theory import R_MAX
from hpcsim.engine.job import Settings
from hpcsim.engine.parts import part_names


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


Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Distinct = AfterValidator(_distinct)
OneSky = Annotated[str, Lower, _sum_of("synthetic")]
TrainingSky = Annotated[str, Lower, _sum_of("synthetic", "random")]


class Bump(Settings):
    """A change of BB over a range of multipoles, as in `bump = { first = 10, last = 15, factor = 10 }`."""

    first: int = Field(ge=2)
    """The first multipole."""
    last: int = Field(ge=2)
    """The last multipole."""
    factor: float = Field(ge=0, le=100)
    """The factor on BB."""


Grid = Annotated[list[Annotated[float, Field(ge=0, le=R_MAX)]], Distinct, Field(min_length=1, max_length=16)]


class Stress(Settings):
    """A further test case, which may depart from the theory's spectrum and from the perfect instrument of the
    others."""

    foreground: OneSky
    """Its foreground, named as in `evaluation.foregrounds`."""
    draws: int = Field(default=1, ge=1, le=MAX_DRAWS)
    """How many draws to take of a foreground that is random, such as `d6`."""
    lensing: float = Field(default=1.0, ge=0, le=10)
    """A factor on `sky.lensing`."""
    r: Grid | None = None
    """Its own values of r. By default, `evaluation.r`."""
    cmb: bool = True
    """Set it to false, with `r = [0.0]`, for a sky with no CMB at all."""
    bump: Bump | None = None
    noise: float = Field(default=1.0, ge=0.1, le=10)
    """A factor on the noise's amplitude."""
    ell_knee: float = Field(default=0.0, ge=0, le=200)
    """The knee of undeclared 1/f noise, with slopes of 1 to 3. From sky to sky, the channels' knees range
    from all at this value to independent below it."""
    gain: float = Field(default=0.0, ge=0, le=0.1)
    """The rms error of each channel's gain, drawn for each sky."""
    angle_deg: float = Field(default=0.0, ge=0, le=10)
    """The rms error of each channel's polarization angle, drawn for each sky."""
    common_angle_deg: float = Field(default=0.0, ge=-10, le=10)
    """A fixed error of all angles."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.cmb and self.r != [0]:
            raise ValueError("a sky with no CMB has no tensor modes: give it r = [0.0]")
        if self.bump and self.bump.last < self.bump.first:
            raise ValueError("bump.last should not be below bump.first")
        return self

    @property
    def flaws(self) -> Systematics | None:
        errors = Calibration(
            gain_rms=self.gain, angle_rms_deg=self.angle_deg, common_angle_deg=self.common_angle_deg
        )
        flaws = Systematics(
            depth=self.noise, ell_knee=self.ell_knee, calibration=None if errors == Calibration() else errors
        )
        return None if flaws == Systematics() else flaws

    @property
    def label(self) -> str:
        bump = self.bump
        notes = [
            f"{self.draws} draws" * (self.draws > 1),
            f"lensing x{self.lensing:g}" * (self.lensing != 1),
            "no CMB" * (not self.cmb),
            f"ell {bump.first}-{bump.last} x{bump.factor:g}" if bump else "",
            f"noise x{self.noise:g}" * (self.noise != 1),
            f"knee {self.ell_knee:g}" * bool(self.ell_knee),
            f"gains {100 * self.gain:g}%" * bool(self.gain),
            f"angles {self.angle_deg:g} deg" * bool(self.angle_deg),
            f"common angle {self.common_angle_deg:g} deg" * bool(self.common_angle_deg),
        ]
        return self.foreground + "".join(f" ({note})" for note in notes if note)


class Evaluation(Settings):
    realizations: int = Field(default=200, ge=2, le=1_000_000)
    """The number of test skies for each foreground and each r."""
    foregrounds: Annotated[list[OneSky], Distinct] = Field(default=["synthetic"], min_length=1, max_length=16)
    """The test foregrounds: any that `simulation.foreground` takes but `random`. They share the same CMB and
    noise."""
    r: Grid = [0.01, 0.005, 0.001, 0.0]
    """The true values of r to test."""
    calibration: int = Field(default=0, ge=0, le=1_000_000)
    """The number of fresh training skies for each of the two rank tests of r."""
    stress: list[Stress] = []

    @model_validator(mode="after")
    def _cases_differ(self) -> Self:
        labels = [*self.foregrounds, *(case.label for case in self.stress)]
        if same := [label for index, label in enumerate(labels) if label in labels[:index]]:
            raise ValueError(
                f"the stress case {same[0]} is there already: give it draws, lensing or another change"
            )
        return self

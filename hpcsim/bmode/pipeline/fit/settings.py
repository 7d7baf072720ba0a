"""The keys of `hpcsim fit`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from hpcsim.bmode.inference.likelihood.foregrounds import MODELS, Prior
from hpcsim.bmode.pipeline.settings import Cosmology
from hpcsim.bmode.theory import R_LIMIT
from hpcsim.engine.job import Changes, InputFile, Settings, check, did_you_mean, read_job
from hpcsim.engine.parts import Parts, refuse_unused


class PriorSettings(Settings):
    """The whole prior of one parameter. A number in place of this table fixes the parameter."""

    mean: float | None = None
    """Of a normal prior."""
    sigma: float | None = Field(default=None, gt=0)
    """Of a normal prior."""
    low: float | None = None
    """Where the prior starts. With `high` and no `mean`, it is flat."""
    high: float | None = None
    """Where it ends."""

    @model_validator(mode="after")
    def _is_proper(self) -> Self:
        if (self.mean is None) != (self.sigma is None) or (
            self.mean is None and None in (self.low, self.high)
        ):
            raise ValueError("give mean and sigma, or low and high, or all four")
        if self.prior.low > self.prior.high:
            raise ValueError(f"low = {self.low} should be below high = {self.high}")
        return self

    @property
    def prior(self) -> Prior:
        low, high = -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high
        if self.mean is None or self.sigma is None:
            return Prior.flat(low, high)
        return Prior(self.mean, self.sigma, low, high)


def _number_as_range(value: Any) -> Any:
    return {"low": value, "high": value} if isinstance(value, int | float) else value


def _free_or_amplitude(value: Any, _: Any) -> Any:
    if value != "free" and not (type(value) in (int, float) and 0 <= value <= 10):
        raise ValueError("it should be free, or a number from 0 to 10")
    return value if value == "free" else float(value)


class FitSettings(Settings):
    foregrounds: str = "moments"
    """`moments`, `power-law` for BICEP/Keck's model and priors, or a part of yours."""
    lensing: Annotated[Literal["free"] | float, WrapValidator(_free_or_amplitude)] = "free"
    """The lensing amplitude: `free`, or a number at which it is fixed."""
    channels: list[str] = []
    """The tracers or maps to use, by their names in the file. By default, all that have BB."""
    lmin: float = Field(default=0, ge=0)
    """Bins whose centres lie below it are left out."""
    lmax: float | None = None
    """Bins whose centres lie above it are left out."""
    r_max: float = Field(default=0.5, ge=1e-3, le=R_LIMIT)
    """Where the flat prior on r ends."""
    templates: Annotated[list[InputFile], Field(min_length=2, max_length=2)] | None = None
    """Two of CAMB's files of lensed D_ell in µK² (ell, TT, EE, BB), for r = 0 and r = 1, in place of `cosmology`."""
    noise: InputFile | None = None
    """A SACC file with the noise spectra: BBPower's `cells_noise`."""
    fiducial: InputFile | None = None
    """A SACC file with the fiducial spectra: BBPower's `cells_fiducial`."""
    covariance: InputFile | None = None
    """A SACC file whose covariance is used, in place of the spectra's own."""
    samples: int = Field(default=2000, ge=100, le=100_000)
    """How many independent samples the chain should be worth."""
    seed: int = Field(default=0, ge=0)
    """Of the samples."""
    priors: dict[str, Annotated[PriorSettings, BeforeValidator(_number_as_range)]] = {}
    cosmology: Cosmology = Cosmology()
    parts: Parts = {}

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        if self.foregrounds not in (known := [*MODELS, *self.parts]):
            raise ValueError(
                f"foregrounds = {self.foregrounds!r} is unknown. {did_you_mean(self.foregrounds, known)}"
            )
        refuse_unused(self.parts, [self.foregrounds], "foregrounds")
        part = self.parts.get(self.foregrounds)
        names = list(part.ranges if part else MODELS[self.foregrounds].priors)
        if taken := {"r", "lensing"} & {*names, *self.priors}:
            raise ValueError(
                f"{min(taken)} is no parameter of the foregrounds. Its keys are r_max and lensing"
            )
        if unknown := [name for name in self.priors if name not in names]:
            raise ValueError(
                f"priors.{unknown[0]} is no parameter of {self.foregrounds}, which has: {', '.join(names)}"
            )
        if self.templates and "cosmology" in self.model_fields_set:
            raise ValueError("give templates or cosmology, and not both")
        return self


def fit_settings(changes: Changes) -> FitSettings:
    """Any part that they name is imported."""
    return check(FitSettings, replace(read_job({}, changes), path=Path("The settings")), trusted=True)

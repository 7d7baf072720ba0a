"""The estimator `robust`, from its model file alone, on a user's maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from hpcsim.bmode.harmonics import LMIN, Modes
from hpcsim.bmode.inference.measurement import ADVICE, measure
from hpcsim.bmode.inference.posterior import Priors
from hpcsim.bmode.inference.robust import Robust
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.io.conventions import check_angles, check_frames
from hpcsim.bmode.io.observations import Observation, read_arrays, read_channels
from hpcsim.bmode.pipeline.settings import Errors, PriorSettings
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.theory import Theory
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import Document, check
from hpcsim.engine.training.model import Model
from hpcsim.engine.training.threads import one_thread

_LEAST_ANGLE_LIMIT_DEG = 3.0


class Analyst:
    """Reads what `BModeStudy.context` wrote."""

    def __init__(self, model: Model) -> None:
        self._arrays, self._notes = model.context.arrays, model.context.notes
        self.observatory = Observatory(
            instrument=Instrument.from_rows(self._notes["channels"]),
            footprint=(lambda: self._arrays["mask"]) if "mask" in self._arrays else None,
            **self._notes["resolution"],
        )
        self._errors = Errors(**self._notes["errors"])
        self.robust = Robust(self.observatory, model, self._errors.calibration)

    def priors(self, r_max: float | None = None) -> Priors:
        values = self._notes["priors"] | ({} if r_max is None else {"r_max": r_max})
        return Priors(
            theory=Theory(self._arrays["theory"]),
            tau_slope=self._arrays["tau_slope"][LMIN:],
            lensing=self._notes["lensing"],
            **check(PriorSettings, Document(Path("The prior"), values)).model_dump(),
        )

    def apply_files(self, files: Sequence[Path], options: Mapping[str, Any]) -> xr.Dataset:
        if other := [name for name in options if name not in ("manifest", "r_max")]:
            raise UserError(
                f"--{other[0].replace('_', '-')} does not apply to maps, which take --manifest and --r-max."
            )
        instrument, lmax, priors = (
            self.observatory.instrument,
            self.observatory.lmax,
            self.priors(options.get("r_max")),
        )
        manifest = Path(options["manifest"]) if "manifest" in options else None
        return self._measure(
            read_channels(files, instrument, lmax, manifest, dropped=self._notes["dropped"]), priors
        )

    def apply(
        self, maps: Mapping[str | float, np.ndarray], *, r_max: float | None = None, **conventions: Any
    ) -> xr.Dataset:
        observatory = self.observatory
        return self._measure(
            read_arrays(maps, observatory.instrument, observatory.lmax, **conventions), self.priors(r_max)
        )

    def _measure(self, maps: Observation, priors: Priors) -> xr.Dataset:
        e, b = maps.e_and_b.swapaxes(0, 1)
        # The cleaned map mixes the channels' own errors of angle into the common one.
        angle = np.hypot(self._errors.common_angle_deg, 3 * self._errors.angle_deg)
        try:
            with np.errstate(divide="raise", invalid="raise"), one_thread():
                cautions = check_frames(maps) + check_angles(maps, max(5 * angle, _LEAST_ANGLE_LIMIT_DEG))
                result = measure(
                    Modes(b, e), maps.sources, self.robust, priors, self.observatory, self._arrays["window"]
                )
        except (FloatingPointError, np.linalg.LinAlgError):
            raise UserError(f"These maps lack independent noise in each channel. {ADVICE}") from None
        if abs(found := float(result.angle_deg)) > max(3 * angle, 0.5):
            cautions.append(
                f"The polarization angles are off by {abs(found):.2g} degrees. That is fitted and removed."
            )
        about_r = (
            f"For r and lensing alone, the spectrum is lensing plus tensors, with r flat on 0 to {priors.r_max:g} and "
            f"tau = {self._notes['tau']:g} ± {priors.tau_sigma:g}. r_fixed_lensing holds tau at its centre and the "
            f"lensing amplitude at {priors.lensing:g}."
        )
        assumptions = [*maps.assumptions, *self._notes["assumptions"], about_r]
        return result.assign_attrs(assumptions=assumptions, cautions=cautions + result.cautions)

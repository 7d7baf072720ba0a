"""The estimator `robust`, from its model file alone, on a user's maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from hpcsim.bmode.harmonics import Modes
from hpcsim.bmode.inference.estimators import Robust
from hpcsim.bmode.inference.measurement import ADVICE, measure
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.io.conventions import check_angles, check_frames
from hpcsim.bmode.io.observations import Observation, read_arrays, read_channels
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.theory import R_MAX, Theory
from hpcsim.engine.errors import UserError
from hpcsim.engine.training.model import Model


class Analyst:
    """Reads what `BModeStudy.context` wrote."""

    def __init__(self, model: Model) -> None:
        self._arrays, self._notes = model.context.arrays, model.context.notes
        columns = {
            name.partition(".")[2]: v for name, v in self._arrays.items() if name.startswith("instrument.")
        }
        self.observatory = Observatory(
            instrument=Instrument(tuple(self._notes["labels"]), **columns),
            footprint=(lambda: model.state["mask"]) if self._notes["is_masked"] else None,
            **self._notes["resolution"],
        )
        self.robust = Robust(self.observatory, model)

    def apply_files(self, files: Sequence[Path], options: Mapping[str, Any]) -> xr.Dataset:
        if other := [name for name in options if name != "manifest"]:
            raise UserError(f"--{other[0].replace('_', '-')} does not apply to maps, which take --manifest.")
        instrument, lmax = self.observatory.instrument, self.observatory.lmax
        manifest = Path(options["manifest"]) if options else None
        return self._measure(read_channels(files, instrument, lmax, manifest, dropped=self._notes["dropped"]))

    def apply(self, maps: Mapping[str | float, np.ndarray], **conventions: Any) -> xr.Dataset:
        return self._measure(
            read_arrays(maps, self.observatory.instrument, self.observatory.lmax, **conventions)
        )

    def _measure(self, maps: Observation) -> xr.Dataset:
        e, b = maps.e_and_b.swapaxes(0, 1)
        try:
            with np.errstate(divide="raise", invalid="raise"):
                cautions = check_frames(maps) + check_angles(maps)
                result = measure(
                    Modes(b, e), maps.sources, self.robust, self.observatory, self._arrays["window"]
                )
        except (FloatingPointError, np.linalg.LinAlgError):
            raise UserError(f"These maps lack independent noise in each channel. {ADVICE}") from None
        theory, prior = Theory(self._arrays["theory"]), self._notes["prior"]
        for name, r in {"cl_theory": float(result.r_median), "cl_lensing": 0.0}.items():
            result[name] = ("ell", theory.spectrum(r, lensing=self._notes["lensing"]), {"units": "uK_CMB^2"})
        priors = (
            f"The spectrum is lensing plus tensors. The prior on r is flat on 0 to {R_MAX}, and C_ell carries "
            f"the training prior on r ({prior})."
        )
        assumptions = [*maps.assumptions, *self._notes["assumptions"], priors]
        return result.assign_attrs(
            cl_prior=prior, assumptions=assumptions, cautions=cautions + result.cautions
        )

"""The estimator `robust`, from its model file alone, on a user's maps."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from hpcsim.bmode.inference.checks.e_modes import EModeTest
from hpcsim.bmode.inference.checks.nulls import NullTests
from hpcsim.bmode.inference.checks.splits import shared_splits
from hpcsim.bmode.inference.likelihood.posterior import Priors
from hpcsim.bmode.inference.measurement import measure, range_fault, with_e_modes, with_null_tests
from hpcsim.bmode.inference.robust import Robust
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.io.frames import check_frames
from hpcsim.bmode.io.observations import Observation, read_arrays, read_channels
from hpcsim.bmode.pipeline.experiment import Errors
from hpcsim.bmode.pipeline.robust import METHOD
from hpcsim.bmode.pipeline.settings import Cosmology, PriorSettings
from hpcsim.bmode.sky.coverage import CutSky
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.theory import Theory, compute_theory
from hpcsim.engine.errors import RetrainError, UserError
from hpcsim.engine.job import Document, check
from hpcsim.engine.training.model import Model
from hpcsim.engine.training.threads import one_thread


class Analyst:
    """Reads what `BModeStudy.context` wrote."""

    def __init__(self, model: Model) -> None:
        self._arrays, self._notes = model.context.arrays, model.context.notes
        self._settings, self._tests = model.origin["settings"], model.tests
        if self._settings.get("method") != METHOD:
            raise UserError(
                "This model is of an earlier robust. hpcsim apply on its run says how to train it again."
            )
        footprint, curves = (
            {
                name.removeprefix(folder): array
                for name, array in self._arrays.items()
                if name.startswith(folder)
            }
            for folder in ("footprint/", "curves/")
        )
        self.observatory = Observatory(
            instrument=Instrument.from_rows(self._notes["channels"], curves),
            cut=partial(CutSky.from_arrays, footprint) if footprint else None,
            **self._notes["resolution"],
        )
        self._null_tests = NullTests(self.observatory)
        self._errors = Errors(**self._notes["errors"])
        self.robust = Robust(self.observatory, model, self._errors.calibration)
        self._e_mode_test = EModeTest(self._theory_e(), self.observatory.coverage, self._errors.calibration)

    def priors(self, r_max: float | None = None) -> Priors:
        values = self._notes["priors"] | ({} if r_max is None else {"r_max": r_max})
        return Priors(
            theory=Theory(self._arrays["theory"]).up_to(self.observatory.lmax),
            tau_slope=self._arrays["tau_slope"][self.observatory.ell],
            lensing=self._notes["lensing"],
            **check(PriorSettings, Document(Path("The prior"), values)).model_dump(),
        )

    def apply_files(self, files: Sequence[Path], options: Mapping[str, Any]) -> xr.Dataset:
        if other := [name for name in options if name not in ("manifest", "r_max")]:
            raise UserError(
                f"--{other[0].replace('_', '-')} does not apply to maps, which take --manifest and --r-max."
            )
        instrument, coverage, priors = (
            self.observatory.instrument,
            self.observatory.coverage,
            self.priors(options.get("r_max")),
        )
        manifest = Path(options["manifest"]) if "manifest" in options else None
        return self._measure(
            read_channels(files, instrument, coverage, manifest, dropped=self._notes["dropped"]), priors
        )

    def apply(
        self, maps: Mapping[str | float, np.ndarray], *, r_max: float | None = None, **conventions: Any
    ) -> xr.Dataset:
        observatory = self.observatory
        return self._measure(
            read_arrays(maps, observatory.instrument, observatory.coverage, **conventions), self.priors(r_max)
        )

    def _theory_e(self) -> np.ndarray:
        """The scalar EE (ell). A model file of format 2 may hold only the cosmology."""
        lmax = self.observatory.lmax
        if "theory_e" in self._arrays:
            return self._arrays["theory_e"][0, : lmax - 1]
        cosmology = {name: self._settings[f"cosmology.{name}"] for name in Cosmology.model_fields}
        return compute_theory(lmax, **cosmology).e_spectrum(0)

    def _shared(self, maps: Observation) -> str:
        if len(maps.splits) < 2 or not (found := shared_splits(maps.splits, self.observatory)):
            return ""
        return (
            f"{maps.maps[found[0]][found[1]].source} has no noise of its own, so it shares data with another split, "
            "as a full map does with its halves. Give one set of splits that share no data"
        )

    def _measure(self, maps: Observation, priors: Priors) -> xr.Dataset:
        if (splits := len(maps.maps[0])) < self._notes["splits"]:
            raise RetrainError(
                f"The run measures the noise from {self._notes['splits']} splits of each channel, and the maps have "
                f"{splits}. Name them in a manifest's column split. To train for fewer",
                f"noise.splits={splits}",
            )
        try:
            with np.errstate(divide="raise", invalid="raise"), one_thread():
                cautions, sky = check_frames(maps), maps.seen
                e_modes = self._e_mode_test(sky.pure.map(itemgetter(0)))
                (finding,) = self.robust(sky, priors)
                faults = [range_fault(finding, self.robust, maps.sources), e_modes.fault, self._shared(maps)]
                if any(faults):
                    raise UserError(". ".join([*filter(None, faults), "No r is given."]))
                window = self._arrays["window"][: self.observatory.lmax + 1]
                result = measure(finding, sky, maps.sources, self.robust, self.observatory, window)
                result = with_e_modes(result, e_modes)
                if sky.nulls:
                    result = with_null_tests(result, self._null_tests(sky))
        except FloatingPointError, np.linalg.LinAlgError:
            raise UserError(
                "These maps lack E modes, or independent noise in each channel and split. No r is given."
            ) from None
        if self._tests.missed_grossly:
            result = result.assign(detected=False)
        about_r = (
            f"For r and lensing alone, the spectrum is lensing plus tensors, with r flat on 0 to {priors.r_max:g} and "
            f"tau = {self._notes['tau']:g} ± {priors.tau_sigma:g}. r_fixed_lensing holds tau at its centre and the "
            f"lensing amplitude at {priors.lensing:g}."
        )
        about_splits = ["The splits share no noise, which is measured from their differences."] * (splits > 1)
        assumptions = [*maps.assumptions, *self._notes["assumptions"], *about_splits, about_r]
        return result.assign_attrs(assumptions=assumptions, cautions=cautions + result.cautions)

"""The B-mode estimators, from a model file alone, on a user's maps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from hpcsim.bmode.inference.checks.e_modes import EModes, EModeTest
from hpcsim.bmode.inference.checks.nulls import NullTests
from hpcsim.bmode.inference.checks.outcomes import with_angle, with_e_modes, with_null_tests
from hpcsim.bmode.inference.checks.splits import shared_splits
from hpcsim.bmode.inference.likelihood.cross import CrossFit, FitOptions
from hpcsim.bmode.inference.likelihood.posterior import Priors
from hpcsim.bmode.inference.parametric import Parametric, why_not
from hpcsim.bmode.io.frames import check_frames
from hpcsim.bmode.io.observations import Observation, read_arrays, read_channels
from hpcsim.bmode.pipeline.experiment import Errors
from hpcsim.bmode.pipeline.settings import METHOD, PriorSettings
from hpcsim.bmode.pipeline.shared_model import RETIRED, footprint_of, instrument_of
from hpcsim.bmode.report.cross import beside_robust, with_cross_spectra
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.survey.coverage import CutSky
from hpcsim.bmode.theory import Theory
from hpcsim.engine.errors import RetrainError, UserError
from hpcsim.engine.job import Document, check
from hpcsim.engine.streams import stream
from hpcsim.engine.training.model import Model
from hpcsim.engine.training.threads import one_thread

if TYPE_CHECKING:
    from hpcsim.bmode.inference.robust import Robust

_SAMPLES = 1000  # independent ones that are sought for the chain of parametric


class MapEstimator:
    """Reads what `BModeStudy.context` wrote."""

    def __init__(self, model: Model) -> None:
        self._arrays, self._notes = model.context.arrays, model.context.notes
        self._model, self._settings = model, model.origin["settings"]
        footprint = footprint_of(model.context)
        self.observatory = Observatory(
            instrument=instrument_of(model.context),
            cut=partial(CutSky.from_arrays, footprint) if footprint else None,
            **self._notes["resolution"],
        )
        self._null_tests = NullTests(self.observatory)
        self._errors = Errors(**self._notes["errors"])
        self._parametric = Parametric(
            self.observatory, Theory(self._arrays["theory"]), self._errors.calibration
        )

    @cached_property
    def _e_mode_test(self) -> EModeTest:
        scalar = self._arrays["theory_e"][0, : self.observatory.lmax - 1]
        return EModeTest(scalar, self.observatory.coverage, self._errors.calibration)

    @cached_property
    def robust(self) -> Robust:
        from hpcsim.bmode.inference.robust import Robust

        return Robust(self.observatory, self._model, self._errors.calibration)

    def _prior_settings(self, r_max: float | None) -> PriorSettings:
        values = self._notes["priors"] | ({} if r_max is None else {"r_max": r_max})
        return check(PriorSettings, Document(Path("The prior"), values))

    def priors(self, r_max: float | None = None) -> Priors:
        """Of robust."""
        return Priors(
            theory=Theory(self._arrays["theory"]).up_to(self.observatory.lmax),
            tau_slope=self._arrays["tau_slope"][self.observatory.ell],
            lensing=self._notes["lensing"],
            **self._prior_settings(r_max).model_dump(),
        )

    def _refuse_retired(self) -> None:
        if self._model.name == "robust" and self._settings.get("method") != METHOD:
            raise RetrainError(f"{RETIRED} Train today's for the same experiment")

    def apply_files(self, files: Sequence[Path], options: Mapping[str, Any]) -> xr.Dataset:
        self._refuse_retired()
        if other := [name for name in options if name not in ("manifest", "r_max")]:
            raise UserError(
                f"--{other[0].replace('_', '-')} does not apply to maps, which take --manifest and --r-max."
            )
        observatory, r_max = self.observatory, self._prior_settings(options.get("r_max")).r_max
        manifest, dropped = (
            Path(options["manifest"]) if "manifest" in options else None,
            self._notes["dropped"],
        )
        return self._measure(
            read_channels(files, observatory.instrument, observatory.coverage, manifest, dropped=dropped),
            r_max,
        )

    def apply(
        self, maps: Mapping[str | float, np.ndarray], *, r_max: float | None = None, **conventions: Any
    ) -> xr.Dataset:
        self._refuse_retired()
        observatory, r_max = self.observatory, self._prior_settings(r_max).r_max
        return self._measure(
            read_arrays(maps, observatory.instrument, observatory.coverage, **conventions), r_max
        )

    def _shared(self, maps: Observation) -> str:
        if len(maps.splits) < 2 or not (found := shared_splits(maps.splits, self.observatory)):
            return ""
        return (
            f"{maps.maps[found[0]][found[1]].source} has no noise of its own, so it shares data with another split, "
            "as a full map does with its halves. Give one set of splits that share no data"
        )

    def _by_robust(self, maps: Observation, faults: list[str], r_max: float) -> xr.Dataset:
        from hpcsim.bmode.report.summary import measure

        (estimate,) = self.robust(maps.seen, priors := self.priors(r_max))
        _refuse([self.robust.range.fault(self.robust.checks(estimate), maps.sources), *faults])
        window = self._arrays["window"][: self.observatory.lmax + 1]
        about_r = (
            f"For r and lensing alone, the spectrum is lensing plus tensors, with r flat on 0 to {r_max:g} and "
            f"tau = {self._notes['tau']:g} ± {priors.tau_sigma:g}. r_fixed_lensing holds tau at its centre and the "
            f"lensing amplitude at {priors.lensing:g}."
        )
        result = measure(estimate, maps.seen, maps.sources, self.robust, self.observatory, window)
        return result.assign_attrs(assumptions=[about_r])

    def _by_parametric(self, fit: CrossFit | None, e_modes: EModes) -> xr.Dataset:
        from hpcsim.bmode.inference.likelihood.samples import sample_posteriors
        from hpcsim.bmode.report.fit_summary import summarise

        if fit and fit.is_good:
            sampled = sample_posteriors(fit, stream(0, "apply", "parametric", 0), effective=_SAMPLES)
            # The limits are the closed forms, which are what the run's report tested.
            result = summarise(fit, sampled._replace(posteriors=fit.posteriors), wanted=0)
        else:
            p_value = fit.goodness_of_fit["p_value"] if fit else 0.0
            caution = f"parametric gives no number, since {_why_no_fit(fit)}."
            result = xr.Dataset({"detected": False, "p_value": p_value}, attrs={"cautions": [caution]})
        about_r = (
            "The cross-spectra are lensing and tensors, with n_t = 0, plus dust and synchrotron with moments, under a "
            f"Gaussian likelihood. r_fixed_lensing takes a lensing amplitude of {self._notes['lensing']:g}."
        )
        result = result.assign_attrs(assumptions=[about_r], source="your maps")
        return with_angle(result, e_modes.angle_deg, e_modes.angle_sigma_deg)

    def _estimate(self, maps: Observation, r_max: float) -> xr.Dataset:
        cautions, sky, has_robust = (
            check_frames(maps),
            maps.seen.map(itemgetter(0)),
            self._model.name == "robust",
        )
        e_modes = self._e_mode_test(sky.pure)
        faults = [e_modes.fault, self._shared(maps)]
        result = self._by_robust(maps, faults, r_max) if has_robust else None
        _refuse(faults)
        measured, reason = self._parametric.measure(sky.pure, sky.nulls, e_modes), why_not(self.observatory)
        options = FitOptions(lensing=self._notes["lensing"], r_max=r_max)
        fit = None if reason else self._parametric.fit(measured, options)
        if result is None:
            result = self._by_parametric(fit, e_modes)
        elif fit and fit.is_good:
            result = beside_robust(result, fit)
        else:
            alone = (
                f"r is that of robust alone. parametric gives no number, since {reason or _why_no_fit(fit)}."
            )
            result = result.assign_attrs(assumptions=[*result.assumptions, alone])
        spectra = fit.spectra if fit else self._parametric.spectra.cross_spectra(measured)
        result = with_e_modes(with_cross_spectra(result, spectra), e_modes)
        if sky.nulls:
            result = with_null_tests(result, self._null_tests(maps.seen))
        return result.assign_attrs(cautions=cautions + result.cautions)

    def _measure(self, maps: Observation, r_max: float) -> xr.Dataset:
        if (splits := len(maps.maps[0])) < self._notes["splits"]:
            raise RetrainError(
                f"The run measures the noise from {self._notes['splits']} splits of each channel, and the maps have "
                f"{splits}. Name them in a manifest's column split. To train for fewer",
                f"noise.splits={splits}",
            )
        try:
            with np.errstate(divide="raise", invalid="raise"), one_thread():
                result = self._estimate(replace(maps, needs_plain=self._model.name == "robust"), r_max)
        except FloatingPointError, np.linalg.LinAlgError:
            raise UserError(
                "These maps lack E modes, or independent noise in each channel and split. No r is given."
            ) from None
        if self._model.tests.missed_grossly:
            result = result.assign(detected=False)
        about_splits = ["The splits share no noise, which is measured from their differences."] * (splits > 1)
        assumptions = [*maps.assumptions, *self._notes["assumptions"], *about_splits, *result.assumptions]
        return result.assign_attrs(assumptions=assumptions)


def _refuse(faults: Sequence[str]) -> None:
    if any(faults):
        raise UserError(". ".join([*filter(None, faults), "No r is given."]))


def _why_no_fit(fit: CrossFit | None) -> str:
    if fit is None:
        return "this Galaxy is too bright for its foreground model"
    return f"its model does not fit the cross-spectra (p = {fit.goodness_of_fit['p_value']:.1g})"

"""What `parametric` finds in each test sky."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcsim.bmode.harmonics import count_modes
from hpcsim.bmode.pipeline.assembly import Assembly
from hpcsim.bmode.pipeline.layout import chunked, coverage_settings, fit_shapes
from hpcsim.bmode.pipeline.stored import Skies, stacked_rows
from hpcsim.bmode.sky.observe import BLOCK, blocks, first_blocks
from hpcsim.bmode.sky.sets import SkySet
from hpcsim.bmode.sky.survey.coverage import ObservedAlm
from hpcsim.bmode.theory import Theory
from hpcsim.engine.arrays import Arrays
from hpcsim.engine.job import recorded
from hpcsim.engine.report.intervals import LIMITS
from hpcsim.engine.study import Group, Reader, Variable

if TYPE_CHECKING:
    from hpcsim.bmode.inference.checks.e_modes import EModeTest
    from hpcsim.bmode.inference.parametric import Parametric

PREFIX = "parametric-"  # of its groups, before the name of each test set
METHOD = 1
MOST_SKIES = 300  # of each case, since a fit of many channels is slow
_MODES_PER_TASK = 2_000_000


class ParametricStages:
    def __init__(self, assembly: Assembly, sets: Mapping[str, SkySet]) -> None:
        self._assembly, self._job, self._observatory = assembly, assembly.job, assembly.observatory
        self._sets = {name: one for name, one in sets.items() if one.grid}
        self._estimators: tuple[Parametric, EModeTest] | None = None

    @cached_property
    def why_not(self) -> str:
        from hpcsim.bmode.inference.parametric import why_not

        return why_not(self._observatory)

    @cached_property
    def _starts(self) -> list[int]:
        scales = self._observatory.scales
        return scales.edges[scales.step_bands[scales.low_steps] : -1]

    @cached_property
    def _shapes(self) -> dict[str, tuple[dict[str, int], str]]:
        channels = len(self._observatory.instrument)
        band, pair = {"band": len(self._starts)}, {"pair": channels * (channels + 1) // 2}
        shapes = fit_shapes(band) | {"bandpower_theory": (band, "uK_CMB^2"), "chi_square_ratio": ({}, "1")}
        return shapes | dict.fromkeys(["cross_spectra", "cross_spectra_sigma"], (band | pair, "uK_CMB^2"))

    def groups(self) -> list[Group]:
        job, shapes = self._job, self._shapes
        settings = {"method": METHOD, "errors": recorded(job.errors), "priors.r_max": job.priors.r_max}
        settings |= coverage_settings(job) | {"noise.splits": job.noise.splits}
        groups = []
        for name, one in self._sets.items():
            views = {"model": one.models} if one.crossed else {}
            variables = {key: Variable(views | axes, "float64", unit) for key, (axes, unit) in shapes.items()}
            variables["true_r"] = Variable({}, "float64", "1")
            most = _MODES_PER_TASK // (count_modes(self._observatory.reach) * views.get("model", 1))
            table = chunked(
                "sky", sum(map(len, first_blocks(one, MOST_SKIES))), variables, step=BLOCK, most=most
            )
            labels: dict[str, Any] = {"band": self._starts, "quantile": list(LIMITS)}
            labels |= {"model": one.foregrounds} if one.crossed else {}
            groups.append(Group(PREFIX + name, settings, [table], labels, source=name))
        return groups

    def _summary(self, sky: ObservedAlm, r: float, truth: np.ndarray) -> dict[str, Any]:
        """By the steps that `apply` takes. `truth` is the CMB's BB."""
        from hpcsim.bmode.inference.likelihood.cross import FitOptions

        assert self._estimators
        (parametric, e_mode_test), job = self._estimators, self._job
        measured = parametric.measure(sky.pure, sky.nulls, e_modes := e_mode_test(sky.pure))
        fit = parametric.fit(measured, FitOptions(lensing=job.sky.lensing, r_max=job.priors.r_max))
        known = {"refused": bool(e_modes.fault), "cross_spectra": measured.bandpowers}
        if fit is None:
            unknown = {name: np.full(list(axes.values()), np.nan) for name, (axes, _) in self._shapes.items()}
            return unknown | known | {"detected": False, "p_value": 0.0}
        known |= {name: posterior.quantiles for name, posterior in fit.posteriors._asdict().items()}
        quality, bands = fit.goodness_of_fit, fit.bandpowers
        return known | {
            "r_unbounded": fit.r_unbounded,
            "r_sigma_at_truth": parametric.r_sigma_at(r, measured, fit),
            "detected": fit.is_detected and e_modes.is_clear,
            "p_value": quality["p_value"] * fit.has_settled,
            "chi_square_ratio": quality["chi_square"] / quality["degrees_of_freedom"],
            "bandpowers": bands.cl,
            "bandpower_sigma": np.sqrt(bands.covariance.diagonal()),
            "bandpower_theory": bands.windows @ truth,
            "cross_spectra_sigma": parametric.spectra.sigma_under_one_galaxy(measured, fit.model, truth),
        }

    def scores(self, group: str, rows: range, sims: Reader) -> Arrays:
        from hpcsim.bmode.inference.checks.e_modes import EModeTest
        from hpcsim.bmode.inference.parametric import Parametric

        observatory, calibration = self._observatory, self._job.errors.calibration
        sky_set = replace(self._sets[group.removeprefix(PREFIX)], as_maps=False)
        skies, chosen = Skies(self._assembly, sky_set, sims, with_e=True), first_blocks(sky_set, MOST_SKIES)
        theory = Theory(skies.read("theory"), skies.read("theory_e"))
        self._estimators = self._estimators or (
            Parametric(observatory, theory, calibration),
            EModeTest(theory.e_spectrum(0)[: observatory.lmax - 1], observatory.coverage, calibration),
        )
        found = []
        for block in (chosen[own.start // BLOCK] for own in blocks(rows)):
            ((_, views),) = skies.seen(block, plain=False)
            for row, r in enumerate(skies.read("r", block)):
                own = [
                    self._summary(view.map(itemgetter(row)), r, sky_set.spectrum(theory, r)) for view in views
                ]
                found.append((stacked_rows(own) if sky_set.crossed else own[0]) | {"true_r": r})
        return stacked_rows(found)

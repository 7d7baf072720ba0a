"""Every estimator on every test case of a finished run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from hpcsim.bmode.harmonics import Modes, count_modes
from hpcsim.bmode.inference.cleaning.needlet import NeedletCleaner
from hpcsim.bmode.inference.spectra.paper import Paper, Read
from hpcsim.bmode.report.scores import (
    EstimatedCl,
    bias_by_step,
    score,
    score_bands,
    score_fits,
    score_parametric,
)
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.sets import CALIBRATION_LIMITS, SkySet
from hpcsim.bmode.theory import Theory
from hpcsim.engine.report.intervals import by_limit, is_covered, rank_p_value
from hpcsim.engine.study import Results

# The needlet weights of a foreground's first skies give the noise bias of all: enough for these modes, within a limit.
_NOISE_MODES, _MOST_NOISE_SKIES = 30_000, 20


@dataclass(frozen=True)
class Case:
    """The realizations of one foreground and one r."""

    foreground: str
    r: float
    lensing: float | None  # the true amplitude; None for a spectrum that is not the theory's
    is_stress: bool
    cosmic_variance: np.ndarray  # the standard deviation of `truth`
    truth: np.ndarray  # (realization, step), on the whole sky
    estimates: dict[str, EstimatedCl]
    scores: dict[str, dict[str, float]]
    fits: dict[str, Read]  # what each estimator of r made of the realizations, by its name in scored.zarr

    @property
    def label(self) -> str:
        return f"{self.foreground} at r = {self.r:g}"

    @property
    def found(self) -> Read:
        """By the estimator that answers."""
        return next(iter(self.fits.values()))

    def is_covered(self, network: str) -> np.ndarray:
        """Whether its 68% interval holds the true C_ell, (realization, step)."""
        interval = self.estimates[network].interval
        assert interval
        return is_covered(interval, self.truth)

    def limits(self, name: str) -> dict[str, np.ndarray]:
        """Of each realization's posterior of r, r_fixed_lensing or lensing."""
        return by_limit(self.found(name))


def _part(read: Read, where: Any, name: str) -> np.ndarray:
    return read(name)[where]


class Assessment:
    def __init__(
        self,
        observatory: Observatory,
        sets: dict[str, SkySet],
        results: Results,
        *,
        estimators: Sequence[str],
        parametric_groups: Mapping[str, str],
        why_not_parametric: str,
        methods: Sequence[str],
        needlet_bias: float,
        needlet_group: str,
        robust_map: np.ndarray | None,
        draw: Callable[[int, int], tuple[Modes, Modes, Modes | None]],
    ) -> None:
        """`methods` are the ILCs that the test grid has beside the pixel ILC.

        `draw` gives the channels, the CMB and the nulls of one of the grid's realizations and foregrounds.
        `robust_map` is that estimator's pure harmonics of the first.
        """
        self._needlet, self._needlet_group = NeedletCleaner(observatory, needlet_bias), needlet_group
        self._draw, self.robust_map = draw, robust_map
        self.observatory, self.sets, self.results, self._methods = observatory, sets, results, methods
        self.theory = Theory(results.sims.read("train", "theory")).up_to(observatory.lmax)
        self.ell = observatory.scales.ell
        self.networks = [name for name in ("robust", "paper") if name in estimators]
        if (
            not why_not_parametric
            and np.isnan(results.scored.read(parametric_groups["evaluation"], "r")).all()
        ):
            why_not_parametric = "every test sky is too bright for its foreground model"
        self.why_not_parametric, self._parametric_groups = why_not_parametric, parametric_groups
        self.fitters = ["robust"] * ("robust" in estimators) + ["parametric"] * (
            not why_not_parametric
        )  # of r
        self._paper = Paper(observatory, results.model("paper")) if "paper" in estimators else None

    def sky(self, realization: int, model: int) -> tuple[np.ndarray, np.ndarray]:
        """The pure B harmonics of a test sky's channels and of its CMB, with no window."""
        (channels, cmb, _), pure = self._draw(realization, model), self.observatory.coverage.pure
        return pure(channels.b, self.observatory.beams), pure(cmb.b)

    @cached_property
    def _needlet_noise(self) -> np.ndarray:
        """(foreground, ell). The weights are not stored, so they are found again for the first skies."""
        observatory, grid = self.observatory, self.sets["evaluation"]
        rows = range(min(-(-_NOISE_MODES // count_modes(observatory.lmax)), _MOST_NOISE_SKIES, grid.size))
        return np.mean(
            [[self._needlet.noise(self.sky(row, m)[0]) for m in range(grid.models)] for row in rows], axis=0
        )

    def _estimates(
        self, sky_set: SkySet, model: int, read: Read, theory: np.ndarray
    ) -> dict[str, EstimatedCl]:
        ilc = read("cl_ilc")
        estimates = {
            "theory": EstimatedCl(np.broadcast_to(theory, ilc.shape)),
            "ilc": EstimatedCl(ilc),
            "ilc-debiased": EstimatedCl(ilc - read("weights") ** 2 @ self.observatory.noise),
        }
        for method in self._methods if sky_set.crossed else ():
            estimates[f"ilc-{method}"] = EstimatedCl(read(f"cl_{method}"))
            noise = self._needlet_noise[model] if method == "needlet" else read(f"noise_{method}")
            estimates[f"ilc-{method}-debiased"] = EstimatedCl(read(f"cl_{method}") - noise)
        return estimates | ({"paper": EstimatedCl(*self._paper(read))} if self._paper else {})

    def _cases(self, sky_set: SkySet) -> Iterator[Case]:
        scales, lensing = self.observatory.scales, None if sky_set.bump else sky_set.lensing * sky_set.has_cmb
        stored, scored = (
            cache(partial(store.read, sky_set.name)) for store in (self.results.reduced, self.results.scored)
        )
        parametric = cache(partial(self.results.scored.read, self._parametric_groups[sky_set.name]))
        needlet = cache(partial(self.results.scored.read, self._needlet_group))
        for model, label in enumerate(sky_set.foregrounds if sky_set.crossed else [sky_set.label]):
            for r in sky_set.grid:
                rows = np.flatnonzero(stored("r") == r)
                read, found = (
                    partial(_part, arrays, (rows, model) if sky_set.crossed else rows)
                    for arrays in (stored, scored)
                )
                theory, steps = sky_set.spectrum(self.theory, r), scales.step_averages
                truth, spread = (
                    stored("cl_true")[rows] @ steps.T,
                    np.sqrt(2 / scales.step_modes) * (steps @ theory),
                )
                estimates = {
                    k: one.averaged(steps) for k, one in self._estimates(sky_set, model, read, theory).items()
                }
                if "robust" in self.networks:
                    cl, sigma = found("cl"), found("cl_sigma")
                    estimates["robust"] = EstimatedCl(cl, (cl - sigma, cl + sigma))
                scores = {name: score(estimate, truth, spread) for name, estimate in estimates.items()}
                fits: dict[str, Read] = {}
                if "robust" in self.fitters:
                    fits["robust"] = found
                    scores["robust"] |= score_bands(found, truth @ scales.band_averages.T)
                    scores["robust"] |= score_fits(found, r, lensing)
                if "parametric" in self.fitters:
                    own = np.flatnonzero(parametric("true_r") == r)
                    fits["parametric"] = partial(_part, parametric, (own, model) if sky_set.crossed else own)
                    scores["parametric"] = score_parametric(fits["parametric"], r, lensing)
                if self._needlet_group and sky_set.crossed:
                    first = np.flatnonzero(needlet("true_r") == r)
                    scores["ilc-needlet-debiased"] |= score_fits(
                        partial(_part, needlet, (first, model)), r, lensing
                    )
                yield Case(label, r, lensing, not sky_set.crossed, spread, truth, estimates, scores, fits)

    @cached_property
    def cases(self) -> list[Case]:
        return [case for sky_set in self.sets.values() if sky_set.grid for case in self._cases(sky_set)]

    def grid(self, r: float | None = None) -> list[Case]:
        """The cases that are no stress tests, at one r or at all."""
        return [case for case in self.cases if not case.is_stress and r in (None, case.r)]

    @property
    def unfair_steps(self) -> int:
        """The lowest steps of a cut sky, where undoing the window magnifies an ILC's errors a hundredfold."""
        return self.observatory.scales.low_steps if self.observatory.cut else 0

    def fair_bias(self, cases: Sequence[Case], estimator: str) -> np.ndarray:
        """bias_cv of each case, without those steps."""
        biases = [bias_by_step(case.estimates[estimator], case.truth, case.cosmic_variance) for case in cases]
        return np.array(biases)[:, self.unfair_steps :].mean(axis=1)

    @cached_property
    def baseline(self) -> str:
        """The ILC with the least bias, in the geometric mean over the grid, of those whose noise is subtracted."""
        cases = self.grid()
        return min(
            (name for name in cases[0].scores if name.endswith("-debiased")),
            key=lambda name: np.log(self.fair_bias(cases, name)).mean(),
        )

    @property
    def _calibration_groups(self) -> dict[float, str]:
        """Of fresh skies with r flat up to each limit."""
        return {
            limit: group for limit in CALIBRATION_LIMITS if (group := f"calibration-{limit}") in self.sets
        }

    @cached_property
    def ranks(self) -> dict[float, np.ndarray]:
        """The rank of the true r in its posterior."""
        groups = self._calibration_groups.items()
        return {limit: self.results.scored.read(group, "r_rank") for limit, group in groups}

    @property
    def recovered(self) -> dict[float, tuple[np.ndarray, dict[str, np.ndarray]]]:
        """The true r of the same skies, and the limits of its posterior."""
        return {
            limit: (self.results.reduced.read(group, "r"), by_limit(self.results.scored.read(group, "r")))
            for limit, group in self._calibration_groups.items()
        }

    @cached_property
    def rank_p_values(self) -> dict[float, float]:
        return {limit: rank_p_value(ranks) for limit, ranks in self.ranks.items()}

    @cached_property
    def metrics(self) -> pd.DataFrame:
        rows = [
            (estimator, case.foreground, case.r, metric, value)
            for case in self.cases
            for estimator, scores in case.scores.items()
            for metric, value in scores.items()
        ]
        rows += [("robust", "random", limit, "r_rank_ks_p", p) for limit, p in self.rank_p_values.items()]
        return pd.DataFrame(rows, columns=["estimator", "foreground", "r", "metric", "value"])

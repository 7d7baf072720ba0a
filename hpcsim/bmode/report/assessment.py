"""Every estimator on every test case of a finished run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd

from hpcsim.bmode.inference.estimators import ESTIMATORS, Estimate, Read, Robust
from hpcsim.bmode.report.scores import score
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.sets import CALIBRATION_LIMITS, SkySet
from hpcsim.bmode.theory import Theory
from hpcsim.engine.report.intervals import rank_p_value
from hpcsim.engine.study import Results


@dataclass(frozen=True)
class Case:
    """The realizations of one foreground and one r."""

    foreground: str
    r: float
    is_stress: bool
    theory: np.ndarray  # at the case's own lensing amplitude
    truth: np.ndarray  # (realization, ell)
    estimates: dict[str, Estimate]
    scores: dict[str, dict[str, float]]


class Assessment:
    def __init__(
        self,
        observatory: Observatory,
        sets: dict[str, SkySet],
        results: Results,
        estimators: Sequence[str],
        methods: Sequence[str],
    ) -> None:
        """`methods` are the ILCs that the test grid has beside the pixel ILC."""
        self.observatory, self.sets, self.results, self._methods = observatory, sets, results, methods
        self.theory = Theory(results.sims.read("train", "theory"))
        names = [name for name in ("robust", "paper") if name in estimators]
        self.networks = {name: ESTIMATORS[name](observatory, results.model(name)) for name in names}
        self.best = names[0]

    def _estimates(self, sky_set: SkySet, read: Read, theory: np.ndarray) -> dict[str, Estimate]:
        ilc = read("cl_ilc")
        estimates = {
            "theory": Estimate(np.broadcast_to(theory, ilc.shape)),
            "ilc": Estimate(ilc),
            "ilc-debiased": Estimate(ilc - read("weights") ** 2 @ self.observatory.noise),
        }
        for method in self._methods if sky_set.crossed else ():
            estimates[f"ilc-{method}"] = Estimate(read(f"cl_{method}"))
            if method != "needlet":
                estimates[f"ilc-{method}-debiased"] = Estimate(read(f"cl_{method}") - read(f"noise_{method}"))
        return estimates | {name: network(read) for name, network in reversed(self.networks.items())}

    def _cases(self, sky_set: SkySet) -> Iterator[Case]:
        stored = cache(partial(self.results.reduced.read, sky_set.name))
        for model, label in enumerate(sky_set.foregrounds if sky_set.crossed else [sky_set.label]):
            for r in sky_set.grid:
                rows = np.flatnonzero(stored("r") == r)
                where = (rows, model) if sky_set.crossed else rows
                read: Read = lambda name: stored(name)[where]  # noqa: B023, E731 (used within this turn)
                theory, truth = self.theory.spectrum(r, lensing=sky_set.lensing), stored("cl_true")[rows]
                estimates = self._estimates(sky_set, read, theory)
                scores = {name: score(estimate, truth, theory, r) for name, estimate in estimates.items()}
                if isinstance(robust := self.networks.get("robust"), Robust):
                    scores["robust"]["refused"] = float(robust.range.is_refused(read("checks")).mean())
                kept = {name: replace(estimate, posterior=None) for name, estimate in estimates.items()}
                yield Case(label, r, not sky_set.crossed, theory, truth, kept, scores)

    @cached_property
    def cases(self) -> list[Case]:
        return [case for sky_set in self.sets.values() if sky_set.grid for case in self._cases(sky_set)]

    @cached_property
    def ranks(self) -> dict[float, np.ndarray]:
        """The rank of the true r in its posterior, on fresh skies with r flat up to each limit."""
        ranks = {}
        for limit in CALIBRATION_LIMITS:
            if (group := f"calibration-{limit}") in self.sets:
                read = partial(self.results.reduced.read, group)
                posterior = self.networks["robust"](read).posterior
                assert posterior
                ranks[limit] = posterior.rank(read("r"), limit=limit)
        return ranks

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

"""r from the needlet ILC's map of each test sky, by the road that `robust` takes."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcsim.bmode.pipeline import layout
from hpcsim.bmode.pipeline.assembly import Assembly
from hpcsim.bmode.pipeline.stored import Skies, stacked_rows
from hpcsim.bmode.sky.observe import BLOCK, blocks, first_blocks
from hpcsim.bmode.sky.sets import SkySet
from hpcsim.engine.arrays import Arrays
from hpcsim.engine.job import recorded
from hpcsim.engine.report.intervals import LIMITS
from hpcsim.engine.study import Group, Reader, Variable

if TYPE_CHECKING:
    from hpcsim.bmode.inference.estimate import Estimator

GROUP = "needlet-evaluation"
MOST_SKIES = 50  # of each case, since it is only a baseline


class NeedletStages:
    def __init__(self, assembly: Assembly, grid: SkySet) -> None:
        self._assembly, self._job, self._set = assembly, assembly.job, replace(grid, as_maps=False)
        self._blocks = first_blocks(grid, MOST_SKIES)
        self._estimator: Estimator | None = None

    def group(self) -> Group:
        job, grid, starts = self._job, self._set, self._assembly.observatory.scales.edges[:-1]
        variables = {
            name: Variable({"model": grid.models} | axes, "float64", unit)
            for name, (axes, unit) in layout.fit_shapes({"band": len(starts)}).items()
        } | {"true_r": Variable({}, "float64", "1")}
        settings = {"priors": recorded(job.priors), "ilc.needlet_bias": job.ilc.needlet_bias}
        table = layout.chunked("sky", sum(map(len, self._blocks)), variables, step=BLOCK, most=BLOCK)
        labels: dict[str, Any] = {"band": starts, "quantile": list(LIMITS), "model": grid.foregrounds}
        return Group(GROUP, settings | layout.coverage_settings(job), [table], labels, source=grid.name)

    def scores(self, rows: range, sims: Reader) -> Arrays:
        from hpcsim.bmode.inference.cleaning.needlet import NeedletCleaner
        from hpcsim.bmode.inference.estimate import Estimator

        observatory, skies = self._assembly.observatory, Skies(self._assembly, self._set, sims, with_e=True)
        cleaner, priors, found = NeedletCleaner(observatory, self._job.ilc.needlet_bias), skies.priors(), []
        estimator = self._estimator = self._estimator or Estimator(observatory, cleaner)
        for block in (self._blocks[own.start // BLOCK] for own in blocks(rows)):
            ((_, views),) = skies.seen(block, plain=False)
            for r, *own in zip(
                skies.read("r", block), *(estimator(view, priors) for view in views), strict=True
            ):
                summaries = stacked_rows([one.summary(self._set.spectrum(priors.theory, r)) for one in own])
                found.append(summaries | {"true_r": r, "refused": np.zeros(len(own))})
        return stacked_rows(found)

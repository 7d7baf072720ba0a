"""The stores of `robust`: the samples that it learns from, and what it finds in each test sky."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcsim.bmode.harmonics import count_modes, per_mode
from hpcsim.bmode.inference.checks.trained import Checks
from hpcsim.bmode.inference.cleaning.separation import Separator
from hpcsim.bmode.pipeline.assembly import Assembly
from hpcsim.bmode.pipeline.layout import chunked, coverage_settings, fit_shapes
from hpcsim.bmode.pipeline.stored import Skies, stacked_rows
from hpcsim.bmode.sky.observe import BLOCK, blocks
from hpcsim.bmode.sky.sets import SkySet
from hpcsim.engine.arrays import Arrays
from hpcsim.engine.job import recorded
from hpcsim.engine.report.intervals import LIMITS
from hpcsim.engine.streams import stream
from hpcsim.engine.study import Group, Reader, Results, Variable

if TYPE_CHECKING:
    from hpcsim.bmode.inference.estimate import Estimate
    from hpcsim.bmode.inference.robust import Robust

STORED_AS = {"ilc_alm": "rest", "noise_shape": "redness"}  # the fields of `Separated` with another name there
_MODES_PER_TASK = 500_000


class RobustStages:
    """Sets that are drawn like the training set are seen with the job's errors, and the others as they are."""

    def __init__(self, assembly: Assembly, sets: Mapping[str, SkySet]) -> None:
        self._assembly, self._job, self._observatory = assembly, assembly.job, assembly.observatory
        family: dict[str, Any] = {"flaws": self._job.errors.flaws, "noise_scatter": 0.0}
        self._sets = {
            name: replace(one, as_maps=False, **family if one.prior else {}) for name, one in sets.items()
        }
        self._estimator: Robust | None = None

    @cached_property
    def _separator(self) -> Separator:
        return Separator(self._observatory, self._job.errors.calibration)

    @cached_property
    def _blocks(self) -> list[range]:
        """Of the training set, spread over its Galaxies if they are more than are asked for."""
        every = range(0, size := self._sets["train"].size, BLOCK)
        count = min(len(every), self._job.training.robust.skies // BLOCK)
        ends = np.arange(count + 1) * len(every) // count
        # One at random from each stretch, since an even stride can miss every Galaxy of the validation split.
        starts = (
            every[index]
            for index in stream(self._job.seed, "train", "robust skies", 0).integers(ends[:-1], ends[1:])
        )
        end = size - size % 2 * (not self._job.is_retired)  # whole pairs
        return [range(start, min(start + BLOCK, end)) for start in starts if start < end]

    def samples_group(self) -> Group:
        job, observatory, size = self._job, self._observatory, sum(map(len, self._blocks))
        axes = {STORED_AS.get(name, name): own for name, own in Separator.axes(observatory).items()}
        axes |= {"cmb": axes["rest"], "checks": {"check": 4 * len(observatory.instrument) - 1}}
        variables = {name: Variable(own, "float32", "1") for name, own in axes.items()}
        variables["split"] = Variable({}, "int8", "0 training, 1 validation, 2 test")
        settings = {
            "method": job.robust_method,
            "errors": recorded(job.errors),
            "training.robust.skies": size,
        }
        settings |= coverage_settings(job) | {"noise.splits": job.noise.splits}
        return Group("robust", settings, [chunked("sky", size, variables, step=BLOCK)], source="train")

    def samples(self, rows: range, sims: Reader) -> Arrays:
        skies, parts = Skies(self._assembly, self._sets["train"], sims, with_e=True), []
        for block in (self._blocks[own.start // BLOCK] for own in blocks(rows)):
            (batch,) = skies.batches(block)
            # Each odd sky takes the Galaxy of the one before, as the loss needs.
            cmb, (sky,) = skies.see(
                replace(batch, views=[[one for one in batch.views[0][::2] for _ in range(2)]])
            )
            separated, details = self._separator(sky)
            cmb /= self._separator.unit * per_mode(np.sqrt(separated.noise_shape))
            arrays = {
                STORED_AS.get(name, name): own for name, own in separated._asdict().items() if own is not None
            }
            checks = Checks.measure(details["covariances"], self._separator.finest_noise).pack()
            parts.append(
                arrays | {"cmb": cmb, "checks": checks, "split": skies.set.split(block)[::2].repeat(2)}
            )
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def scored_groups(self) -> list[Group]:
        scales, groups = self._observatory.scales, []
        edges, cost = scales.edges, count_modes(self._observatory.reach)
        shapes = dict.fromkeys(["cl", "cl_sigma"], ({"ell": len(scales.ell)}, "uK_CMB^2"))
        shapes |= fit_shapes({"band": len(edges) - 1}) | {"r_rank": ({}, "1")}
        if self._job.is_retired:
            del shapes["r_sigma_at_truth"]
        labels: dict[str, Any] = {"ell": scales.ell.tolist(), "band": edges[:-1], "quantile": list(LIMITS)}
        for name, one in self._sets.items():
            if name != "train":
                views = {"model": one.models} if one.crossed else {}
                variables = {
                    key: Variable(views | axes, "float64", unit) for key, (axes, unit) in shapes.items()
                }
                most = _MODES_PER_TASK // (cost * views.get("model", 1))
                table = chunked("sky", one.size, variables, step=BLOCK, most=most)
                own = labels | ({"model": one.foregrounds} if one.crossed else {})
                groups.append(
                    Group(name, {"priors": recorded(self._job.priors)}, [table], own, model="robust")
                )
        return groups

    def _robust(self, results: Results) -> Robust:
        from hpcsim.bmode.inference.robust import Robust

        calibration = self._job.errors.calibration
        self._estimator = self._estimator or Robust(self._observatory, results.model("robust"), calibration)
        return self._estimator

    def scores(self, group: str, rows: range, results: Results) -> Arrays:
        robust, skies = (
            self._robust(results),
            Skies(self._assembly, self._sets[group], results.sims, with_e=True),
        )
        priors = skies.priors()
        limit = priors.r_max
        if skies.set.prior:  # a test of ranks, whose skies all have the same tau
            limit = skies.set.prior.pieces[0].high
            priors = replace(priors, r_max=max(priors.r_max, limit), tau_sigma=0)

        def summary(estimate: Estimate, r: float) -> dict[str, Any]:
            return estimate.summary(skies.set.spectrum(priors.theory, r)) | {
                "cl": estimate.spectrum.cl,
                "cl_sigma": estimate.spectrum.sigma,
                "refused": robust.is_refused(estimate),
                "r_rank": estimate.fit.r.rank(r, limit=limit),
            }

        found = []
        for block, (_, views) in zip(blocks(rows), skies.seen(rows), strict=True):
            for r, *own in zip(
                skies.read("r", block), *(robust(view, priors) for view in views), strict=True
            ):
                summaries = [summary(estimate, r) for estimate in own]
                found.append(stacked_rows(summaries) if skies.set.crossed else summaries[0])
        return stacked_rows(found)

    def first_map(self, results: Results) -> np.ndarray:
        """The cleaned pure harmonics of the test grid's first sky."""
        skies = Skies(self._assembly, self._sets["evaluation"], results.sims, with_e=True)
        sky = self._observatory.see(skies.one(0)[0].map(itemgetter(None)))
        return next(self._robust(results).cleaner(sky)).b[0]

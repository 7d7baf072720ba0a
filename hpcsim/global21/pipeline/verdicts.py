"""The test of what `apply` calls: each test spectrum or scan is fitted without its signal and with it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hpcsim.engine.arrays import Arrays
from hpcsim.engine.parts import sources_in
from hpcsim.engine.report.intervals import LIMITS
from hpcsim.engine.streams import stream
from hpcsim.engine.study import Group, Results, Study, Table, Variable
from hpcsim.global21.sky.flaws import FLAWS, GROUP, flaw_k

if TYPE_CHECKING:
    from hpcsim.global21.pipeline.apply import Analyst

CASES = ("none", "signal")
LABELS = {"case": CASES, "quantile": list(LIMITS)}
_CHUNK = 10


class Mocks(NamedTuple):
    spectra_k: np.ndarray  # (realization, case, bin, channel)
    noise_k: np.ndarray  # (realization, bin, channel)
    depth_k: np.ndarray  # (realization)


def as_stored(job: Any, record: Callable[[str], Mapping[str, Any]]) -> Any:
    """A run that format 2 scored is whole without these verdicts. Running it again adds them."""
    first = job.instrument.cases[0] if hasattr(job, "instrument") else None
    old, new = (first, f"{first}-{GROUP}") if first else ("evaluation", GROUP)
    if not record(f"scored/{old}") or record(f"scored/{new}"):
        return job
    return job.model_copy(update={"evaluation": job.evaluation.model_copy(update={"verdicts": 0})})


def table(length: int, **more: Variable) -> Table:
    case = {"case": len(CASES)}
    variables = dict.fromkeys(["detected", "ln_bayes", "depth_mean"], Variable(case, "float64", "1"))
    variables["depth"] = Variable(case | {"quantile": len(LIMITS)}, "float64", "K")
    return Table("realization", length, _CHUNK, variables | more)


def group(job: Any, name: str, model: str, settings: Mapping[str, Any]) -> Group:
    count = min(job.evaluation.verdicts, job.evaluation.realizations)
    own = table(count, true_depth=Variable({}, "float64", "K"))
    return Group(name, {**settings, "verdicts": count}, [own], LABELS, source="evaluation", model=model)


def analyst(study: Study, job: Any, name: str, results: Results) -> Analyst:
    from hpcsim.global21.pipeline.apply import Analyst

    # Not the model file's own context, which is that of the job that it was last completed for.
    return Analyst(replace(results.model(name), context=study.context(name, results.sims)), sources_in(job))


def scores(analyst: Analyst, mocks: Mocks, rows: range, *, with_flaws: bool) -> Arrays:
    """Realizations take each of FLAWS in turn."""
    setup, found = analyst.setup, []
    weights = np.broadcast_to(setup.experiment.weights, mocks.noise_k.shape[1:])
    for row, pair, noise in zip(rows, mocks.spectra_k, mocks.noise_k, strict=True):
        rng = stream(setup.job.seed, GROUP, "posterior", row)
        flaw = flaw_k(
            FLAWS[row % len(FLAWS) * with_flaws], setup.experiment.frequency_mhz, pair[0], noise, rng
        )
        for spectra in pair + flaw:
            fit = analyst.fit([setup.measurement(spectra, weights, f"The test's realization {row}")], rng)
            depths = fit.family.depth_k(fit.unit)
            limits = np.quantile(depths, list(LIMITS.values()))
            found.append((fit.verdict == "detected", fit.ln_bayes, depths.mean(), limits))
    columns = (
        np.reshape(own, (len(rows), len(CASES), *np.shape(own)[1:])) for own in zip(*found, strict=True)
    )
    names = "detected", "ln_bayes", "depth_mean", "depth"
    return dict(zip(names, columns, strict=True), true_depth=mocks.depth_k)

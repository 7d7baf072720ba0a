"""What the robust estimator finds in each test spectrum, under the job's own foreground and noise."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hpcsim.engine.arrays import Arrays
from hpcsim.engine.streams import stream
from hpcsim.engine.study import Results, Table, Variable
from hpcsim.global21.inference.likelihood import compress
from hpcsim.global21.inference.modes import SignalModes
from hpcsim.global21.inference.posterior import Effort, infer_posterior
from hpcsim.global21.pipeline.settings import Evaluation, Global21Job
from hpcsim.global21.report.scores import ESTIMATORS, Summary
from hpcsim.global21.sky.cases import Case

if TYPE_CHECKING:
    from hpcsim.global21.inference.sampling import Posterior

_BATCH = 16  # spectra whose particles fit the cache together, and which share a random stream
_EXAMPLES = 3


def table(case: Case, evaluation: Evaluation) -> Table:
    variables = {"converged": Variable({}, "int8", "1")}
    sizes = {"parameter": len(case.experiment.names)}, {"target": case.experiment.target_count}
    for prefix, axis in zip(ESTIMATORS.values(), sizes, strict=True):
        variables |= {
            f"{prefix}{name}": Variable(axis, "float64", "various")
            for name in ("estimates", "means", "ranks")
        }
        variables[f"{prefix}signal_rms_mk"] = Variable({}, "float64", "mK")
    chunk = _BATCH * int(np.clip(evaluation.realizations // (8 * _BATCH), 1, 16))
    return Table("realization", evaluation.realizations, chunk, variables)


def _posteriors(
    job: Global21Job, case: Case, index: int, modes: SignalModes, rows: range, results: Results
) -> Iterator[tuple[Posterior, np.ndarray]]:
    """Of each batch, with the network's own samples."""
    from hpcsim.global21.inference.networks import MixtureNetwork

    experiment, spectra = case.experiment, results.reduced.read("evaluation", "spectrum", rows)[:, index]
    network = MixtureNetwork.of(results.model(case.model), experiment.target_count)
    effort = Effort(**job.evaluation.model_dump(include={"starts", "particles", "moves"}))
    for start in range(0, len(rows), _BATCH):
        rng = stream(job.seed, "evaluation", "posterior", (rows.start + start) // _BATCH)
        likelihood = compress(experiment, modes, spectra[start : start + _BATCH])
        mixture = network.predict(likelihood.features())
        posterior = infer_posterior(likelihood, mixture, effort=effort, rng=rng)
        yield posterior, experiment.from_unit(mixture.draw(effort.particles, rng))


def scores(
    job: Global21Job, case: Case, index: int, modes: SignalModes, rows: range, results: Results
) -> Arrays:
    truth = results.reduced.read("evaluation", "parameters", rows)[:, index, : len(case.experiment.names)]
    posteriors, alone = zip(*_posteriors(job, case, index, modes, rows, results), strict=True)
    found = {"converged": np.concatenate([one.converged for one in posteriors])}
    for prefix, samples in zip(
        ESTIMATORS.values(), ([one.samples for one in posteriors], alone), strict=True
    ):
        parts = [
            vars(Summary.of(case.experiment, own, truth[n * _BATCH :][:_BATCH]))
            for n, own in enumerate(samples)
        ]
        found |= {f"{prefix}{name}": np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return found


def examples(job: Global21Job, case: Case, index: int, modes: SignalModes, results: Results) -> np.ndarray:
    """Samples (spectrum, sample, parameter) for the first few."""
    rows = range(min(_EXAMPLES, job.evaluation.realizations))
    return next(_posteriors(job, case, index, modes, rows, results))[0].samples

"""Each recipe's network, with the data and the schedule that train it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from hpcsim.engine.study import Reader
from hpcsim.engine.training.lesson import Lesson, Samples, Schedule, statistics
from hpcsim.global21.inference.likelihood import FEATURES
from hpcsim.global21.inference.networks import MixtureNetwork, PaperNetwork, paper_outputs
from hpcsim.global21.inference.sampling import logit
from hpcsim.global21.pipeline.settings import Global21Job
from hpcsim.global21.sky.experiment import Experiment


def _split(
    job: Global21Job, reduced: Reader, name: str, case: int, target: Callable[[np.ndarray], np.ndarray]
) -> list[Samples]:
    """The training samples, and the last share for validation."""
    count = job.simulation.realizations
    edge = count - max(1, round(job.training.validation_share * count))

    def pieces(start: int, stop: int) -> Iterator[list[np.ndarray]]:
        for span in reduced.spans("train", name):
            if rows := range(max(span.start, start), min(span.stop, stop)):
                yield [
                    reduced.read("train", name, rows)[:, case],
                    target(reduced.read("train", "parameters", rows)[:, case]),
                ]

    return [partial(pieces, 0, edge), partial(pieces, edge, count)]


def paper_lesson(
    job: Global21Job, experiment: Experiment, reduced: Reader, *, case: int, epochs: int
) -> Lesson:
    outputs = paper_outputs(experiment)
    train, validation = _split(job, reduced, "spectrum", case, lambda parameters: parameters[:, :outputs])
    network = PaperNetwork(len(experiment.frequency_mhz), outputs)
    network.fit_scalers(*statistics(train()))
    schedule = Schedule(
        learning_rate=job.training.learning_rate,
        batch_size=job.training.batch_size,
        max_epochs=epochs,
        seed=job.seed,
    )
    return Lesson(network=network, loss=network.loss, train=train, validation=validation, schedule=schedule)


def robust_lesson(
    job: Global21Job, experiment: Experiment, reduced: Reader, *, case: int, epochs: int
) -> Lesson:
    def logits(parameters: np.ndarray) -> np.ndarray:
        return logit(experiment.to_unit(parameters[:, : experiment.target_count])).astype(np.float32)

    train, validation = _split(job, reduced, "features", case, logits)
    shape = job.training.model_dump(include={"width", "layers", "components"})
    network = MixtureNetwork(FEATURES, experiment.target_count, **shape)
    network.fit_scalers(statistics(train(), cross=True)[0])
    schedule = Schedule(
        learning_rate=job.training.learning_rate,
        batch_size=job.training.batch_size,
        max_epochs=epochs,
        seed=job.seed,
        anneal=True,
        weight_decay=0.05,
        max_gradient_norm=2.0,
    )
    return Lesson(network=network, loss=network.loss, train=train, validation=validation, schedule=schedule)

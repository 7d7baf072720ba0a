"""Each recipe's network, with the data and the schedule that train it."""

import numpy as np
import torch

from hpcsim.engine.lesson import Lesson, Schedule
from hpcsim.global21.experiment import Experiment
from hpcsim.global21.likelihood import FEATURES
from hpcsim.global21.mixture import logit
from hpcsim.global21.networks import MixtureNetwork, PaperNetwork
from hpcsim.global21.settings import Global21Job


def paper_outputs(experiment: Experiment) -> int:
    return experiment.signal_count + len(experiment.foreground_ranges)


def paper_network(experiment: Experiment) -> PaperNetwork:
    return PaperNetwork(len(experiment.frequency_mhz), paper_outputs(experiment))


def robust_network(job: Global21Job, experiment: Experiment) -> MixtureNetwork:
    shape = job.training
    return MixtureNetwork(
        FEATURES, experiment.target_count, width=shape.width, layers=shape.layers, components=shape.components
    )


def _split(job: Global21Job, *arrays: np.ndarray) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    held = max(1, round(job.training.validation_share * len(arrays[0])))
    return [torch.tensor(array[:-held]) for array in arrays], [
        torch.tensor(array[-held:]) for array in arrays
    ]


def paper_lesson(
    job: Global21Job, experiment: Experiment, spectra_k: np.ndarray, parameters: np.ndarray, *, epochs: int
) -> Lesson:
    train, validation = _split(job, spectra_k, parameters[:, : paper_outputs(experiment)])
    network = paper_network(experiment)
    network.fit_scalers(*train)
    schedule = Schedule(
        learning_rate=job.training.learning_rate,
        batch_size=job.training.batch_size,
        max_epochs=epochs,
        seed=job.seed,
    )
    return Lesson(network=network, loss=network.loss, train=train, validation=validation, schedule=schedule)


def robust_lesson(
    job: Global21Job, experiment: Experiment, features: np.ndarray, parameters: np.ndarray, *, epochs: int
) -> Lesson:
    logits = logit(experiment.to_unit(parameters[:, : experiment.target_count])).astype(np.float32)
    train, validation = _split(job, features, logits)
    network = robust_network(job, experiment)
    network.fit_scalers(train[0])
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

"""Each network, with the data and the schedule that train it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from hpcsim.bmode.inference.cleaning.network.learnt import skies_at_once
from hpcsim.bmode.inference.cleaning.network.loss import Loss
from hpcsim.bmode.inference.cleaning.separation import Separator
from hpcsim.bmode.inference.spectra.paper import Read, paper_input, paper_network
from hpcsim.bmode.pipeline.estimators.robust import STORED_AS
from hpcsim.bmode.pipeline.settings import BModeJob
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.sets import TRAIN, VALIDATION
from hpcsim.engine.streams import stream
from hpcsim.engine.study import Reader
from hpcsim.engine.training.lesson import Lesson, Schedule, statistics

CHECK_MARGIN = 0.15  # of a check's range in training, added on each side


def _pieces(
    reduced: Reader, arrays: Callable[[Read], Sequence[np.ndarray]], split: int
) -> Iterator[list[np.ndarray]]:
    for rows in reduced.spans("train", "split"):
        read = partial(reduced.read, "train", rows=rows)
        yield [array[read("split") == split].astype(np.float32) for array in arrays(read)]


def _seed(name: str, job: BModeJob) -> int:
    seed = int(stream(job.seed, "train", name, job.training.seed).integers(2**63))
    torch.manual_seed(seed)
    return seed


def paper_lesson(job: BModeJob, observatory: Observatory, reduced: Reader) -> Lesson:
    schedule = Schedule(
        max_epochs=job.training.max_epochs, seed=_seed("paper", job), **job.training.paper.model_dump()
    )
    network = paper_network(observatory)

    def spectra(read: Read) -> list[np.ndarray]:
        return [paper_input(observatory, read), np.log(read("cl_true"))]

    found = statistics(_pieces(reduced, spectra, TRAIN))
    scalers = [scaler.fit(one) for scaler, one in zip((network.inputs, network.targets), found, strict=True)]

    def scaled(read: Read) -> list[np.ndarray]:
        return [
            (array.astype(np.float32) - mean) / deviation
            for array, (mean, deviation) in zip(spectra(read), scalers, strict=True)
        ]

    train, validation = (partial(_pieces, reduced, scaled, split) for split in (TRAIN, VALIDATION))
    return Lesson(network=network, loss=network.loss, train=train, validation=validation, schedule=schedule)


def robust_lesson(job: BModeJob, observatory: Observatory, reduced: Reader) -> Lesson:
    settings = job.training.robust
    schedule = Schedule(
        max_epochs=min(settings.epochs, job.training.max_epochs),
        seed=_seed("robust", job),
        anneal=True,
        square_decay=0.99,
        max_gradient_norm=0.3,
        batch_size=-(-settings.batch_size // 2),
        **settings.model_dump(exclude={"epochs", "width", "skies", "batch_size"}),
    )
    network = Loss(observatory, settings.width, lensing=job.sky.lensing)

    def pieces(names: Sequence[str], *, is_validation: bool) -> Iterator[list[np.ndarray]]:
        for rows in reduced.spans("robust", "split"):
            chosen = (reduced.read("robust", "split", rows) == VALIDATION) == is_validation
            yield [reduced.read("robust", STORED_AS.get(name, name), rows)[chosen] for name in names]

    (checks,) = statistics(pieces(["checks"], is_validation=False))
    margin = CHECK_MARGIN * (checks.high - checks.low)
    network.lowest.copy_(torch.from_numpy(checks.low - margin))
    network.highest.copy_(torch.from_numpy(checks.high + margin))

    def pairs(is_validation: bool) -> Iterator[list[np.ndarray]]:
        for piece in pieces(["cmb", *Separator.axes(observatory)], is_validation=is_validation):
            yield [array.reshape(-1, 2, *array.shape[1:]) for array in piece]

    train, validation = partial(pairs, False), partial(pairs, True)
    at_once = -(-skies_at_once(observatory.lmax) // 2)
    return Lesson(
        network=network, loss=network, train=train, validation=validation, schedule=schedule, at_once=at_once
    )

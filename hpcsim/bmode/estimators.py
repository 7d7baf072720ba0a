"""The networks as estimators: their lessons, and their estimates for reduced skies."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from hpcsim.bmode.checks import TrainedRange
from hpcsim.bmode.features import Features
from hpcsim.bmode.networks import PaperNetwork, RobustNetwork
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.posterior import Posterior, cell_centres, cell_edges
from hpcsim.bmode.priors import PRIORS
from hpcsim.bmode.sets import TRAIN, VALIDATION
from hpcsim.engine.lesson import Lesson, Model, Schedule
from hpcsim.engine.streams import stream

Read = Callable[[str], np.ndarray]  # a reduced array by name, with the sky as its first axis
CHECK_MARGIN = 0.15  # of a check's range in training, added on each side


@dataclass(frozen=True)
class Estimate:
    """C_ell (sky, ell) in µK². Networks add the ends of its 68% interval, and robust the posterior of r."""

    cl: np.ndarray
    interval: tuple[np.ndarray, np.ndarray] | None = None
    posterior: Posterior | None = None


def _tensor(values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _paper_input(observatory: Observatory, read: Read) -> torch.Tensor:
    return _tensor(np.log(read("pseudo_cl_ilc" if observatory.is_masked else "cl_ilc")))


def _paper_network(observatory: Observatory) -> PaperNetwork:
    return PaperNetwork(len(observatory.ell), observatory.mask_weights)


def _robust_network(observatory: Observatory) -> RobustNetwork:
    job, axes = observatory.job, Features(observatory).axes
    return RobustNetwork(
        axes, job.training.robust.width, PRIORS[job.simulation.r_prior], observatory.mask_weights
    )


def lesson(name: str, observatory: Observatory, read: Read) -> Lesson:
    training = observatory.job.training
    seed = int(stream(observatory.job.seed, "train", name, training.seed).integers(2**63))
    torch.manual_seed(seed)
    train, validation = (torch.from_numpy(read("split") == split) for split in (TRAIN, VALIDATION))
    target = _tensor(np.log(read("cl_true")))
    network: PaperNetwork | RobustNetwork
    if name == "paper":
        network, log_cl = _paper_network(observatory), _paper_input(observatory, read)
        network.inputs.fit(log_cl[train])
        network.targets.fit(target[train])
        data = [network.inputs(log_cl), network.targets(target)]
        schedule = Schedule(max_epochs=training.max_epochs, seed=seed, **training.paper.model_dump())
    else:
        network = _robust_network(observatory)
        data = [_tensor(read("spectra")), _tensor(read("summary")), target, _tensor(read("r"))]
        network.summary.fit(data[1][train])
        network.targets.fit(target[train])
        low, high = _tensor(read("checks"))[train].aminmax(dim=0)
        network.lowest.copy_(low - CHECK_MARGIN * (high - low))
        network.highest.copy_(high + CHECK_MARGIN * (high - low))
        schedule = Schedule(
            max_epochs=min(training.robust.epochs, training.max_epochs),
            seed=seed,
            anneal=True,
            max_gradient_norm=5.0,
            **training.robust.model_dump(exclude={"epochs", "width"}),
        )
    return Lesson(
        network=network,
        loss=network.loss,
        train=[tensor[train] for tensor in data],
        validation=[tensor[validation] for tensor in data],
        schedule=schedule,
    )


def _log_normal(mean: torch.Tensor, deviation: torch.Tensor, posterior: Posterior | None = None) -> Estimate:
    m, s = mean.double().numpy(), deviation.double().numpy()
    return Estimate(np.exp(m + s**2 / 2), (np.exp(m - s), np.exp(m + s)), posterior)


class Paper:
    def __init__(self, observatory: Observatory, model: Model) -> None:
        self._observatory, self.network = observatory, model.load_into(_paper_network(observatory))

    def __call__(self, read: Read) -> Estimate:
        return _log_normal(*self.network(_paper_input(self._observatory, read)))


class Robust:
    def __init__(self, observatory: Observatory, model: Model) -> None:
        self.network = model.load_into(_robust_network(observatory))
        self.range = TrainedRange(model.state["lowest"], model.state["highest"], observatory.instrument)

    def __call__(self, read: Read) -> Estimate:
        mean, deviation, mixture = self.network(_tensor(read("spectra")), _tensor(read("summary")))
        cells = _tensor(cell_centres(cell_edges()))
        values = torch.cat([self.network.log_likelihood(part, cells) for part in mixture.split(256)])
        return _log_normal(mean, deviation, Posterior.from_log_likelihood(values.double().numpy()))


ESTIMATORS: dict[str, type[Paper | Robust]] = {"paper": Paper, "robust": Robust}

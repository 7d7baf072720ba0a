"""The networks as estimators of reduced skies."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from hpcsim.bmode.inference.checks import TrainedRange
from hpcsim.bmode.inference.features import Features
from hpcsim.bmode.inference.networks import PaperNetwork, RobustNetwork
from hpcsim.bmode.inference.posterior import Posterior, cell_centres, cell_edges
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.priors import Prior, flat
from hpcsim.bmode.theory import R_MAX
from hpcsim.engine.training.model import Model

Read = Callable[[str], np.ndarray]  # a reduced array by name, with the sky as its first axis


@dataclass(frozen=True)
class Estimate:
    """C_ell (sky, ell) in µK². Networks add the ends of its 68% interval, and robust the posterior of r."""

    cl: np.ndarray
    interval: tuple[np.ndarray, np.ndarray] | None = None
    posterior: Posterior | None = None


def _tensor(values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)


def paper_input(observatory: Observatory, read: Read) -> np.ndarray:
    return np.log(read("pseudo_cl_ilc" if observatory.is_masked else "cl_ilc"))


def paper_network(observatory: Observatory) -> PaperNetwork:
    return PaperNetwork(len(observatory.ell), observatory.mask_weights)


def robust_network(observatory: Observatory, width: int, prior: Prior) -> RobustNetwork:
    """Only the loss depends on the prior."""
    return RobustNetwork(Features(observatory).axes, width, prior, observatory.mask_weights)


def _log_normal(mean: torch.Tensor, deviation: torch.Tensor, posterior: Posterior | None = None) -> Estimate:
    m, s = mean.double().numpy(), deviation.double().numpy()
    return Estimate(np.exp(m + s**2 / 2), (np.exp(m - s), np.exp(m + s)), posterior)


class Paper:
    def __init__(self, observatory: Observatory, model: Model) -> None:
        self._observatory, self.network = observatory, model.load_into(paper_network(observatory))

    def __call__(self, read: Read) -> Estimate:
        return _log_normal(*self.network(_tensor(paper_input(self._observatory, read))))


class Robust:
    def __init__(self, observatory: Observatory, model: Model) -> None:
        self.network = model.load_into(
            robust_network(observatory, len(model.state["first.bias"]), flat(R_MAX))
        )
        self.range = TrainedRange(model.state["lowest"], model.state["highest"], observatory.instrument)

    def __call__(self, read: Read) -> Estimate:
        mean, deviation, mixture = self.network(_tensor(read("spectra")), _tensor(read("summary")))
        cells = _tensor(cell_centres(cell_edges()))
        values = torch.cat([self.network.log_likelihood(part, cells) for part in mixture.split(256)])
        return _log_normal(mean, deviation, Posterior.from_log_likelihood(values.double().numpy()))


ESTIMATORS: dict[str, type[Paper | Robust]] = {"paper": Paper, "robust": Robust}

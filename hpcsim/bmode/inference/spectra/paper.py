"""The paper's network, which gives a log-normal posterior for the realization's own C_ell from the ILC's."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.engine.training.lesson import Statistics
from hpcsim.engine.training.model import Model

Read = Callable[[str], np.ndarray]  # a reduced array by name, with the sky as its first axis


class Scaler(nn.Module):
    """Standardises with the mean and deviation of the training split."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("deviation", torch.ones(shape))

    def fit(self, found: Statistics) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the deviation, for scaling on the host."""
        mean, deviation = (
            found.mean.astype(np.float32),
            np.sqrt(found.variance.clip(1e-12)).astype(np.float32),
        )
        self.mean.copy_(torch.from_numpy(mean))
        self.deviation.copy_(torch.from_numpy(deviation))
        return mean, deviation

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation


def heteroscedastic_loss(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    """The paper's eq. 11, for each sample."""
    return (torch.exp(-log_variance) * (target - mean) ** 2 + log_variance).mean(dim=-1) / 2


class PaperNetwork(nn.Module):
    """46-100-128-92 for the paper's multipoles: log C_ell of the pixel ILC in, means and log-variances out."""

    def __init__(self, multipoles: int, mask: np.ndarray) -> None:
        super().__init__()
        self.inputs, self.targets = Scaler(multipoles), Scaler(multipoles)
        layers = [nn.Linear(*sizes) for sizes in pairwise([multipoles, 100, 128, 2 * multipoles])]
        for layer in layers:
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
        self.layers = nn.Sequential(
            layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True), layers[2]
        )
        self.register_buffer("mask", torch.tensor(mask))

    def loss(self, scaled_input: Tensor, scaled_target: Tensor) -> Tensor:
        mean, log_variance = self.layers(scaled_input).chunk(2, dim=-1)
        return heteroscedastic_loss(mean, log_variance, scaled_target)

    def forward(self, log_cl: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation of log C_ell."""
        mean, log_variance = self.layers(self.inputs(log_cl)).chunk(2, dim=-1)
        return mean * self.targets.deviation + self.targets.mean, (
            log_variance / 2
        ).exp() * self.targets.deviation


def paper_input(observatory: Observatory, read: Read) -> np.ndarray:
    return np.log(read("pseudo_cl_ilc" if observatory.cut else "cl_ilc"))


def paper_network(observatory: Observatory) -> PaperNetwork:
    return PaperNetwork(len(observatory.ell), observatory.mask_weights)


class Paper:
    def __init__(self, observatory: Observatory, model: Model) -> None:
        self._observatory, self.network = observatory, model.load_into(paper_network(observatory))

    def __call__(self, read: Read) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """C_ell (sky, ell) in µK², and the ends of its 68% interval."""
        inputs = torch.tensor(paper_input(self._observatory, read), dtype=torch.float32)
        m, s = (values.double().numpy() for values in self.network(inputs))
        return np.exp(m + s**2 / 2), (np.exp(m - s), np.exp(m + s))

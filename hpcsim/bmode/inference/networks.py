"""The two networks. Each gives a log-normal posterior for the realization's own C_ell."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from hpcsim.bmode.inference import posterior
from hpcsim.bmode.sky.priors import Prior
from hpcsim.engine.training.lesson import Statistics

COMPONENTS = 3  # of the likelihood of r
SPECTRUM_WEIGHT = 10.0  # of the mean loss of a multipole, against that of r
_TRAINING_CELLS = 192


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


class RobustNetwork(nn.Module):
    """Reads the summary, and gives the likelihood of r and a recipe for each multipole.

    The recipe has the form of a Wiener filter: a share of each ILC's spectrum at that multipole, plus the
    power that the filter is expected to miss. So the layers need not carry each multipole's own scatter.
    """

    lowest: Tensor
    highest: Tensor
    _cells: Tensor
    _log_prior: Tensor

    def __init__(self, axes: dict[str, dict[str, int]], width: int, prior: Prior, mask: np.ndarray) -> None:
        super().__init__()
        (self._multipoles, ilcs), features = axes["spectra"].values(), axes["summary"]["feature"]
        self.summary, self.targets = Scaler(features), Scaler(self._multipoles)
        self.first = nn.Linear(features, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.recipe, self.mixture = (
            nn.Linear(width, (ilcs + 3) * self._multipoles),
            nn.Linear(width, 3 * COMPONENTS),
        )
        with torch.no_grad():
            for layer in (self.recipe, self.mixture):
                layer.weight *= 0.1
            self.mixture.bias[:COMPONENTS] = torch.linspace(-0.5, 0.5, COMPONENTS)
        self.register_buffer("mask", torch.tensor(mask))
        for name in ("lowest", "highest"):  # of each check, for a sky to count as one of the family
            self.register_buffer(name, torch.zeros(axes["checks"]["check"]))
        edges = posterior.cell_edges(_TRAINING_CELLS)
        for name, values in (
            ("_cells", posterior.cell_centres(edges)),
            ("_log_prior", np.diff(prior.cdf(edges))),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)
        self._log_prior.log_()

    def forward(self, spectra: Tensor, summary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and the deviation of log C_ell, and the parameters that `log_likelihood` takes."""
        hidden = self.first(self.summary(summary))
        for block in self.blocks:
            hidden = hidden + block(nn.functional.silu(hidden))
        hidden = nn.functional.silu(hidden)
        recipe = self.recipe(hidden).unflatten(-1, (-1, self._multipoles))
        shares, rest = recipe.split([spectra.shape[-1], 3], dim=1)
        missed, log_deviation, slope = rest.unbind(1)
        relative = spectra.transpose(1, 2) - self.targets.mean
        seen = torch.exp((shares + relative - 3).clamp(max=30)).sum(dim=1)
        missed = missed - 1
        mean = torch.log(seen + torch.exp(missed.clamp(-30, 30)))
        deviation = torch.exp((log_deviation - 1.5 + slope * (mean - missed).clamp(max=4)).clamp(-7, 1.5))
        return mean + self.targets.mean, deviation, self.mixture(hidden)

    @staticmethod
    def log_likelihood(mixture: Tensor, r: Tensor) -> Tensor:
        """Up to a constant for each sky: Gaussians in log(r + R_SCALE). `r` is (point) or (sky, point)."""
        centre, log_width, log_height = mixture[..., None].chunk(3, dim=1)
        position = torch.log(r + posterior.R_SCALE).unsqueeze(-2) - math.log(0.005)
        z = (position - 2 * centre) / (0.015 + torch.exp(log_width - 1))
        return torch.logsumexp(log_height - z**2 / 2, dim=1)

    def loss(self, spectra: Tensor, summary: Tensor, log_cl: Tensor, r: Tensor) -> Tensor:
        """The likelihood is normalised under the training prior, so that it carries none of that prior."""
        mean, deviation, mixture = self(spectra, summary)
        evidence = torch.logsumexp(self.log_likelihood(mixture, self._cells) + self._log_prior, dim=-1)
        loss_r = evidence - self.log_likelihood(mixture, r[:, None])[:, 0]
        return loss_r + SPECTRUM_WEIGHT * heteroscedastic_loss(mean, 2 * deviation.log(), log_cl)

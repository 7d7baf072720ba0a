"""The networks: the paper's, the mixture that proposes a posterior, and the Gaussian of drift scans."""

import numpy as np
import torch
from torch import nn

from hpcsim.engine.training.lesson import Statistics
from hpcsim.engine.training.model import Model
from hpcsim.global21.inference.sampling import Mixture
from hpcsim.global21.sky.experiment import Experiment

_FARTHEST = 30
_MEAN_WEIGHT = 250.0
_LEAST_VARIANCE = 0.01  # of a scan's mode, over the noise's


def paper_outputs(experiment: Experiment) -> int:
    return experiment.signal_count + len(experiment.foreground_ranges)


class PaperNetwork(nn.Module):
    """Section 8: min-max scaled channels, two sigmoid layers of 18 and 14, min-max scaled parameters."""

    input_low: torch.Tensor
    input_span: torch.Tensor
    output_low: torch.Tensor
    output_span: torch.Tensor

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        layers = [nn.Linear(channels, 18), nn.Linear(18, 14), nn.Linear(14, outputs)]
        for layer in layers:  # Keras's defaults, which the paper used
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.layers = nn.Sequential(layers[0], nn.Sigmoid(), layers[1], nn.Sigmoid(), layers[2])
        for name, size in (("input", channels), ("output", outputs)):
            self.register_buffer(f"{name}_low", torch.zeros(size, dtype=torch.float64))
            self.register_buffer(f"{name}_span", torch.ones(size, dtype=torch.float64))

    def fit_scalers(self, spectra: Statistics, parameters: Statistics) -> None:
        self.input_low, self.input_span = torch.tensor(spectra.low), torch.tensor(spectra.high - spectra.low)
        self.output_low = torch.tensor(parameters.low)
        self.output_span = torch.tensor(parameters.high - parameters.low)

    def forward(self, spectra: torch.Tensor) -> torch.Tensor:
        return self.layers(((spectra - self.input_low) / self.input_span).float())

    def loss(self, spectra: torch.Tensor, parameters: torch.Tensor) -> torch.Tensor:
        scaled = ((parameters - self.output_low) / self.output_span).float()
        return (self(spectra) - scaled).square().mean(-1)

    def predict(self, spectra_k: np.ndarray) -> np.ndarray:
        return (self.output_low + self.output_span * self(torch.from_numpy(spectra_k))).numpy()


class MixtureNetwork(nn.Module):
    """From the features of a spectrum to a full-covariance Gaussian mixture over the targets' logits."""

    centre: torch.Tensor
    whitening: torch.Tensor

    def __init__(self, features: int, targets: int, *, width: int, layers: int, components: int) -> None:
        super().__init__()
        self.sizes = [1, targets, targets, targets * targets]
        self.first = nn.Linear(features, width)
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(layers - 1))
        self.last = nn.Linear(width, components * sum(self.sizes))
        self.last.weight.data *= 0.1
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("whitening", torch.eye(features))

    @classmethod
    def of(cls, model: Model, targets: int) -> MixtureNetwork:
        """With the shape that the stored weights have."""
        width, features = model.state["first.weight"].shape
        layers = 1 + sum(name.startswith("hidden") and name.endswith("bias") for name in model.state)
        components = len(model.state["last.bias"]) // (1 + targets) ** 2
        return model.load_into(cls(features, targets, width=width, layers=layers, components=components))

    def fit_scalers(self, features: Statistics) -> None:
        variance, axes = torch.linalg.eigh(
            torch.tensor(features.variance * features.count / (features.count - 1))
        )
        self.centre = torch.tensor(features.mean).float()
        self.whitening = (axes / (variance + 1e-3).sqrt()).float()

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        state = nn.functional.silu(self.first((features - self.centre) @ self.whitening))
        for layer in self.hidden:
            state = state + nn.functional.silu(layer(state))
        outputs = self.last(state).unflatten(-1, (-1, sum(self.sizes)))
        weights, means, log_scales, mixing = outputs.split(self.sizes, dim=-1)
        size = means.shape[-1]
        shear = mixing.unflatten(-1, (size, size)).triu(1) + torch.eye(size, device=means.device)
        return weights[..., 0].log_softmax(-1), means, log_scales.clamp(-3, 9).exp()[..., None] * shear

    def loss(self, features: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Minus the log density of the truth, up to a constant. MixtureSameFamily would slow a step by 70%.

        The density alone rewards the posterior's thin directions, so the error of its mean is added.
        """
        log_weights, means, roots = self(features)
        white = (roots * (logits[:, None] - means)[:, :, None]).sum(-1)
        heights = log_weights + roots.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        miss = (log_weights.exp()[..., None] * means.sigmoid()).sum(1) - logits.sigmoid()
        return _MEAN_WEIGHT * miss.square().sum(-1) - (heights - white.square().sum(-1) / 2).logsumexp(-1)

    def predict(self, features: np.ndarray) -> Mixture:
        # A foreign spectrum can lie millions of sigma out, where the mixture would overflow.
        bounded = torch.from_numpy(features.clip(-_FARTHEST, _FARTHEST))
        return Mixture(*(part.numpy() for part in self(bounded)))


class ScanNetwork(nn.Module):
    """Of scans in units of their noise. The modes come from one part of the simulations, and their widths are trained
    on another, since a sample's own principal components make its faint modes look too narrow."""

    mean: torch.Tensor
    modes: torch.Tensor

    def __init__(self, mean: np.ndarray, modes: np.ndarray, widths: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("modes", torch.tensor(modes))
        self.log_widths = nn.Parameter(torch.tensor(widths).log().float())

    @classmethod
    def of(cls, scans: Statistics) -> ScanNetwork:
        variance, modes = np.linalg.eigh(scans.variance)
        kept = variance > _LEAST_VARIANCE
        return cls(scans.mean, modes[:, kept].T.copy(), np.sqrt(variance[kept]))

    def loss(self, scans: torch.Tensor) -> torch.Tensor:
        """Minus ln of the Gaussian's density, for each mode. What the modes leave out counts as white."""
        offsets = scans - self.mean
        amplitudes = offsets @ self.modes.T
        left = (offsets - amplitudes @ self.modes).square().sum(1)
        inside = (amplitudes.float() / self.log_widths.exp()).square().sum(1) / 2 + self.log_widths.sum()
        return (inside + left.float() / 2) / len(self.modes)

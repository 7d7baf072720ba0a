"""What a study hands to the trainer, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch

N = TypeVar("N", bound="torch.nn.Module")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Adam's settings. The batch is global, so the number of ranks does not change the method."""

    learning_rate: float
    batch_size: int
    max_epochs: int
    seed: int  # for the order of the samples
    patience: int | None = None  # stop after this many epochs without a better validation loss
    anneal: bool = False  # one epoch of warm-up, then a cosine down to zero at max_epochs
    weight_decay: float = 0.0  # decoupled, as in AdamW
    max_gradient_norm: float | None = None


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """A network and its data. The weights with the lowest validation loss are kept.

    `loss(*batch)` gives one value a sample, from the same rows of each tensor of `train` or `validation`.
    It draws no random numbers. Scalers are buffers of the network, so that they are stored with it.
    """

    network: torch.nn.Module
    loss: Callable[..., torch.Tensor]
    train: Sequence[torch.Tensor]
    validation: Sequence[torch.Tensor]
    schedule: Schedule


@dataclass(frozen=True)
class Model:
    """A trained network's state, and its losses by epoch."""

    state: dict[str, np.ndarray]
    train_loss: list[float]
    validation_loss: list[float]

    def load_into(self, network: N) -> N:
        import torch

        network.load_state_dict({name: torch.from_numpy(array) for name, array in self.state.items()})
        network.requires_grad_(False).eval()
        return network

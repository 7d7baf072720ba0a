"""What a study hands to the trainer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

# Reads a set of samples again, a piece at a time. A piece has the same rows of each of the loss's arguments.
Samples = Callable[[], Iterable[Sequence[np.ndarray]]]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """AdamW's settings. The batch is global, so the number of ranks does not change the method."""

    learning_rate: float
    batch_size: int
    max_epochs: int
    seed: int  # for the order of the samples
    patience: int | None = None  # stop after this many epochs without a better validation loss
    anneal: bool = False  # one epoch of warm-up, then a cosine down to zero at max_epochs
    weight_decay: float = 0.0
    square_decay: float = 0.999  # Adam's second beta
    max_gradient_norm: float | None = None


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """A network and its data. The weights with the lowest validation loss are kept.

    `loss(*batch)` gives one value a sample, and draws no random numbers. Scalers are buffers of the network,
    so that they are stored with it.
    """

    network: torch.nn.Module
    loss: Callable[..., torch.Tensor]
    train: Samples
    validation: Samples
    schedule: Schedule
    at_once: int = 4096  # the most samples of a batch that a rank's memory is to hold


class Statistics:
    """Of the columns of an array (sample, column) that comes in pieces, for scalers."""

    def __init__(self, *, cross: bool = False) -> None:
        self.count, self._cross = 0, cross

    def add(self, piece: np.ndarray) -> None:
        if not len(piece):
            return
        if not self.count:  # sums about a first sample lose no digits to a large mean
            self.low = self.high = self._origin = piece[0].astype(float)
            self._sum, self._squares = np.zeros(()), np.zeros(())
        shifted = piece - self._origin
        self.count += len(piece)
        self.low, self.high = (
            np.minimum(self.low, piece.min(axis=0)),
            np.maximum(self.high, piece.max(axis=0)),
        )
        self._sum = self._sum + shifted.sum(axis=0)
        self._squares = self._squares + (shifted.T @ shifted if self._cross else np.sum(shifted**2, axis=0))

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / self.count

    @property
    def variance(self) -> np.ndarray:
        """Of each column, or with `cross` their covariance matrix."""
        offset = self._sum / self.count
        return self._squares / self.count - (np.outer(offset, offset) if self._cross else offset**2)


def statistics(pieces: Iterable[Sequence[np.ndarray]], *, cross: bool = False) -> list[Statistics]:
    """Of each array of the pieces, in one pass."""
    found: list[Statistics] = []
    for piece in pieces:
        found = found or [Statistics(cross=cross) for _ in piece]
        for one, array in zip(found, piece, strict=True):
            one.add(array)
    return found

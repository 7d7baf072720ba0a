"""How training sets draw r: mixtures of uniform and log-uniform pieces."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    share: float
    low: float
    high: float
    logarithmic: bool = False


@dataclass(frozen=True)
class Prior:
    description: str
    pieces: tuple[Piece, ...]
    repeats: int = 1  # realizations for each value of r

    def draw(self, index: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Value number `index`. The pieces take turns, so every stretch of 20 values has their shares."""
        turns = np.repeat(self.pieces, [round(20 * piece.share) for piece in self.pieces], axis=0)
        _, low, high, logarithmic = turns[9 * index % 20].T
        ratio = high / np.where(logarithmic, low, 1)
        return np.where(logarithmic, low * ratio**uniform, low + (high - low) * uniform)

    def cdf(self, r: np.ndarray) -> np.ndarray:
        total = np.zeros(np.shape(r))
        for share, low, high, logarithmic in self.pieces:
            inside = np.clip(r, low, high)
            total += share * (
                np.log(inside / low) / np.log(high / low) if logarithmic else (inside - low) / (high - low)
            )
        return total


def flat(high: float) -> Prior:
    return Prior(f"flat on 0 to {high:g}", (Piece(1, 0, high),))


PRIORS = {
    "paper": Prior(
        "a fifth in each decade from 1e-6 to 0.1, and flat within it",
        tuple(Piece(0.2, 10.0 ** -(decade + 1), 10.0**-decade) for decade in range(1, 6)),
        repeats=15,
    ),
    "mixed": Prior(
        "45% log-uniform on 1e-5 to 0.1, 45% flat on 0 to 0.02 and 10% flat on 0 to 0.1",
        (Piece(0.45, 1e-5, 0.1, logarithmic=True), Piece(0.45, 0, 0.02), Piece(0.1, 0, 0.1)),
    ),
}

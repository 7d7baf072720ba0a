"""The likelihood of a theory's C_ell, given one cleaned sky.

It is Gaussian in the low modes, and in the band powers above them. What is unknown of the error's level, of the
gain and of a theory's own further parameters is expanded to second order, and integrated out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from hpcsim.bmode.harmonics import per_mode
from hpcsim.bmode.inference.spectra import CleanedSky

LEVELS = 2  # the first parameters of an expansion: the logarithms of the levels of `CleanedSky.uncertain`
_MAX_STEP = 1.5  # of a level, from the network's


class Expansion(NamedTuple):
    """ln L = value + score . step - step . curvature . step / 2, for each theory of a series."""

    value: np.ndarray  # (theory)
    score: np.ndarray  # (theory, parameter)
    curvature: np.ndarray  # (theory, parameter, parameter)

    def fixed(self, steps: Sequence[np.ndarray]) -> "Expansion":
        """With each of the last parameters held at its step for each theory."""
        free, held = self.score.shape[1] - len(steps), np.transpose(steps)
        pull = (self.curvature[:, :, free:] @ held[..., None])[..., 0]
        value = self.value + np.sum((self.score - pull / 2)[:, free:] * held, axis=1)
        return Expansion(value, (self.score - pull)[:, :free], self.curvature[:, :free, :free])

    def integrated(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """ln L with every parameter integrated out, and the mean and the variance of their steps."""
        covariance = np.linalg.inv(self.curvature)
        mean = (covariance @ self.score[..., None])[..., 0]
        value = self.value + (np.sum(mean * self.score, axis=1) + np.linalg.slogdet(covariance)[1]) / 2
        return value, mean, np.diagonal(covariance, axis1=1, axis2=2)


class Likelihood:
    def __init__(self, sky: CleanedSky) -> None:
        self.sky, self._low = sky, sky.last_low - 1
        self._windows = sky.windows[sky.edges.index(sky.last_low + 1) :, self._low :]

    def _high_bands(self, cl: np.ndarray, changes: np.ndarray) -> Expansion:
        """Of spectra (theory, high ell) and their `changes` (parameter, theory, high ell). Each has its own scatter."""
        sky, windows = self.sky, self._windows
        scaled = windows * (cl.clip(0) + sky.high_error)[:, None]
        covariance = scaled @ sky.high_scatter @ scaled.mT + windows @ sky.high_levels @ windows.T
        miss, moves = (sky.high - cl) @ windows.T, changes.swapaxes(0, 1) @ windows.T
        precision = np.linalg.inv(covariance)
        solved = precision @ miss[..., None]
        value = -(np.sum(miss * solved[..., 0], axis=1) + np.linalg.slogdet(covariance)[1]) / 2
        return Expansion(value, (moves @ solved)[..., 0], moves @ precision @ moves.mT)

    def _low_modes(
        self, base: np.ndarray, shape: np.ndarray, amounts: np.ndarray, slopes: np.ndarray, levels: np.ndarray
    ) -> Expansion:
        """One eigendecomposition makes the covariance diagonal for every spectrum base + amount x shape."""
        sky = self.sky
        parts = sky.uncertain * np.exp(levels)[:, None, None]
        covariance = sky.restricted(parts.sum(axis=0) + sky.certain + np.diag(base))
        powers, vectors = eigh(covariance, sky.restricted(np.diag(shape)), check_finite=False)
        vectors = sky.basis @ vectors
        inverse, data = 1 / (powers + amounts[:, None]), sky.low @ vectors
        value = (np.log(inverse).sum(axis=1) - inverse @ data**2) / 2
        solved, turned = inverse * data, parts @ vectors
        pulls = np.concatenate([solved @ (vectors.T @ turned), (solved @ vectors.T * slopes) @ vectors])
        traces = np.concatenate(
            [np.sum(vectors * turned, axis=1) @ inverse.T, np.sum(inverse @ vectors.T**2 * slopes, axis=2)]
        )
        pulls = pulls.swapaxes(0, 1)
        score = (np.sum(pulls * solved[:, None], axis=2) - traces.T) / 2
        return Expansion(value, score, (pulls * inverse[:, None]) @ pulls.mT / 2)

    def expand(
        self,
        base: np.ndarray,
        series: np.ndarray,
        shape: np.ndarray,
        levels: np.ndarray,
        parameters: Sequence[tuple[np.ndarray, float]] = (),
    ) -> Expansion:
        """About the spectra base + series (theory, ell), where each of the series is nearly a multiple of `shape`.

        Its parameters are the two levels, from `levels`; the gain; and the `parameters`, each given by its change
        of C_ell for a unit step and its prior's precision about no step.
        """
        sky, low, cl = self.sky, self._low, base + series
        slopes, precisions = zip((2 * sky.gain_rms * cl, 1.0), *parameters, strict=True)
        changes = np.array([np.broadcast_to(slope, cl.shape) for slope in slopes])
        amounts = series[:, :low] @ shape[:low] / (shape[:low] @ shape[:low])
        value, score, curvature = self._low_modes(
            per_mode(base[:low]), per_mode(shape[:low]), amounts, per_mode(changes[..., :low]), levels
        )
        high = self._high_bands(cl[:, low:], changes[..., low:])
        value += high.value - np.sum((levels / sky.low_spreads) ** 2) / 2
        score[:, LEVELS:] += high.score
        score[:, :LEVELS] -= levels / sky.low_spreads**2
        curvature[:, LEVELS:, LEVELS:] += high.curvature
        return Expansion(value, score, curvature + np.diag([*sky.low_spreads**-2, *precisions]))

    @staticmethod
    def moved(levels: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.clip(levels + steps[:LEVELS], -_MAX_STEP, _MAX_STEP)

    def __call__(self, cl: np.ndarray) -> float:
        """ln L of a spectrum in µK², from ell = 2, up to a constant."""
        levels, none = np.zeros(LEVELS), np.zeros((1, len(cl)))
        for _ in range(2):  # the second time about the levels that fit
            with np.errstate(invalid="ignore"):
                value, steps, _variance = self.expand(cl, none, np.ones(len(cl)), levels).integrated()
            if np.isnan(value[0]):  # a spectrum so negative that signal plus error is too
                return -np.inf
            levels = self.moved(levels, steps[0])
        return float(value[0])

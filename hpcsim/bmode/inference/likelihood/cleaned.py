"""The likelihood of a theory's C_ell, given one cleaned sky.

It is Gaussian in the low modes, and in the band powers above them. What is unknown of the error's level, of the
gain and of a theory's own further parameters is expanded to second order, and integrated out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from hpcsim.bmode.inference.spectra.cleaned import CleanedSky

LEVELS = 2  # the first parameters of an expansion: the logarithms of the levels of `CleanedSky.uncertain`
_MAX_STEP = 1.5  # of a level, from the network's


class Expansion(NamedTuple):
    """ln L = value + score . step - step . curvature . step / 2, for each theory of a series."""

    value: np.ndarray  # (theory)
    score: np.ndarray  # (theory, parameter)
    curvature: np.ndarray  # (theory, parameter, parameter)

    def fixed(self, steps: Sequence[np.ndarray]) -> Expansion:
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
        scales = sky.scales
        self.sky, first = sky, scales.step_bands[scales.low_steps]
        self._averages = scales.band_averages[first:, scales.low_steps :]

    def _high_bands(self, cl: np.ndarray, changes: np.ndarray) -> Expansion:
        """Of spectra (theory, ell) and their `changes` (parameter, theory, ell). Each has its own scatter."""
        sky, averages = self.sky, self._averages
        mean = cl @ sky.high_windows.T
        scaled = averages * (mean.clip(0) + sky.high_error)[:, None]
        covariance = scaled @ sky.high_scatter @ scaled.mT + averages @ sky.high_levels @ averages.T
        miss, moves = (sky.high - mean) @ averages.T, changes.swapaxes(0, 1) @ (averages @ sky.high_windows).T
        precision = np.linalg.inv(covariance)
        solved = precision @ miss[..., None]
        value = -(np.sum(miss * solved[..., 0], axis=1) + np.linalg.slogdet(covariance)[1]) / 2
        return Expansion(value, (moves @ solved)[..., 0], moves @ precision @ moves.mT)

    def _low_modes(
        self, base: np.ndarray, series: np.ndarray, shape: np.ndarray, changes: np.ndarray, levels: np.ndarray
    ) -> Expansion:
        """One eigendecomposition makes the covariance diagonal for every spectrum base + amount x shape."""
        sky, count = self.sky, LEVELS + len(changes)
        if not len(sky.low):
            return Expansion(*(np.zeros((len(series), *[count] * axes)) for axes in range(3)))
        base, series, shape, slopes = (cl @ sky.spread.T for cl in (base, series, shape, changes))
        parts, amounts = sky.uncertain * np.exp(levels)[:, None, None], series @ shape / (shape @ shape)
        covariance = parts.sum(axis=0) + sky.certain + sky.signal(base)
        powers, vectors = eigh(covariance, sky.signal(shape), check_finite=False)
        columns = sky.response.T @ vectors
        inverse, data = 1 / (powers + amounts[:, None]), sky.low @ vectors
        value = (np.log(inverse).sum(axis=1) - inverse @ data**2) / 2
        solved, turned = inverse * data, parts @ vectors
        pulls = np.concatenate([solved @ vectors.T @ turned, (solved @ columns.T * slopes) @ columns])
        traces = np.concatenate(
            [np.sum(vectors * turned, axis=1) @ inverse.T, np.sum(inverse @ columns.T**2 * slopes, axis=2)]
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
        sky, cl = self.sky, base + series
        slopes, precisions = zip((2 * sky.gain_rms * cl, 1.0), *parameters, strict=True)
        changes = np.array([np.broadcast_to(slope, cl.shape) for slope in slopes])
        value, score, curvature = self._low_modes(base, series, shape, changes, levels)
        high = self._high_bands(cl, changes)
        value += high.value - np.sum((levels / sky.low_spreads) ** 2) / 2
        score[:, LEVELS:] += high.score
        score[:, :LEVELS] -= levels / sky.low_spreads**2
        curvature[:, LEVELS:, LEVELS:] += high.curvature
        return Expansion(value, score, curvature + np.diag([*sky.low_spreads**-2, *precisions]))

    def likeness(self, spectra: np.ndarray, other: np.ndarray) -> np.ndarray:
        """How much of another spectrum each of `spectra` (..., ell) passes for. The low modes keep some of each."""
        sky = self.sky
        if len(sky.low):
            used = sky.response.any(axis=0)
            return 0.9 * np.min(spectra @ sky.spread[used].T / (sky.spread[used] @ other), axis=-1)
        own = sky.high_windows @ other
        weights = own / (own + sky.high_error) ** 2 / sky.high_scatter.diagonal()
        return spectra @ (weights @ sky.high_windows) / (weights @ own)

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

"""The likelihood of a theory's C_ell, given one cleaned sky.

It is Gaussian in the low modes, and in the band powers above them. ln L is expanded to second order in the error's
levels, the gain and a theory's own further parameters, which are then integrated out. The residual's levels have
an exponential law: all that is taken as known of them is their mean, and that they are not negative.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from hpcsim.bmode.inference.spectra.cleaned import CleanedSky

_RESIDUAL_RANGE, _LOG_RANGE = (0.2, 5), (-1.5, 1.5)  # of the levels about which an expansion may be made
_EDGES = np.linspace(0, 3, 21) ** 2  # of the cells in which a residual's level is summed
_CELLS = np.array(list(product((_EDGES[1:] + _EDGES[:-1]) / 2, repeat=2)))
_LN_MASSES = np.add.outer(*[np.log(np.diff(np.expm1(-_EDGES)) / np.expm1(-_EDGES[-1]))] * 2).ravel()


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

    def integrated(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """ln L with every parameter integrated out, and the mean and the variance of their steps from `levels`.

        All but the residual's are Gaussian, and go in closed form. That leaves a quadratic in those two.
        """
        covariance, across = np.linalg.inv(self.curvature[:, 2:, 2:]), self.curvature[:, 2:, :2]
        mean, slopes = np.matvec(covariance, self.score[:, 2:]), covariance @ across
        value = self.value + (np.vecdot(mean, self.score[:, 2:]) + np.linalg.slogdet(covariance)[1]) / 2
        score, curvature = (
            self.score[:, :2] - np.vecmat(mean, across),
            self.curvature[:, :2, :2] - across.mT @ slopes,
        )
        steps = _CELLS - levels[:2]
        powers = np.hstack([steps, (steps[:, :, None] * steps[:, None]).reshape(-1, 4)])
        logs = np.hstack([score, -curvature.reshape(-1, 4) / 2]) @ powers.T + _LN_MASSES
        masses = np.exp(logs - (peak := logs.max(axis=1))[:, None])
        moments = masses @ powers / (total := masses.sum(axis=1))[:, None]
        own = moments[:, :2]
        spread = moments[:, 2:].reshape(-1, 2, 2) - own[:, :, None] * own[:, None]
        variances = [
            one.diagonal(axis1=1, axis2=2) for one in (spread, covariance + slopes @ spread @ slopes.mT)
        ]
        return (
            value + peak + np.log(total),
            np.hstack([own, mean - np.matvec(slopes, own)]),
            np.hstack(variances),
        )


class Likelihood:
    def __init__(self, sky: CleanedSky) -> None:
        scales = sky.scales
        self.sky, first = sky, scales.step_bands[scales.low_steps]
        # The first parameters of an expansion: the residual's level at low ell and at high, and ln of the others.
        self.predicted = np.r_[1, 1, 0 * sky.low_spreads]
        self._averages = scales.band_averages[first:, scales.low_steps :]

    def _high_bands(self, cl: np.ndarray, changes: np.ndarray, levels: np.ndarray) -> Expansion:
        """Of spectra (theory, ell) and their `changes` (parameter, theory, ell). Each has its own scatter."""
        sky, averages = self.sky, self._averages
        mean, excess = cl @ sky.high_windows.T, (levels[1] - 1) * sky.high_residual
        scaled = averages * (mean.clip(0) + sky.high_error + excess)[:, None]
        covariance = scaled @ sky.high_scatter @ scaled.mT + averages @ sky.high_levels @ averages.T
        miss, moves = (
            (sky.high - mean - excess) @ averages.T,
            np.zeros((len(cl), len(levels) + len(changes), len(averages))),
        )
        moves[:, 1] = sky.high_residual @ averages.T
        moves[:, len(levels) :] = changes.swapaxes(0, 1) @ (averages @ sky.high_windows).T
        precision = np.linalg.inv(covariance)
        solved = precision @ miss[..., None]
        value = -(np.sum(miss * solved[..., 0], axis=1) + np.linalg.slogdet(covariance)[1]) / 2
        return Expansion(value, (moves @ solved)[..., 0], moves @ precision @ moves.mT)

    def _low_modes(
        self, base: np.ndarray, series: np.ndarray, shape: np.ndarray, changes: np.ndarray, levels: np.ndarray
    ) -> Expansion:
        """One eigendecomposition makes the covariance diagonal for every spectrum base + amount x shape."""
        sky, count = self.sky, len(levels) + len(changes)
        if not len(sky.low):
            return Expansion(*(np.zeros((len(series), *[count] * axes)) for axes in range(3)))
        base, series, shape, slopes = (cl @ sky.spread.T for cl in (base, series, shape, changes))
        noise, amounts = sky.uncertain * np.exp(levels[2:, None, None]), series @ shape / (shape @ shape)
        parts = np.array([sky.residual, 0 * sky.residual, *noise])
        covariance = levels[0] * sky.residual + noise.sum(axis=0) + sky.certain + sky.signal(base)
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

        Its parameters are the levels, from `levels`; the gain; and the `parameters`, each given by its change
        of C_ell for a unit step and its prior's precision about no step.
        """
        sky, cl = self.sky, base + series
        slopes, precisions = zip((2 * sky.gain_rms * cl, 1.0), *parameters, strict=True)
        changes = np.array([np.broadcast_to(slope, cl.shape) for slope in slopes])
        low, high = (
            self._low_modes(base, series, shape, changes, levels),
            self._high_bands(cl, changes, levels),
        )
        prior = np.array([0, 0, *sky.low_spreads**-2, *precisions])
        away = np.pad(levels - self.predicted, (0, len(precisions)))
        return Expansion(
            low.value + high.value - prior @ away**2 / 2,
            low.score + high.score - prior * away,
            low.curvature + high.curvature + np.diag(prior),
        )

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
        """Where to expand next. A variance's likelihood is more nearly quadratic in its logarithm."""
        residual = levels[0] * np.exp(steps[0] / levels[0]), levels[1] + steps[1]
        return np.r_[
            np.clip(residual, *_RESIDUAL_RANGE), np.clip(levels[2:] + steps[2 : len(levels)], *_LOG_RANGE)
        ]

    def __call__(self, cl: np.ndarray) -> float:
        """ln L of a spectrum in µK², from ell = 2, up to a constant."""
        levels, none = self.predicted, np.zeros((1, len(cl)))
        for _ in range(2):  # the second time about the levels that fit
            with np.errstate(invalid="ignore"):
                value, steps, _variance = self.expand(cl, none, np.ones(len(cl)), levels).integrated(levels)
            if np.isnan(value[0]):  # a spectrum so negative that signal plus error is too
                return -np.inf
            levels = self.moved(levels, steps[0])
        return float(value[0])

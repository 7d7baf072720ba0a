"""Least squares from many starts at once, and the mixture that it lays along the posterior's ridges."""

from collections.abc import Callable

import numpy as np

from hpcsim.global21.inference.likelihood import Likelihood
from hpcsim.global21.inference.mixture import PRIOR_WIDTH, Mixture, logistic, logit

STEPS = 12
_DIFFERENCE = 1e-6
_LONGEST_STEP = 1.5


def descend(
    residuals: Callable[[np.ndarray], np.ndarray], logits: np.ndarray, *, steps: int = STEPS
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Levenberg-Marquardt from `logits` (spectrum, start, parameter): the ends, their residuals, and J'J.

    `residuals` maps (spectrum, start, trial, parameter) to (spectrum, start, trial, residual).
    """

    def at(points: np.ndarray) -> np.ndarray:
        return residuals(points[:, :, None])[:, :, 0]

    identity = np.eye(logits.shape[-1])
    damping, current = np.ones((*logits.shape[:-1], 1, 1)), at(logits)
    for _ in range(steps):
        jacobian = (
            residuals(logits[:, :, None] + _DIFFERENCE * identity) - current[:, :, None]
        ) / _DIFFERENCE
        curvature = jacobian @ jacobian.mT
        step = np.linalg.solve(curvature + damping * identity, jacobian @ current[..., None])[..., 0]
        trial = logits - step / np.maximum(1, np.abs(step).max(axis=-1, keepdims=True) / _LONGEST_STEP)
        # A step along a curved valley climbs its wall; a second, stiffer step comes down again.
        stiffer = curvature + 10 * (1 + damping) * identity
        trial -= np.linalg.solve(stiffer, jacobian @ at(trial)[..., None])[..., 0]
        new = at(trial)
        better = np.sum(new**2, axis=-1, keepdims=True) < np.sum(current**2, axis=-1, keepdims=True)
        logits, current = np.where(better, trial, logits), np.where(better, new, current)
        damping = np.where(better[..., None], damping / 3, 10 * damping + 1)
    return logits, current, curvature


def whitened_residuals(likelihood: Likelihood, parameters: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """For signal parameters (spectrum, start, trial, parameter), at `scale` times the lowest noise."""
    flat = parameters.reshape(len(likelihood), -1, parameters.shape[-1])
    return (likelihood.residuals(flat) / scale[:, None, None]).reshape(*parameters.shape[:-1], -1)


def ridge_mixture(
    likelihood: Likelihood, starts: np.ndarray, rng: np.random.Generator, *, steps: int = STEPS
) -> Mixture:
    """One Gaussian for each start (spectrum, start, target), where a fit from it ends.

    Each fit sees its own extra noise and its own draw from the prior (randomised maximum likelihood), so
    that the ends spread over the posterior and do not all meet at its peak.
    """
    experiment, count = likelihood.experiment, likelihood.experiment.signal_count
    scale = np.ones(len(likelihood))
    if experiment.noise.ranges:
        low, high = experiment.target_bounds[:, -1]
        scale = likelihood.rough_scale().clip(1, high / low)
    shape = (*starts.shape[:2], 1)
    noise = rng.standard_normal((*shape, len(likelihood.modes.nodes_mhz)))
    anchors = 1.1 * logit(rng.random((*shape, count)))

    def residuals(logits: np.ndarray) -> np.ndarray:
        data = whitened_residuals(likelihood, experiment.from_unit(logistic(logits)), scale)
        return np.concatenate([data + noise, (logits - anchors) / PRIOR_WIDTH], axis=-1)

    means, left, curvature = descend(residuals, logit(starts[..., :count]).astype(float), steps=steps)
    chi2 = np.sum((left[..., :-count] - noise[:, :, 0]) ** 2, axis=-1)
    weights = np.exp(-(chi2 - chi2.min(axis=1, keepdims=True) - 10).clip(0, 40) / 2)  # drop false minima
    precision = 0.5 * curvature + 0.15 * np.eye(count)  # a proposal does best somewhat wider than its target
    if experiment.noise.ranges:
        # The level is known to 1 / sqrt(2 n), and hardly depends on the signal.
        level, spread = scale * low, scale * low / np.sqrt(2 * likelihood.degrees_of_freedom)
        ends = logit(((level + np.outer([-1, 1], spread) - low) / (high - low)).clip(0.002, 0.998))
        means = np.pad(means, ((0, 0), (0, 0), (0, 1)))
        precision = np.pad(precision, ((0, 0), (0, 0), (0, 1), (0, 1)))
        means[..., -1], precision[..., -1, -1] = ends.mean(0)[:, None], 2 / (ends[1] - ends[0])[:, None] ** 2
    log_weights = np.log(weights / weights.sum(axis=1, keepdims=True))
    return Mixture(log_weights, means, np.linalg.cholesky(precision).mT)

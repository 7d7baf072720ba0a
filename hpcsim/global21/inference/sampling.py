"""A sampler over the unit cube, for many posteriors at once. It knows no physics.

Least squares finds the peaks, a Gaussian mixture q over the logits covers them, and sequential Monte Carlo carries
particles through q^(1 - beta) p^beta to the posterior p. The better the mixture, the fewer the stages.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from scipy import special
from scipy.special import logsumexp

STAGES, STEPS = 40, 12  # at most of tempering, and of least squares
_OVERSAMPLING = 4
_DIFFERENCE, _LONGEST_STEP = 1e-6, 1.5  # in the logits
PRIOR_WIDTH = 1.7  # of the Gaussian nearest to the logit of a uniform variable
_EDGE = 1e-6


def logit(unit: np.ndarray) -> np.ndarray:
    return special.logit(unit.clip(_EDGE, 1 - _EDGE))


def logistic(logits: np.ndarray) -> np.ndarray:
    return special.expit(logits.clip(-13, 13))


@dataclass(frozen=True)
class Mixture:
    """One mixture for each spectrum of a batch. Points are (spectrum, sample, parameter), from 0 to 1."""

    log_weights: np.ndarray  # (spectrum, component)
    means: np.ndarray  # (spectrum, component, parameter)
    roots: np.ndarray  # (spectrum, component, parameter, parameter): triangular, and whitens x - mean

    @classmethod
    def around(cls, clouds: Sequence[np.ndarray]) -> Mixture:
        """For one spectrum: a Gaussian somewhat wider than each cloud of points (sample, parameter)."""
        logits = [logit(cloud.astype(float)) for cloud in clouds]
        spreads = [1.5 * np.cov(own.T) + 1e-8 * np.eye(own.shape[1]) for own in logits]
        roots = np.linalg.inv(np.linalg.cholesky(spreads))
        weights = np.full((1, len(clouds)), -math.log(len(clouds)))
        return cls(weights, np.array([[own.mean(axis=0) for own in logits]]), roots[None])

    @classmethod
    def of_ends(cls, means: np.ndarray, curvature: np.ndarray) -> Mixture:
        """Equal Gaussians about the ends of `descend`. A proposal does best somewhat wider than its target."""
        roots = np.linalg.cholesky(0.5 * curvature + 0.15 * np.eye(means.shape[-1])).mT
        return cls(np.full(means.shape[:2], -math.log(means.shape[1])), means, roots)

    def weighted(self, ln_likelihood: np.ndarray) -> Mixture:
        """By the square root of the likelihood at each mean, which drops false minima and keeps lesser peaks."""
        return Mixture(
            special.log_softmax(ln_likelihood / 2 + self.log_weights, axis=1), self.means, self.roots
        )

    def __getitem__(self, spectra: slice | np.ndarray) -> Mixture:
        return Mixture(self.log_weights[spectra], self.means[spectra], self.roots[spectra])

    def joined(self, other: Mixture, share: float) -> Mixture:
        """This mixture, with `share` of its weight given to the other."""
        return Mixture(
            np.hstack([self.log_weights + np.log1p(-share), other.log_weights + np.log(share)], dtype="f4"),
            np.hstack([self.means, other.means], dtype="f4"),
            np.hstack([self.roots, other.roots], dtype="f4"),
        )

    def with_prior(self, share: float) -> Mixture:
        """With one more component, about as wide as the ranges, in case the others miss the answer."""
        spectra, _, size = self.means.shape
        roots = np.broadcast_to(np.eye(size) / PRIOR_WIDTH, (spectra, 1, size, size))
        return self.joined(Mixture(np.zeros((spectra, 1)), np.zeros((spectra, 1, size)), roots), share)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        spectra, _, size = self.means.shape
        edges = np.cumsum(np.exp(self.log_weights), axis=1)[:, None, :-1]
        chosen = np.arange(spectra)[:, None], np.sum(rng.random((spectra, count, 1)) > edges, axis=-1)
        normals = rng.standard_normal((spectra, count, size), np.float32)
        logits = self.means[chosen] + np.einsum("snij,snj->sni", np.linalg.inv(self.roots)[chosen], normals)
        return logistic(logits)

    def log_density(self, unit: np.ndarray) -> np.ndarray:
        """(spectrum, sample)."""
        spectra, components, size = self.means.shape
        unit = np.ascontiguousarray(unit.mT).clip(_EDGE, 1 - _EDGE)  # samples last, for long inner loops
        # The logit is their difference, and its Jacobian their sum.
        below, above = np.log(unit), np.log(1 - unit)
        white = self.roots.reshape(spectra, -1, size) @ (below - above)
        white = white.reshape(spectra, components, size, -1)
        white -= self.roots @ self.means[..., None]
        peaks = np.einsum("skii->ski", self.roots) / math.sqrt(2 * math.pi)
        heights = self.log_weights + np.log(peaks).sum(axis=-1)
        terms = heights[..., None] - np.einsum("skin,skin->skn", white, white) / 2
        top = terms.max(axis=1)  # the sampler's inner loop, where scipy's logsumexp takes five times as long
        total = np.exp(np.maximum(terms - top[:, None], -40)).sum(axis=1)
        return top + np.log(total) - (below + above).sum(axis=1)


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


class Density(Protocol):
    """Of a batch of spectra, over points (spectrum, sample, parameter) in the unit cube."""

    def __getitem__(self, spectra: np.ndarray, /) -> Self: ...

    def log_density(self, unit: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Posterior:
    """Of a batch of spectra. Where the sampler has not converged, the samples are not the posterior's."""

    samples: np.ndarray  # (spectrum, sample, parameter), equally weighted
    converged: np.ndarray  # (spectrum,)


@dataclass(frozen=True)
class Sampled(Posterior):
    ln_evidence: np.ndarray  # (spectrum,): of the integral of p over that of q


def sample_posterior(
    likelihood: Density,
    mixture: Mixture,
    *,
    particles: int,
    moves: int,
    rng: np.random.Generator,
    stages: int = STAGES,
) -> Sampled:
    """Samples of the targets, as places in their ranges from 0 to 1.

    A spectrum has converged if beta reached 1 within `stages`, and its particles never collapsed on the way.
    """
    state = _evaluate(likelihood, mixture, mixture.draw(_OVERSAMPLING * particles, rng))
    (beta, ln_evidence), waiting = np.zeros((2, len(state))), np.arange(len(state))
    samples = np.empty((len(state), particles, state.shape[-1] - 2), np.float32)
    converged = np.ones(len(state), bool)
    for stage in range(1, stages + 1):
        log_ratio = (state[..., -1] - state[..., -2]).astype(float)
        step = _largest_step(log_ratio, 1 - beta, particles / 2)
        if stage == stages:
            converged[waiting] &= step == 1 - beta
            step = 1 - beta
        done, beta = step == 1 - beta, beta + step
        ln_evidence[waiting] += logsumexp(step[:, None] * log_ratio, axis=1) - np.log(state.shape[1])
        state = _resample(state, _weights(log_ratio, step), particles, rng)
        for _ in range(moves):
            _move(likelihood, mixture, state, beta, rng)
        converged[waiting] &= ~_has_collapsed(state[..., :-2])
        samples[waiting[done]] = state[done, :, :-2]
        if done.all():
            break
        likelihood, mixture = likelihood[~done], mixture[~done]
        waiting, state, beta = waiting[~done], state[~done], beta[~done]
    return Sampled(samples, converged, ln_evidence)


def wander(density: Density, unit: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """More samples (sample, parameter) of one posterior, by moving those that there are."""
    state, found = _evaluate(density, None, unit[None]), []
    for _ in range(-(-count // len(unit))):
        for _ in range(3):
            _move(density, None, state, np.ones(1), rng)
        found.append(state[0, :, :-2].copy())
    return rng.permutation(np.concatenate(found))[:count]


def resampled(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Indices, in proportion to weights that sum to 1."""
    return _resample(np.arange(len(weights))[None], weights[None], count, rng).ravel()


def _has_collapsed(unit: np.ndarray) -> np.ndarray:
    """Whether most particles share their value of some target, so that their differences cannot move it.

    The effective number does not see this, since copies of a particle have equal weights.
    """
    median = np.partition(unit, unit.shape[1] // 2, axis=1)[:, unit.shape[1] // 2, None]
    return np.any(np.mean(unit == median, axis=1) > 0.5, axis=-1)


def _evaluate(likelihood: Density, mixture: Density | None, unit: np.ndarray) -> np.ndarray:
    """The state of particles: their place, then ln q and ln p."""
    densities = np.stack(
        [mixture.log_density(unit) if mixture else 0 * unit[..., 0], likelihood.log_density(unit)], axis=-1
    )
    return np.concatenate([unit, densities], axis=-1, dtype=np.float32)


def _weights(log_ratio: np.ndarray, step: np.ndarray) -> np.ndarray:
    weights = np.exp(np.maximum(step[:, None] * (log_ratio - log_ratio.max(axis=1, keepdims=True)), -50))
    return weights / weights.sum(axis=1, keepdims=True)


def _largest_step(log_ratio: np.ndarray, limit: np.ndarray, effective: float) -> np.ndarray:
    """The step in beta, up to `limit`, that leaves this effective number of particles."""

    def is_safe(halvings: np.ndarray) -> np.ndarray:
        return np.sum(_weights(log_ratio, limit * 2.0**-halvings) ** 2, axis=1) * effective <= 1

    bold, safe = np.zeros_like(limit), np.full_like(limit, 40)
    for _ in range(8):
        middle = (bold + safe) / 2
        holds = is_safe(middle)
        bold, safe = np.where(holds, bold, middle), np.where(holds, middle, safe)
    return np.where(is_safe(np.zeros_like(limit)), limit, limit * 2.0**-safe)


def _resample(state: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling. Row i's cumulative weights run from i to i + 1, so one search serves all."""
    spectra, before = weights.shape
    points = np.arange(spectra)[:, None] + (np.arange(count) + rng.uniform(0.01, 0.99, (spectra, 1))) / count
    return state.reshape(spectra * before, -1)[np.searchsorted(np.cumsum(weights), points)]


def _move(
    likelihood: Density,
    mixture: Density | None,
    state: np.ndarray,
    beta: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """One Metropolis step along the difference of two other particles (ter Braak 2006), in place."""
    spectra, count, _ = state.shape
    unit = state[..., :-2]
    # Lengths over more than a decade: the ridges of the posterior are curved, and thinner in places.
    length = np.exp(-3 * rng.random((spectra, count, 1), np.float32))
    proposed = unit + length * (unit[:, rng.permutation(count)] - unit[:, rng.permutation(count)])
    inside = np.all((proposed > 0) & (proposed < 1), axis=-1)
    new = _evaluate(likelihood, mixture, proposed.clip(0, 1))
    gain = (1 - beta[:, None]) * (new[..., -2] - state[..., -2]) + beta[:, None] * (
        new[..., -1] - state[..., -1]
    )
    accepted = inside & (gain > -rng.standard_exponential(gain.shape))
    state[accepted] = new[accepted]

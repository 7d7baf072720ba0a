"""The paper's problem, in which the job's foreground and noise are known: every parameter's posterior, in batches."""

from dataclasses import dataclass, replace

import numpy as np

from hpcsim.global21.inference.likelihood import Likelihood
from hpcsim.global21.inference.sampling import (
    PRIOR_WIDTH,
    STAGES,
    STEPS,
    Mixture,
    Posterior,
    descend,
    logistic,
    logit,
    sample_posterior,
)
from hpcsim.global21.sky.experiment import Experiment

THOROUGH_STARTS = 256
# The lower the noise, the thinner the curved valleys of chi², and the more steps a fit needs along them.
_PATIENT_STEPS = 100
_PATIENT_STAGES = 120
_PATIENT_STARTS = (64, THOROUGH_STARTS)  # for doubtful spectra, and then for those that fail
_THIN = 2e-4  # of the ranges: the standard deviation across the ridge
_MISSED_SHARE = 0.25  # of the fits, by weight, that may end well outside the samples
_MISSED_PEAK = 9.0  # in ln L; a true sample lies about half a unit below the peak for each target


@dataclass(frozen=True, kw_only=True)
class Effort:
    starts: int
    particles: int
    moves: int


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


def _sample_from(
    likelihood: Likelihood,
    ridges: Mixture,
    network: Mixture,
    effort: Effort,
    rng: np.random.Generator,
    stages: int = STAGES,
) -> tuple[np.ndarray, np.ndarray]:
    """Samples of the targets, as places in their ranges, and whether each spectrum's have converged."""
    proposal = ridges.joined(network, 0.08).with_prior(0.02)
    found = sample_posterior(
        likelihood, proposal, particles=effort.particles, moves=effort.moves, rng=rng, stages=stages
    )
    return found.samples.astype(float), found.converged


def _attempt(
    likelihood: Likelihood, network: Mixture, effort: Effort, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    ridges = ridge_mixture(likelihood, network.with_prior(0.15).draw(effort.starts, rng), rng)
    return _sample_from(likelihood, ridges, network, effort, rng)


def _may_have_missed(likelihood: Likelihood, unit: np.ndarray) -> np.ndarray:
    """The spectra that a free sum of the signal's modes fits suspiciously better than any sample does."""
    from scipy.special import chdtri

    targets = likelihood.experiment.from_unit(unit[:, ::8])
    residuals = likelihood.residuals(targets)
    excess = np.sum(residuals**2, axis=-1) / likelihood.experiment.noise_scale(targets) ** 2
    return excess.min(axis=1) > chdtri(residuals.shape[-1], 0.03)


def _is_thin(unit: np.ndarray) -> np.ndarray:
    """The spectra whose samples lie on so thin a ridge that they may cover only a stretch of it."""
    offsets = unit - unit.mean(axis=1, keepdims=True)
    return np.linalg.eigvalsh(offsets.mT @ offsets / unit.shape[1])[:, 0] < _THIN**2


def _agrees(likelihood: Likelihood, unit: np.ndarray, ridges: Mixture) -> np.ndarray:
    """Whether samples rise as high as the ends of the fits, and span the good ones, which are rough draws."""
    ends, count = logistic(ridges.means), likelihood.experiment.signal_count
    peak = likelihood.log_density(ends).max(axis=1)
    high_enough = np.median(likelihood.log_density(unit), axis=1) > peak - _MISSED_PEAK
    low, high = unit.min(axis=1, keepdims=True), unit.max(axis=1, keepdims=True)
    beyond = (np.abs(ends - (low + high) / 2) > high - low)[..., :count].any(axis=-1)
    share = np.sum(np.exp(ridges.log_weights) * beyond, axis=1)
    return high_enough & (share < _MISSED_SHARE)


def _second_opinion(
    likelihood: Likelihood,
    network: Mixture,
    unit: np.ndarray,
    converged: np.ndarray,
    effort: Effort,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Check doubtful samples against far longer fits. Those that fail are drawn again, from those fits."""
    own = unit[:, :: max(1, effort.particles // 16)]
    starts = np.hstack([own, network.with_prior(0.4).draw(effort.starts, rng)])
    ridges = ridge_mixture(likelihood, starts, rng, steps=_PATIENT_STEPS)
    converged = converged & _agrees(likelihood, unit, ridges)
    if (again := ~converged).any():
        likelihood, ridges, unit = likelihood[again], ridges[again], unit.copy()
        unit[again], settled = _sample_from(likelihood, ridges, network[again], effort, rng, _PATIENT_STAGES)
        converged[again] = settled & _agrees(likelihood, unit[again], ridges)
    return unit, converged


def infer_posterior(
    likelihood: Likelihood, network: Mixture, *, effort: Effort, rng: np.random.Generator
) -> Posterior:
    """The joint posterior, with its parameters in the order of `experiment.names`."""
    unit, converged = _attempt(likelihood, network, effort, rng)
    missed = _may_have_missed(likelihood, unit)
    if effort.starts < THOROUGH_STARTS and missed.any():
        thorough, wider = replace(effort, starts=THOROUGH_STARTS), network[missed].with_prior(0.4)
        unit[missed], converged[missed] = _attempt(likelihood[missed], wider, thorough, rng)
    rows = missed | _is_thin(unit) | ~converged
    # Streams of their own, so that the draws for the other spectra do not depend on these.
    for starts, own_rng in zip(_PATIENT_STARTS, rng.spawn(len(_PATIENT_STARTS)), strict=True):
        if rows.any():
            patient = replace(effort, starts=starts)
            unit[rows], converged[rows] = _second_opinion(
                likelihood[rows], network[rows], unit[rows], converged[rows], patient, own_rng
            )
            rows = ~converged
    experiment = likelihood.experiment
    targets = experiment.from_unit(unit)
    scatter = rng.standard_normal((*targets.shape[:2], len(likelihood.directions)))
    scatter *= experiment.noise_scale(targets)[..., None]
    nuisances = likelihood.nuisances(likelihood.modes.amplitudes(experiment, targets), scatter)
    return Posterior(np.concatenate([targets, nuisances], axis=-1), converged)


def excludes_zero(experiment: Experiment) -> np.ndarray:
    """For each parameter, whether a relative error means anything over its range."""
    bounded = np.ones(len(experiment.names), bool)
    bounded[experiment.target_count :][: len(experiment.foreground_ranges)] = experiment.is_foreground_bounded
    return bounded & (experiment.bounds.prod(axis=0) > 0)


def point_estimate(experiment: Experiment, samples: np.ndarray) -> np.ndarray:
    """The value with the least expected relative squared error (eq. 29): <1 / x> / <1 / x²>.

    Where a range holds zero it is the mean.
    """
    relative = excludes_zero(experiment)[: samples.shape[-1]]
    estimate, inverse = samples.mean(axis=-2), 1 / samples[..., relative]
    estimate[..., relative] = inverse.mean(axis=-2) / np.mean(inverse**2, axis=-2)
    return estimate


def best_fit(likelihood: Likelihood, samples: np.ndarray, *, starts: int = 8) -> np.ndarray:
    """The least-squares parameters of one spectrum, refined from the best of its samples."""
    from scipy.optimize import least_squares

    experiment, count = likelihood.experiment, likelihood.experiment.signal_count

    def residuals(unit: np.ndarray) -> np.ndarray:
        return likelihood.residuals(experiment.from_unit(unit)[None, None])[0, 0]

    best = samples[np.argsort(likelihood.chi2(samples[None])[0])[:starts], :count]
    fits = [least_squares(residuals, unit.clip(0, 1), bounds=(0, 1)) for unit in experiment.to_unit(best)]
    signal = experiment.from_unit(min(fits, key=lambda fit: fit.cost).x)[None, None]
    scale = np.sqrt(likelihood.chi2(signal)[0, 0] / likelihood.degrees_of_freedom)
    levels = [scale * low for low, _ in experiment.noise.ranges.values()]
    nuisances = likelihood.nuisances(likelihood.modes.amplitudes(experiment, signal))
    return np.concatenate([signal[0, 0], levels, nuisances[0, 0]])

"""The robust estimator: from a likelihood and the network's mixture to samples of every parameter."""

from dataclasses import dataclass, replace

import numpy as np

from hpcsim.global21.descent import ridge_mixture
from hpcsim.global21.experiment import Experiment
from hpcsim.global21.likelihood import Likelihood
from hpcsim.global21.mixture import Mixture
from hpcsim.global21.sampling import sample_posterior

THOROUGH_STARTS = 256


@dataclass(frozen=True, kw_only=True)
class Effort:
    starts: int
    particles: int
    moves: int


def _draw_targets(
    likelihood: Likelihood, network: Mixture, effort: Effort, rng: np.random.Generator
) -> np.ndarray:
    ridges = ridge_mixture(likelihood, network.with_prior(0.15).draw(effort.starts, rng), rng)
    proposal = ridges.joined(network, 0.08).with_prior(0.02)
    unit = sample_posterior(likelihood, proposal, particles=effort.particles, moves=effort.moves, rng=rng)
    return likelihood.experiment.from_unit(unit.astype(float))


def _may_have_missed(likelihood: Likelihood, targets: np.ndarray) -> np.ndarray:
    """The spectra that a free sum of the signal's modes fits suspiciously better than any sample does."""
    from scipy.special import chdtri

    residuals = likelihood.residuals(targets[:, ::8])
    excess = np.sum(residuals**2, axis=-1) / likelihood.experiment.noise.scale(targets[:, ::8]) ** 2
    return excess.min(axis=1) > chdtri(residuals.shape[-1], 0.03)


def draw_posterior(
    likelihood: Likelihood, network: Mixture, *, effort: Effort, rng: np.random.Generator
) -> np.ndarray:
    """Samples of the joint posterior: (spectrum, sample, parameter), in the order of `experiment.names`."""
    experiment, targets = likelihood.experiment, _draw_targets(likelihood, network, effort, rng)
    if effort.starts < THOROUGH_STARTS and (again := _may_have_missed(likelihood, targets)).any():
        thorough = replace(effort, starts=THOROUGH_STARTS)
        targets[again] = _draw_targets(likelihood[again], network[again].with_prior(0.4), thorough, rng)
    scatter = rng.standard_normal((*targets.shape[:2], len(likelihood.directions)))
    scatter *= experiment.noise.scale(targets)[..., None]
    nuisances = likelihood.nuisances(likelihood.modes.amplitudes(experiment, targets), scatter)
    return np.concatenate([targets, nuisances], axis=-1)


def excludes_zero(experiment: Experiment) -> np.ndarray:
    """For each parameter, whether a relative error means anything over its range."""
    bounded = np.ones(len(experiment.names), bool)
    bounded[experiment.target_count :][: len(experiment.foreground_ranges)] = experiment.foreground.bounded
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
    levels = [np.clip(scale * low, low, high) for low, high in experiment.noise.ranges.values()]
    nuisances = likelihood.nuisances(likelihood.modes.amplitudes(experiment, signal))
    return np.concatenate([signal[0, 0], levels, nuisances[0, 0]])

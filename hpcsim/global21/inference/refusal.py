"""Whether the model can describe a spectrum at all. A posterior exists either way, but may mean nothing."""

import numpy as np

from hpcsim.engine.streams import stream
from hpcsim.global21.inference.descent import descend, whitened_residuals
from hpcsim.global21.inference.likelihood import Likelihood, nuisance_prior
from hpcsim.global21.inference.mixture import logistic, logit

_FALSE_ALARM = 1e-3  # of the test of the residuals; the other two are stricter
_SIGMAS = 5
_STARTS = 8


def misfits(likelihood: Likelihood, samples: np.ndarray) -> list[list[str]]:
    """For each spectrum, the reasons to refuse it, from its posterior (spectrum, sample, parameter)."""
    chi2 = likelihood.chi2(samples.astype(np.float32))
    best = samples[np.arange(len(samples)), chi2.argmin(axis=1)]
    residual = _large_residuals(likelihood, chi2.min(axis=1))
    signal = _signal_outside(likelihood, best[:, None, : likelihood.experiment.signal_count])
    return [
        # Under a wrong foreground or noise, where the signal would like to go says nothing.
        (residual[index] + _nuisances_outside(likelihood, samples[index])) or signal[index]
        for index in range(len(samples))
    ]


def _large_residuals(likelihood: Likelihood, chi2: np.ndarray) -> list[list[str]]:
    from scipy.special import chdtri

    experiment = likelihood.experiment
    # Each Gaussian prior adds a term to chi², and so gives back the degree that its parameter takes.
    degrees = likelihood.degrees_of_freedom + np.count_nonzero(nuisance_prior(experiment)[1])
    ratios = np.sqrt(chi2 / degrees) / experiment.noise_scale(experiment.target_bounds[1])
    limit = np.sqrt(chdtri(degrees, _FALSE_ALARM) / degrees)
    noise = "highest noise level" if experiment.noise.ranges else "radiometer noise"
    reason = "the best fit within the ranges misses it by {:,.2f} times the model's {} (chance allows {:.2f})"
    return [[] if ratio <= limit else [reason.format(ratio, noise, limit)] for ratio in ratios]


def _nuisances_outside(likelihood: Likelihood, samples: np.ndarray) -> list[str]:
    experiment = likelihood.experiment
    values = samples[:, experiment.target_count :]
    mean, margin = values.mean(axis=0), _SIGMAS * values.std(axis=0)
    low, high = experiment.nuisance_bounds
    outside = (nuisance_prior(experiment)[1] > 0) & ((mean < low - margin) | (mean > high + margin))
    names = experiment.names[experiment.target_count :]
    return [_outside(names[index], mean[index], low[index], high[index]) for index in np.flatnonzero(outside)]


def _signal_outside(likelihood: Likelihood, fit: np.ndarray) -> list[list[str]]:
    """A signal beyond its ranges piles the posterior up at their edge: see if wider ones fit far better."""
    from scipy.special import chdtri

    experiment, count = likelihood.experiment, fit.shape[-1]
    low, high = experiment.bounds[:, :count]
    lowest = np.where(low > 0, np.maximum(low / 4, 2 * low - high), 2 * low - high)
    width = 2 * high - low - lowest
    ones = np.ones(len(fit))
    spread = np.tile(
        stream(0, "refusal", "starts", 0).uniform(0.25, 0.75, (_STARTS, count)), (len(fit), 1, 1)
    )
    logits, left, _ = descend(
        lambda logits: whitened_residuals(likelihood, lowest + width * logistic(logits), ones),
        logit(np.hstack([(fit - lowest) / width, spread])),
    )
    best = np.arange(len(fit)), np.sum(left**2, axis=-1).argmin(axis=1)
    wide, chi2 = lowest + width * logistic(logits[best]), np.sum(left[best] ** 2, axis=-1) + likelihood.floor
    gain = likelihood.chi2(fit)[:, 0] - chi2
    if experiment.noise.ranges:
        gain /= np.maximum(1, chi2 / likelihood.degrees_of_freedom)
    outside = (gain > chdtri(count, _FALSE_ALARM / 10))[:, None] & ((wide < low) | (wide > high))
    return [
        [
            _outside(experiment.names[index], values[index], low[index], high[index])
            for index in np.flatnonzero(row)
        ]
        for values, row in zip(wide, outside, strict=True)
    ]


def _outside(name: str, value: float, low: float, high: float) -> str:
    return f"it needs {name} near {value:.4g}, outside the trained {low:.4g} to {high:.4g}"

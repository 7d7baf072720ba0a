"""The posterior of cross-spectra, by adaptive importance sampling from the Gaussian about its peak.

All rounds are pooled, and weighted against the mixture of their proposals.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_t

from hpcsim.bmode.inference.likelihood.cross import CrossFit
from hpcsim.bmode.inference.likelihood.peak import LENSING, R
from hpcsim.bmode.inference.likelihood.posterior import Fit, Posterior, cell_edges

_ROUND = 1000  # samples that lie within the priors
_MOST_DRAWS = 200  # of `_ROUND` each, to find those
_TAILS = 8  # the proposals' degrees of freedom
_LEAST_EFFICIENCY = 0.04  # at which the sampling gives up
_PER_PARAMETER = 10  # effective samples that a proposal is fitted to, at least
_BATCH_NUMBERS = 200_000  # band powers that are modelled at once
_KNOTS = 0.002, 0.1, 0.5, 0.9, 0.998  # quantiles, between which the logarithm of a density is cubic
_LENSING_CELLS, _LENSING_SIGMAS = 200, 6


class Samples(NamedTuple):
    points: np.ndarray  # (sample, each of `CrossFit.names`)
    weights: np.ndarray  # which add up to 1
    ln_posterior: np.ndarray  # but for a constant

    @property
    def effective(self) -> float:
        return _effective(self.weights)

    def quantiles(self, levels: Any) -> np.ndarray:
        """(level, parameter)."""
        return np.quantile(self.points, levels, axis=0, weights=self.weights, method="inverted_cdf")


def _effective(weights: np.ndarray) -> float:
    return float(1 / np.sum(weights**2))


def _proposal(mean: np.ndarray, covariance: np.ndarray, scale: np.ndarray) -> Any:
    """In units of `scale`, since the parameters' sizes differ by many decades."""
    return multivariate_t(mean / scale, covariance / np.outer(scale, scale), df=_TAILS)


def _ln_density(rounds: list[tuple[Any, int]], points: np.ndarray) -> np.ndarray:
    """Of these proposals together, each with its number of draws."""
    return logsumexp([one.logpdf(points) + np.log(draws) for one, draws in rounds], axis=0)


def _moments(points: np.ndarray, ln_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the weights tempered, while they are too uneven to give a covariance."""
    while _effective(weights := softmax(ln_weights)) < min(_PER_PARAMETER * points.shape[1], len(points) / 2):
        ln_weights = 0.8 * ln_weights
    return weights @ points, np.atleast_2d(np.cov(points.T, aweights=weights))


def draw_samples(
    fit: CrossFit, rng: np.random.Generator, *, effective: int, is_lensing_free: bool
) -> Samples:
    """Until they are worth `effective` independent ones, or prove too inefficient for that."""
    sky, (centre, covariance) = fit.peak.sky, fit.gaussian(is_lensing_free=is_lensing_free)
    low, high = sky.low.copy(), sky.high.copy()
    low[R], high[R] = 0, fit.options.r_max
    centre = centre + covariance[R] / covariance[R, R] * (centre[R].clip(0, high[R]) - centre[R])
    free = np.delete(np.arange(len(centre)), [] if is_lensing_free else [LENSING])
    scale = np.minimum(np.sqrt(covariance.diagonal()[free]), (high - low)[free])
    unit = scale / np.sqrt(covariance.diagonal()[free])
    proposal = _proposal(
        centre.clip(low, high)[free], covariance[np.ix_(free, free)] * np.outer(unit, unit), scale
    )
    rounds: list[tuple[Any, int]] = []
    points, ln_posterior, ln_mixture = np.empty((0, len(centre))), np.empty(0), np.empty(0)
    while True:
        new, draws = points[:0], 0
        while len(new) < _ROUND and draws < _MOST_DRAWS:
            tried, draws = np.tile(centre, (_ROUND, 1)), draws + 1
            tried[:, free] = proposal.rvs(_ROUND, rng).reshape(_ROUND, -1) * scale
            new = np.concatenate([new, tried[((low <= tried) & (tried <= high)).all(axis=1)]])
        rounds.append((proposal, draws))
        with np.errstate(all="ignore"):
            batches = np.array_split(new, 1 + len(new) * fit.model.size // _BATCH_NUMBERS)
            found = -(np.concatenate(list(map(fit.peak.marginal_chi_square, batches))) + sky.penalty(new)) / 2
        new, found = new[np.isfinite(found)], found[np.isfinite(found)]
        ln_mixture = np.append(
            np.logaddexp(ln_mixture, _ln_density(rounds[-1:], points[:, free] / scale)),
            _ln_density(rounds, new[:, free] / scale),
        )
        points, ln_posterior = np.concatenate([points, new]), np.append(ln_posterior, found)
        ln_weights = ln_posterior - ln_mixture
        samples = Samples(points, softmax(ln_weights), ln_posterior)
        if samples.effective >= effective or len(rounds) * _ROUND * _LEAST_EFFICIENCY >= effective:
            return samples
        proposal = _proposal(*_moments(points[:, free], ln_weights), scale)


def smooth_density(samples: Samples, parameter: int, edges: np.ndarray) -> Posterior:
    """A Gaussian times the exponential of a natural spline, fitted by maximum likelihood.

    Unlike a kernel estimate it has no bias at the end of a prior, and its tails go on beyond the samples.
    """
    values, centres, widths = samples.points[:, parameter], (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    masses = np.histogram(values.clip(edges[0], edges[-1]), edges, weights=samples.weights)[0]
    knots, mean = np.unique(samples.quantiles(_KNOTS)[:, parameter]), masses @ centres
    if np.count_nonzero(masses) <= len(_KNOTS) or len(knots) < 2:
        return Posterior(edges, masses / widths)
    spline, inside = CubicSpline(knots, np.eye(len(knots)), bc_type="natural"), centres.clip(*knots[[0, -1]])
    basis = spline(inside) + spline(inside, 1) * (centres - inside)[:, None]
    gaussian = np.log(widths) - (centres - mean) ** 2 / (2 * masses @ (centres - mean) ** 2)

    def loss(heights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = gaussian + basis @ heights
        return logsumexp(logs) - masses @ logs, (softmax(logs) - masses) @ basis

    heights = minimize(loss, np.zeros(len(knots)), jac=True).x
    return Posterior(edges, softmax(gaussian + basis @ heights) / widths)


class Sampled(NamedTuple):
    posteriors: Fit
    samples: Samples  # with lensing as the options have it
    effective: float  # the least of any posterior


def sample_posteriors(fit: CrossFit, rng: np.random.Generator, *, effective: int) -> Sampled:
    """What `CrossFit.posteriors` gives in closed form, with no use of a Gaussian's shape."""
    free, fixed = (draw_samples(fit, rng, effective=effective, is_lensing_free=one) for one in (True, False))
    r_free, r_fixed = (smooth_density(one, R, cell_edges(fit.options.r_max)) for one in (free, fixed))
    below, middle, above = free.quantiles([0.16, 0.5, 0.84])[:, LENSING]
    reach = _LENSING_SIGMAS * max((above - below) / 2, np.sqrt(1 / fit.peak.precision[LENSING, LENSING]))
    lensing = smooth_density(free, LENSING, middle + np.linspace(-reach, reach, _LENSING_CELLS + 1))
    r, samples = (r_free, free) if fit.options.is_lensing_free else (r_fixed, fixed)
    return Sampled(Fit(r, lensing, r_fixed), samples, min(free.effective, fixed.effective))

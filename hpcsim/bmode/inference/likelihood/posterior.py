"""The posteriors of r and of the lensing amplitude, under flat priors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline, PPoly
from scipy.special import logsumexp, ndtr, softmax

from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.inference.likelihood.cleaned import Expansion, Likelihood
from hpcsim.bmode.theory import Theory
from hpcsim.engine.report.intervals import LIMITS

R_SCALE = 1e-4  # cells are even in log(r + R_SCALE)
CELLS = 500
DETECTION = np.exp(-4.5)  # the density at r = 0 over that at the peak: 3 sigma
_STEPS = np.linspace(-3.5, 3.5, 15)  # of tau, in sigmas
_BUMP = 11  # multipoles of the reionization bump
_NODES = 56  # values of r at which the likelihood is computed


def cell_edges(r_max: float, cells: int = CELLS) -> np.ndarray:
    edges = np.geomspace(R_SCALE, r_max + R_SCALE, cells + 1) - R_SCALE
    edges[[0, -1]] = 0, r_max
    return edges


@dataclass(frozen=True)
class Posterior:
    edges: np.ndarray
    density: np.ndarray  # constant within each cell

    @property
    def centres(self) -> np.ndarray:
        return (self.edges[1:] + self.edges[:-1]) / 2

    @property
    def masses(self) -> np.ndarray:
        return self.density * np.diff(self.edges)

    @property
    def _cumulative(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.masses)])

    @property
    def quantiles(self) -> np.ndarray:
        """Each of LIMITS."""
        return np.interp(list(LIMITS.values()), self._cumulative, self.edges)

    @property
    def median(self) -> float:
        return float(np.interp(0.5, self._cumulative, self.edges))

    @property
    def is_detected(self) -> bool:
        return bool(self.density[0] < DETECTION * self.density.max())

    def rank(self, value: float, *, limit: float) -> float:
        """The probability below a value, with the posterior cut at `limit`."""
        below, total = np.interp([value, limit], self.edges, self._cumulative)
        return float(below / max(total, np.finfo(float).tiny))


@dataclass(frozen=True, kw_only=True)
class Priors:
    theory: Theory
    tau_slope: np.ndarray  # d ln C_ell / d tau of the tensor modes
    tau_sigma: float
    lensing: float  # the amplitude that `Fit.r_fixed_lensing` takes
    r_max: float


class Fit(NamedTuple):
    r: Posterior
    lensing: Posterior
    r_fixed_lensing: Posterior  # and at the theory's tau


def _between(nodes: np.ndarray, values: np.ndarray, r: np.ndarray) -> np.ndarray:
    """Cubic splines through `values` (quantity, row, node), each row at its own r (row, r)."""
    spline = CubicSpline(np.log(nodes + R_SCALE), values, axis=2)
    rows = (PPoly.construct_fast(spline.c[..., row].copy(), spline.x) for row in range(len(r)))
    return np.array([row(np.log(own + R_SCALE)) for row, own in zip(rows, r, strict=True)]).transpose(2, 0, 1)


def normalised(edges: np.ndarray, density: np.ndarray) -> Posterior:
    return Posterior(edges, density / (density @ np.diff(edges)))


def mixture(masses: np.ndarray, means: np.ndarray, variances: np.ndarray) -> Posterior:
    """Of Gaussians, which are pooled five at a time."""
    pooled = masses.reshape(-1, 5).sum(axis=1)
    kept = pooled > 1e-6
    means, sigmas = means[2::5][kept], np.sqrt(variances[2::5][kept])
    edges = np.linspace(np.min(means - 5 * sigmas), np.max(means + 5 * sigmas), 201)
    return normalised(edges, np.diff(ndtr((edges[:, None] - means) / sigmas) @ pooled[kept]))


def _tau_scaling(priors: Priors, r: float, lmin: int) -> float:
    """d ln r for one sigma of tau, on the multipoles that measure this r."""
    tensors, lensing = priors.theory.spectrum(r, lensing=0), priors.theory.spectrum(0)
    weights = (2 * multipoles(len(tensors) + 1) + 1) * (tensors / (tensors + 3 * lensing)) ** 2
    lowest = slice(lmin - LMIN, lmin - LMIN + _BUMP)
    return priors.tau_sigma * float(np.average(priors.tau_slope[lowest], weights=weights[lowest]))


def _over_tau(
    expansion: Expansion,
    levels: np.ndarray,
    nodes: np.ndarray,
    lensing: np.ndarray,
    r: np.ndarray,
    scaling: float,
) -> tuple[np.ndarray, ...]:
    """The likelihood at each r, and the mean and the variance of lensing, which is `lensing` at each node.

    tau mostly rescales r, which is summed exactly. The change of shape that remains is in the last two
    parameters, to second order.
    """
    steps = np.repeat(_STEPS, len(nodes))
    each = Expansion(*(np.concatenate([part] * len(_STEPS)) for part in expansion))
    value, mean, variance = each.fixed([steps, steps**2 / 2]).integrated(levels)
    at_nodes = np.array([value, np.tile(lensing, len(_STEPS)) + mean[:, -1], variance[:, -1]])
    logs, means, variance = _between(
        nodes, at_nodes.reshape(3, len(_STEPS), -1), np.outer(np.exp(scaling * _STEPS), r)
    )
    shares, total = softmax(logs, axis=0), logsumexp(logs, axis=0)
    mean = np.sum(shares * means, axis=0)
    return np.exp(total - total.max()), mean, np.sum(shares * (variance + (means - mean) ** 2), axis=0)


def fit(likelihood: Likelihood, priors: Priors) -> Fit:
    """The amplitude of lensing is not held to be positive, so that its interval is honest near zero."""
    edges, lensing, lmin = cell_edges(priors.r_max), priors.theory.spectrum(0), likelihood.sky.scales.lmin
    r, reach = (
        (edges[1:] + edges[:-1]) / 2,
        np.exp(_STEPS[-1] * abs(_tau_scaling(priors, priors.r_max, lmin))),
    )
    nodes = cell_edges(priors.r_max * reach, _NODES - 1)
    tensors = priors.theory.spectrum(nodes, lensing=0)

    # Two passes over a few nodes find the values about which to expand.
    shape, levels, few = priors.theory.spectrum(1e-3, lensing=0), likelihood.predicted, slice(None, None, 3)
    for _ in range(2):
        rough = likelihood.expand(priors.lensing * lensing, tensors[few], shape, levels, [(lensing, 0.0)])
        value, steps, _ = rough.integrated(levels)
        masses = softmax(value) * np.gradient(nodes[few])
        step, near = np.average(steps, axis=0, weights=masses), np.average(nodes[few], weights=masses)
        levels, near = likelihood.moved(levels, step), max(near, R_SCALE)

    # Tensor modes look like lensing above the bump. The series follows that valley, so steps in lensing stay small.
    at_near = priors.theory.spectrum(near, lensing=0)
    alike, own = (likelihood.likeness(cl, lensing) for cl in (tensors, at_near))
    total, scaling = max(priors.lensing + step[-1] + own, 0), _tau_scaling(priors, near, lmin)
    reshaping = priors.tau_slope * priors.tau_sigma - scaling
    parameters = [(lensing, 0.0), (tensors * reshaping, 1.0), (tensors * reshaping**2, 0.0)]
    series = tensors - alike[:, None] * lensing
    expansion = likelihood.expand(total * lensing, series, at_near - own * lensing, levels, parameters)
    density, means, variances = _over_tau(expansion, levels, nodes, total - alike, r, scaling)
    at_nodes = expansion.fixed([priors.lensing - total + alike, 0 * nodes, 0 * nodes]).integrated(levels)[0]
    fixed = _between(nodes, at_nodes[None, None], r[None])[0, 0]
    free = normalised(edges, density)
    return Fit(free, mixture(free.masses, means, variances), normalised(edges, softmax(fixed)))

"""The peak of the posterior of cross-spectra, by Gauss-Newton steps, and the Gaussian about it.

A point has named parameters, of which r and lensing are the first two, and each bin's own departures.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from hpcsim.bmode.inference.likelihood.foregrounds import Foregrounds, Prior
from hpcsim.bmode.inference.likelihood.residuals import Whitener, of_matrices, residuals_of
from hpcsim.bmode.sky.cross import CrossSpectra, as_matrices, as_pairs

R, LENSING = 0, 1
_DERIVATIVE_STEP = 1e-5  # as a share of the prior's width
# Gains in chi-square that the next step promises. The root of each is the distance from the peak, in sigmas.
_SETTLED = 0.01  # the estimates still take that step
_NEAR = 1.0  # enough where no step can keep its promise
_MOST_STEPS = 40
_HALVINGS = 0.5 ** np.arange(12)

Covariance = Callable[[np.ndarray], np.ndarray]  # as `CrossSpectra` holds it, from the signal (bin, pair)


class Templates(NamedTuple):
    """C_ell of BB in µK², from ell = 2."""

    lensing: np.ndarray
    tensors: np.ndarray  # for each unit of r


class SkyModel:
    """CMB and foregrounds against one set of spectra. r and lensing have no bounds here."""

    def __init__(
        self,
        spectra: CrossSpectra,
        templates: Templates,
        foregrounds: Foregrounds,
        priors: Mapping[str, Prior],
    ) -> None:
        self.spectra, self.templates, self.foregrounds = spectra, templates, foregrounds
        self.residuals, self._cmb = residuals_of(spectra), spectra.binned(np.array(templates[::-1]))
        self.fixed = {name: prior.low for name, prior in priors.items() if prior.low == prior.high}
        free = {"r": Prior(0), "lensing": Prior(1)} | {k: v for k, v in priors.items() if k not in self.fixed}
        self.names = tuple(free)
        self.mean, self.sigma, self.low, self.high = np.array(
            [list(vars(p).values()) for p in free.values()]
        ).T
        # A flat prior adds no pull. It enters the curvature as a normal one of its variance, so that none is zero.
        self.curvature = np.maximum(self.sigma**-2, 12 / (self.high - self.low) ** 2)

    def __call__(self, points: np.ndarray, departures: np.ndarray) -> np.ndarray:
        """Band powers (sample, bin, pair), from (sample, parameter) and (sample, kind, bin)."""
        values = dict(zip(self.names[2:], points.T[2:, :, None], strict=True))
        values |= {name: np.full((len(points), 1), value) for name, value in self.fixed.items()}
        return self.foregrounds(values, departures) + np.tensordot(points[:, :2], self._cmb, 1)

    def penalty(self, points: np.ndarray) -> np.ndarray:
        """-2 ln of the prior, within its bounds."""
        return np.sum(((points - self.mean) / self.sigma) ** 2, axis=-1)

    def with_derivatives(self, point: np.ndarray, departures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The model, and its derivatives by each parameter and then by each kind of departure.

        A bin depends on its own departures alone, so all bins are moved at once.
        """
        count, kinds = len(point), len(departures)
        widths = np.where(self.curvature > 0, self.curvature, 1) ** -0.5
        steps = np.diag(_DERIVATIVE_STEP * np.concatenate([widths, np.ones(kinds)]))
        moves = np.concatenate([steps, -steps, 0 * steps[:1]])
        points = np.clip(point + moves[:, :count], self.low, self.high)
        models = self(points, departures + moves[:, count:, None])
        moves[:, :count], half = points - point, len(steps)
        spans = (moves[:half] - moves[half:-1]).diagonal()
        return models[-1], (models[:half] - models[half:-1]) / spans[:, None, None]

    def physical(self, model: np.ndarray, r: float) -> np.ndarray:
        """The nearest signal that a sky could have."""
        raised = model - min(r, 0) * self._cmb[R]
        return as_pairs(of_matrices(lambda power: power.clip(0), as_matrices(raised)))


class Linearised:
    """The model to first order about a point, in whitened band powers, with the departures integrated out."""

    def __init__(
        self, sky: SkyModel, point: np.ndarray, departures: np.ndarray, weights: Whitener | Covariance
    ) -> None:
        self.sky, self.point, self.departures = sky, point, departures
        self.model, changes = sky.with_derivatives(point, departures)
        if not isinstance(weights, Whitener):
            weights = Whitener(weights(sky.physical(self.model, point[R])))
        self.whiten = weights
        self._patterns, changes = changes[len(point) :], sky.residuals.decrease(self.model, changes)
        white = self.whiten(np.concatenate([changes[: len(point)], sky.residuals(self.model)[None]]))
        self.design, self.left = white[..., :-1], white[..., -1:]
        self._own = self.whiten.each_bin(changes[len(point) :])
        self._own_covariance = np.linalg.inv(self._own.mT @ self._own + np.eye(self._own.shape[-1]))
        # What the data would leave with no departures, to first order.
        self.bare = self.left + self._own @ self.by_block(departures[None])
        self._weighted = self.weigh(self.design)
        self.precision = inner(self._weighted, self.design) + np.diag(sky.curvature)
        self.pull = inner(self._weighted, self.bare)[:, 0] - (point - sky.mean) / sky.sigma**2

    def by_block(self, departures: np.ndarray) -> np.ndarray:
        """(block, departure, sample) from (sample, kind, bin)."""
        return departures.T.reshape(self.whiten.blocks, self._own.shape[-1], len(departures))

    def by_bin(self, departures: np.ndarray) -> np.ndarray:
        return departures.reshape(*self.departures.shape[::-1], departures.shape[-1]).T

    def absorbed(self, white: np.ndarray) -> np.ndarray:
        """The departures (block, departure, column) that best fit these columns."""
        return self._own_covariance @ (self._own.mT @ white)

    def weigh(self, white: np.ndarray) -> np.ndarray:
        """Times the inverse of the covariance, once that holds the departures' own."""
        return white - self._own @ self.absorbed(white)

    def step(self, is_held: np.ndarray) -> np.ndarray:
        """To the peak. A parameter on a bound stays there if it would leave its range."""
        is_held, step = is_held.copy(), np.zeros(len(self.point))
        at_low, at_high = self.point <= self.sky.low, self.point >= self.sky.high
        is_held |= at_low & (self.pull < 0) | at_high & (self.pull > 0)
        while True:
            step[:], free = 0, np.flatnonzero(~is_held)
            step[free] = np.linalg.solve(self.precision[np.ix_(free, free)], self.pull[free])
            if not (leaving := at_low & (step < 0) | at_high & (step > 0)).any():
                return step
            is_held |= leaving

    def departures_after(self, steps: np.ndarray) -> np.ndarray:
        """The best ones (sample, kind, bin) for steps (sample, parameter)."""
        return self.by_bin(self.absorbed(self.bare) - self.absorbed(self.design) @ steps.T)

    def chi_square(self, points: np.ndarray, departures: np.ndarray) -> np.ndarray:
        """Of the data and the departures' prior, at each sample."""
        white = self.whiten(self.sky.residuals(self.sky(points, departures)))
        return np.sum(white**2, axis=(0, 1)) + np.sum(departures**2, axis=(1, 2))

    def marginal_chi_square(self, points: np.ndarray, excess: np.ndarray | float = 0) -> np.ndarray:
        """With the departures integrated out. They keep the patterns that they have here, so their volume is fixed.

        `excess` is added to the model's band powers.
        """
        departures = self.departures_after(points - self.point)
        model = self.sky(points, np.broadcast_to(self.departures, departures.shape)) + excess
        model += np.einsum("skb,kbp->sbp", departures - self.departures, self._patterns)
        white = self.whiten(self.sky.residuals(model))
        bare = white + self._own @ self.by_block(departures)
        return np.sum(bare * self.weigh(bare), axis=(0, 1))

    def fitted_count(self, free: np.ndarray) -> float:
        """How many numbers the data determine: the trace of the hat matrix."""
        own = self._own_covariance
        weighted = self._weighted[..., free]
        named = np.linalg.solve(self.precision[np.ix_(free, free)], inner(weighted, weighted))
        return float(own.shape[0] * own.shape[1] - np.einsum("bii", own).sum() + named.trace())

    def beyond(self, white: np.ndarray, free: np.ndarray) -> np.ndarray:
        """`weigh`, with the `free` parameters integrated out too."""
        weighted, precision = self._weighted[..., free], self.precision[np.ix_(free, free)]
        return self.weigh(white) - weighted @ np.linalg.solve(precision, inner(weighted, white))

    def response(self, white: np.ndarray) -> np.ndarray:
        """(column, ell): how each column's product with the data answers to the CMB's C_ell.

        Under Hamimeche-Lewis, a pair's window is scaled as its bin's flat spectrum is.
        """
        windows = self.sky.spectra.windows
        flat = np.broadcast_to(windows.sum(axis=-1), self.model.shape)
        gains = self.sky.residuals.decrease(self.model, flat[None])[0] / flat
        weights = self.whiten.transposed(white).reshape(-1, *flat.shape) * gains
        shared = weights.sum(axis=-1, keepdims=True) if windows.shape[1] == 1 else weights
        return np.tensordot(shared, windows, 2)


def inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(column, column) of two arrays (block, row, column)."""
    return a.reshape(-1, a.shape[-1]).T @ b.reshape(-1, b.shape[-1])


def find_peak(sky: SkyModel, lensing: float | None, covariance: Covariance | None) -> tuple[Linearised, bool]:
    """And whether the steps settled. `lensing` holds that amplitude. A `covariance` follows the model at each step."""
    point, is_held = sky.mean.clip(sky.low, sky.high), np.zeros(len(sky.mean), bool)
    if lensing is not None:
        point[LENSING], is_held[LENSING] = lensing, True
    weights = covariance or Whitener(sky.spectra.covariance)
    here = Linearised(
        sky, point, np.zeros((sky.foregrounds.departures, len(sky.spectra.bandpowers))), weights
    )
    for _ in range(_MOST_STEPS):
        if not np.isfinite(here.precision).all() or not np.isfinite(here.pull).all():
            raise np.linalg.LinAlgError("the model is no covariance of a sky")
        step, before = here.step(is_held), np.sum(here.left**2) + np.sum(here.departures**2)
        promised = before - np.sum(here.bare * here.weigh(here.bare)) + step @ here.pull
        if promised < _SETTLED:
            return here, True
        change = here.departures_after(step[None])[0] - here.departures
        for share in _HALVINGS:
            point = np.clip(here.point + share * step, sky.low, sky.high)
            departures = here.departures + share * change
            with np.errstate(all="ignore"):
                after = here.chi_square(point[None], departures[None])[0] + sky.penalty(point)
            if after < before + sky.penalty(here.point):
                break
        else:
            return here, promised < _NEAR
        here = Linearised(sky, point, departures, weights)
    return here, promised < _NEAR

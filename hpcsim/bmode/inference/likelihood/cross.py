"""r from the cross-spectra of all channels. docs/cross-spectra.md has the method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.special import chdtrc, softmax

from hpcsim.bmode.inference.likelihood.foregrounds import Foregrounds, Moments, Prior
from hpcsim.bmode.inference.likelihood.peak import (
    LENSING,
    Covariance,
    Linearised,
    R,
    SkyModel,
    Templates,
    find_peak,
    inner,
)
from hpcsim.bmode.inference.likelihood.posterior import Fit, Posterior, cell_edges, mixture, normalised
from hpcsim.bmode.sky.cross import CrossSpectra, as_matrices, as_pairs
from hpcsim.engine.report.intervals import POOR_FIT

_UNFITTED = 0.1  # the least share of a pattern that the fit must leave, for the pooled test to count it


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    foregrounds: Callable[[CrossSpectra], Foregrounds] = Moments
    priors: Mapping[str, Prior] = field(default_factory=dict)  # in place of the model's own
    lensing: float = 1.0  # the amplitude that `r_fixed_lensing` takes
    is_lensing_free: bool = True  # or else `r` is `r_fixed_lensing`
    r_max: float = 0.5


class Bandpowers(NamedTuple):
    """Of the CMB, as C_ell in µK²."""

    cl: np.ndarray
    covariance: np.ndarray
    windows: np.ndarray  # (bin, ell), from ell = 2


def _gaussian(r_max: float, mean: float, variance: float) -> Posterior:
    edges = cell_edges(r_max)
    return normalised(edges, softmax(-(((edges[1:] + edges[:-1]) / 2 - mean) ** 2) / (2 * variance)))


@dataclass(frozen=True)
class CrossFit:
    """The fit about its peak. Each property is computed when it is first read."""

    peak: Linearised
    options: FitOptions
    has_settled: bool  # whether the peak was found

    @property
    def spectra(self) -> CrossSpectra:
        """With the covariance that the fit ended on."""
        return replace(self.peak.sky.spectra, covariance=self.peak.whiten.covariance)

    @property
    def model(self) -> np.ndarray:
        """The best fit (bin, pair), in which r may be negative."""
        return self.peak.model

    @property
    def names(self) -> tuple[str, ...]:
        """r, lensing, and the foregrounds' parameters that are not fixed."""
        return self.peak.sky.names

    def gaussian(self, *, is_lensing_free: bool) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of all `names`, with no bound on r."""
        mean = self.peak.point + self.peak.step(np.zeros(len(self.names), bool))
        covariance = np.linalg.inv(self.peak.precision)
        if is_lensing_free:
            return mean, covariance
        slopes = covariance[LENSING] / covariance[LENSING, LENSING]
        shift = slopes * (self.options.lensing - mean[LENSING])
        return mean + shift, covariance - np.outer(slopes, covariance[LENSING])

    @cached_property
    def parameters(self) -> dict[str, tuple[float, float]]:
        """The estimate and the error of each of `names`, with no bound on r."""
        mean, covariance = self.gaussian(is_lensing_free=self.options.is_lensing_free)
        errors = np.sqrt(covariance.diagonal().clip(0))
        return dict(zip(self.names, zip(mean.tolist(), errors.tolist(), strict=True), strict=True))

    @property
    def r_unbounded(self) -> tuple[float, float]:
        return self.parameters["r"]

    @cached_property
    def posteriors(self) -> Fit:
        """In closed form, from the Gaussian about the peak."""
        (mean, covariance), (fixed_mean, fixed_covariance) = (
            self.gaussian(is_lensing_free=is_free) for is_free in (True, False)
        )
        free = _gaussian(self.options.r_max, mean[R], covariance[R, R])
        fixed = _gaussian(self.options.r_max, fixed_mean[R], fixed_covariance[R, R])
        slope = covariance[R, LENSING] / covariance[R, R]
        means = mean[LENSING] + slope * (free.centres - mean[R])
        variance = covariance[LENSING, LENSING] - slope * covariance[R, LENSING]
        lensing = mixture(free.masses, means, np.full(len(means), variance))
        return Fit(free if self.options.is_lensing_free else fixed, lensing, fixed)

    @property
    def _free(self) -> np.ndarray:
        return np.delete(np.arange(len(self.names)), [] if self.options.is_lensing_free else [LENSING])

    def _pooled(self) -> tuple[float, int]:
        """The gain in chi-square, and its degrees of freedom, from one more amplitude for each pair.

        A wrong spectrum in frequency leaves the same pattern in every bin, which hundreds of degrees of freedom hide.
        """
        peak, count = self.peak, self.model.shape[1]
        rms = np.sqrt(abs(as_matrices(self.model).diagonal(axis1=1, axis2=2)))
        patterns = np.eye(count)[:, None] * as_pairs(rms[:, :, None] * rms[:, None])
        white = peak.whiten(peak.sky.residuals.decrease(self.model, patterns))
        basis = np.linalg.qr(white.reshape(-1, count))[0].reshape(white.shape)
        shares, turn = eigh(inner(basis, peak.beyond(basis, self._free)))
        step = peak.step(~np.isin(np.arange(len(self.names)), self._free))
        scores = turn.T @ inner(basis, peak.weigh(peak.bare - peak.design @ step[:, None]))[:, 0]
        kept = shares > _UNFITTED
        return float(np.sum(scores[kept] ** 2 / shares[kept])), int(kept.sum())

    @cached_property
    def goodness_of_fit(self) -> dict[str, float]:
        """`p_value` is the chance that the lower of two tests is as low."""
        whole = float(np.sum(self.peak.left**2)), round(self.model.size - self.peak.fitted_count(self._free))
        pooled = self._pooled()
        chances = [chdtrc(count, value) if count > 0 else 1 for value, count in (whole, pooled)]
        return {
            "chi_square": whole[0],
            "degrees_of_freedom": whole[1],
            "pooled_chi_square": pooled[0],
            "pooled_degrees_of_freedom": pooled[1],
            "p_value": float(min(chances) * (2 - min(chances))),
        }

    @property
    def is_good(self) -> bool:
        return self.has_settled and self.goodness_of_fit["p_value"] >= POOR_FIT

    @property
    def is_detected(self) -> bool:
        """At 3 sigma, and only if the model fits."""
        return self.posteriors.r.is_detected and self.is_good

    @cached_property
    def bandpowers(self) -> Bandpowers:
        """With every bin free, and the foregrounds integrated out."""
        peak, sky, others = self.peak, self.peak.sky, np.arange(2, len(self.names))
        flat = np.broadcast_to(sky.spectra.windows.sum(axis=-1), self.model.shape)
        changes = sky.residuals.decrease(self.model, flat[None])
        white = peak.whiten(np.eye(len(flat))[:, :, None] * changes)
        weights = peak.beyond(white, others)
        covariance = np.linalg.inv(inner(weights, white))
        # The priors' pull on the foregrounds is the one part of `beyond` that is not in the data.
        away = ((peak.point - sky.mean) / sky.sigma**2)[others]
        drift = peak.design[..., others] @ np.linalg.solve(peak.precision[2:, 2:], away)[:, None]
        excess = covariance @ (inner(weights, peak.bare) + inner(peak.weigh(white), drift))[:, 0]
        windows = covariance @ peak.response(weights)
        cl = peak.point[R] * sky.templates.tensors + peak.point[LENSING] * sky.templates.lensing
        return Bandpowers(windows @ cl[: windows.shape[1]] + excess, covariance, windows)


def fit_spectra(
    spectra: CrossSpectra,
    templates: Templates,
    options: FitOptions | None = None,
    *,
    covariance: Covariance | None = None,
) -> CrossFit:
    """`covariance` gives that of the spectra for a signal, and then stands in for their own: it follows the fit."""
    options = options or FitOptions()
    foregrounds = options.foregrounds(spectra)
    sky = SkyModel(spectra, templates, foregrounds, {**foregrounds.priors, **options.priors})
    peak, has_settled = find_peak(sky, None if options.is_lensing_free else options.lensing, covariance)
    return CrossFit(peak, options, has_settled)

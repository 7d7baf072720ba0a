"""The one road from a cleaning to cosmology: cleaned maps, their spectrum, and the posterior of r and lensing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import chdtrc

from hpcsim.bmode.harmonics import LMIN, multipoles, per_mode
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.cleaner import Cleaner
from hpcsim.bmode.inference.likelihood.cleaned import Likelihood
from hpcsim.bmode.inference.likelihood.posterior import Fit, Priors, fit
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky, Spectrum
from hpcsim.bmode.inference.spectra.weighted import WeightedSpectrum
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.survey.coverage import ObservedAlm


@dataclass(frozen=True)
class Estimate:
    """All that is found of one sky, in µK_CMB. Each property is computed when it is first read."""

    b: np.ndarray  # the cleaned pure harmonics
    sky: CleanedSky
    pattern: np.ndarray  # (node): the error's power at the high multipoles, over `sky.high_error`
    details: Mapping[str, np.ndarray]
    priors: Priors

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.sky, self.priors.theory.spectrum(tuning.FIDUCIAL_R, lensing=self.priors.lensing))

    @cached_property
    def fit(self) -> Fit:
        return fit(Likelihood(self.sky), self.priors)

    @cached_property
    def theory(self) -> np.ndarray:
        """At the medians of r and lensing."""
        return self.priors.theory.spectrum(self.fit.r.median, lensing=max(self.fit.lensing.median, 0))

    @cached_property
    def band_covariance(self) -> np.ndarray:
        """Under that theory. One that followed the band powers themselves would favour the low ones."""
        return self.spectrum.band_covariance(self.theory)

    @cached_property
    def _r_weights(self) -> np.ndarray:
        theory, r = self.priors.theory, max(self.fit.r.median, tuning.FIDUCIAL_R)
        return self.spectrum.least_squares(np.array([theory.spectrum(r, lensing=0) / r, theory.spectrum(0)]))[
            0
        ]

    def _r_sigma(self, covariance: np.ndarray) -> float:
        return float(np.sqrt(self._r_weights @ covariance @ self._r_weights))

    @property
    def r_unbounded(self) -> tuple[float, float]:
        """With lensing fitted and no prior, so that its mean over skies shows a bias; and its error."""
        return float(self._r_weights @ self.spectrum.bandpowers), self._r_sigma(self.band_covariance)

    @cached_property
    def goodness_of_fit(self) -> dict[str, float]:
        value = self.spectrum.chi_square(self.theory, self.band_covariance)
        freedom = len(self.spectrum.bandpowers) - 2
        return {"chi_square": value, "degrees_of_freedom": freedom, "p_value": float(chdtrc(freedom, value))}

    def summary(self, truth: np.ndarray) -> dict[str, Any]:
        """What the scores are made from. `truth` is the C_ell from which the CMB was drawn."""
        return {name: posterior.quantiles for name, posterior in self.fit._asdict().items()} | {
            "bandpowers": self.spectrum.bandpowers,
            "bandpower_sigma": np.sqrt(self.band_covariance.diagonal()),
            "r_unbounded": self.r_unbounded,
            "r_sigma_at_truth": self._r_sigma(self.spectrum.band_covariance(truth)),
            "detected": self.fit.r.is_detected,
            "p_value": self.goodness_of_fit["p_value"],
        }


class Estimator:
    def __init__(self, observatory: Observatory, cleaner: Cleaner) -> None:
        self._observatory, self.cleaner = observatory, cleaner
        self._spectrum = WeightedSpectrum(observatory.coverage)

    def __call__(self, skies: ObservedAlm, priors: Priors) -> Iterator[Estimate]:
        for maps in self.cleaner(skies):
            patterns = self._spectrum.pattern(maps)
            for index, sky in enumerate(self._spectrum(maps)):
                details = {name: values[index] for name, values in maps.details.items()}
                yield Estimate(maps.b[index], sky, patterns[index], details, priors)

    def maps(self, estimate: Estimate, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The B map under a window, which is from ell = 0, and the rms error of each pixel. Both are NaN outside."""
        sky, observatory, scales = estimate.sky, self._observatory, self._observatory.scales
        window, on_sky = window[LMIN : scales.lmax + 1], observatory.coverage.low.on_sky
        modes = np.pad(on_sky, [(0, 0), (0, len(estimate.b) - on_sky.shape[1])]) * per_mode(window)
        low = observatory.sphere.synthesize(modes) if len(modes) else np.zeros((0, 12 * observatory.nside**2))
        inside = np.where(observatory.mask_weights > 0, observatory.mask_weights, np.nan)
        is_high = observatory.ell > scales.last_low
        high = observatory.sphere.synthesize(estimate.b * per_mode(window * is_high)) / inside
        shares = (2 * multipoles(scales.lmax) + 1) * window**2 * is_high / (4 * np.pi)
        pattern = self._spectrum.grid.on_healpix(estimate.pattern, observatory.nside)
        variance = shares @ scales.members[:, scales.low_steps :] @ sky.high_error * pattern
        variance *= observatory.coverage.unevenness(observatory.nside) * np.sign(inside)
        variance += np.sum(sky.low_error @ low * low, axis=0)
        return sky.low @ low + high, np.sqrt(variance)

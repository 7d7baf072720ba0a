"""The estimator `robust`: from observed harmonics to a cleaned map with its error, and from that to cosmology."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from scipy.special import chdtrc

from hpcsim.bmode.harmonics import LMIN, count_modes, multipoles, per_mode
from hpcsim.bmode.inference.cleaning.checks import TrainedRange
from hpcsim.bmode.inference.cleaning.cleaner import LENSING_LEVEL, Cleaned, Cleaner
from hpcsim.bmode.inference.cleaning.loss import Learner
from hpcsim.bmode.inference.cleaning.separation import Separated, Separator, map_unit
from hpcsim.bmode.inference.likelihood.cleaned import Likelihood
from hpcsim.bmode.inference.likelihood.posterior import Fit, Priors, fit
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky, Spectrum
from hpcsim.bmode.sky.coverage import Seen
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.engine import device
from hpcsim.engine.training.model import Model

# On the network's spreads, which are a scatter over Galaxies. For the one Galaxy that we have, the miss is a bias.
_CAUTION = 2.0
_HOLES = 2.5  # the gain that filling holes may add, over their share of the area
_FIDUCIAL_R = 1e-3  # for the weights of the spectrum


def skies_at_once(lmax: int) -> int:
    """Up to about 600 MB of the network's arrays."""
    return int(np.clip(140_000 // count_modes(lmax), 1, 10))


def learner(observatory: Observatory, width: int, lensing: float) -> Learner:
    level = max(lensing, 0.1) * LENSING_LEVEL / map_unit(observatory) ** 2
    return Learner(Cleaner(observatory, width), level, 4 * len(observatory.instrument) - 1)


@dataclass(frozen=True)
class Finding:
    """All that is found of one sky, in µK_CMB."""

    b: np.ndarray  # the cleaned pure harmonics
    sky: CleanedSky
    pattern: np.ndarray  # (node): the error's power at the high multipoles, over `sky.high_error`
    weights: np.ndarray  # (channel): of the ILC that the network corrects
    angle_deg: np.ndarray  # the common error of angle that was removed, and its error
    checks: np.ndarray
    priors: Priors

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.sky, self._fiducial)

    @property
    def _fiducial(self) -> np.ndarray:
        return self.priors.theory.spectrum(_FIDUCIAL_R, lensing=self.priors.lensing)

    @property
    def r_unbounded(self) -> tuple[float, float]:
        """With lensing fitted and no prior, so that its mean over skies shows a bias; and its error."""
        theory, r = self.priors.theory, max(self.fit.r.median, _FIDUCIAL_R)
        shapes = np.array([theory.spectrum(r, lensing=0) / r, theory.spectrum(0)])
        return self.spectrum.amplitude(shapes, self._fiducial, self.theory)

    @cached_property
    def fit(self) -> Fit:
        return fit(Likelihood(self.sky), self.priors)

    @cached_property
    def theory(self) -> np.ndarray:
        """At the medians of r and lensing."""
        return self.priors.theory.spectrum(self.fit.r.median, lensing=max(self.fit.lensing.median, 0))

    @cached_property
    def goodness_of_fit(self) -> dict[str, float]:
        chi_square, freedom = self.spectrum.chi_square(self.theory), len(self.spectrum.bandpowers) - 2
        return {
            "chi_square": chi_square,
            "degrees_of_freedom": freedom,
            "p_value": float(chdtrc(freedom, chi_square)),
        }

    def summary(self) -> dict[str, Any]:
        """What the scores are made from."""
        spectrum = self.spectrum
        return {name: posterior.quantiles for name, posterior in self.fit._asdict().items()} | {
            "cl": spectrum.cl,
            "cl_sigma": spectrum.sigma,
            "bandpowers": spectrum.bandpowers,
            "bandpower_sigma": np.sqrt(spectrum.band_covariance.diagonal()),
            "r_unbounded": self.r_unbounded,
            "detected": self.fit.r.is_detected,
            "p_value": self.goodness_of_fit["p_value"],
        }


class Robust:
    def __init__(self, observatory: Observatory, model: Model, calibration: Calibration) -> None:
        self._observatory, self._calibration = observatory, calibration
        self._separator = Separator(observatory, calibration)
        self._decoupling = observatory.coverage.decoupling(observatory.scales.low_steps)
        self._network = model.load_into(
            learner(observatory, len(model.state["network.weigher.local_in.bias"]), 1)
        ).network.to(device.current() or "cpu")
        self.range = TrainedRange(model.state["lowest"], model.state["highest"], observatory.instrument)

    def __call__(self, skies: Seen, priors: Priors) -> Iterator[Finding]:
        step = skies_at_once(self._observatory.lmax)
        for start in range(0, len(skies.pure.b), step):
            yield from self._batch(skies.map(itemgetter(slice(start, start + step))), priors)

    def _low(self, cleaned: Cleaned, index: int) -> dict[str, np.ndarray]:
        modes, unit = self._observatory.coverage.low, self._separator.unit
        values, covariances, spreads = np.zeros(0), np.zeros((3, 0, 0)), np.ones(2)
        if cleaned.low is not None and cleaned.errors.low:
            values, *parts, spreads = (
                t[index].cpu().double().numpy() for t in (cleaned.low, *cleaned.errors.low)
            )
            covariances = np.array(parts) * unit**2
        return {
            "low": values * unit,
            "response": modes.response,
            "spread": modes.spread,
            "uncertain": covariances[:2],
            "certain": covariances[2],
            "low_spreads": _CAUTION * spreads,
        }

    def _batch(self, skies: Seen, priors: Priors) -> Iterator[Finding]:
        network, separator, calibration = self._network, self._separator, self._calibration
        scales, coverage = self._observatory.scales, self._observatory.coverage
        separated, found = separator(skies)
        like = network.grid.area
        with torch.inference_mode():
            cleaned = network(
                Separated(
                    *(
                        torch.tensor(a, dtype=like.dtype, device=like.device)
                        for a in separated
                        if a is not None
                    )
                )
            )
            errors = cleaned.errors
            spectra = network.spectrum(cleaned.filtered, errors.weights, errors.variance)
            patterns = errors.variance / network.spectrum.mean(errors.variance[..., None], errors.weights)
        tensors = (cleaned.b, *spectra, patterns, errors.high, errors.high_spreads)
        arrays = zip(*(tensor.cpu().double().numpy() for tensor in tensors), strict=True)
        # Each fitted weight takes one of the CMB's high modes away, and the error's power counts it again.
        kept, decoupling = (
            1 - 2 * (separator.components + 1) / separator.modes,
            self._decoupling[:, scales.high],
        )
        for index, (alm, power, scatter, pattern, parts, spreads) in enumerate(arrays):
            units = separator.unit**2 * separated.redness[index]
            power, parts = (cl * units[scales.high] @ decoupling.T for cl in (power, parts))
            weights = separated.weights[index, 0] / separator.depth * separator.unit
            sky = CleanedSky(
                multipoles=np.array([scales.lmin, scales.lmax, scales.width]),
                **self._low(cleaned, index),
                high=(power - parts.sum(axis=0)) / kept,
                high_windows=self._decoupling @ coverage.coupling,
                high_parts=parts,
                high_scatter=decoupling @ scatter @ decoupling.T,
                high_spreads=_CAUTION * spreads,
                gain_rms=np.array(
                    np.linalg.norm(
                        [
                            calibration.common_gain_rms,
                            *calibration.gain_rms * weights,
                            _HOLES * coverage.holes,
                        ]
                    )
                ),
            )
            b = alm * per_mode(np.sqrt(units) * (self._observatory.ell >= scales.lmin))
            yield Finding(b, sky, pattern, weights, found.angle_deg[index], found.checks[index], priors)

    def maps(self, finding: Finding, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The B map under a window, which is from ell = 0, and the rms error of each pixel. Both are NaN outside."""
        sky, observatory, scales = finding.sky, self._observatory, self._observatory.scales
        window, on_sky = window[LMIN : scales.lmax + 1], observatory.coverage.low.on_sky
        modes = np.pad(on_sky, [(0, 0), (0, len(finding.b) - on_sky.shape[1])]) * per_mode(window)
        low = observatory.sphere.synthesize(modes) if len(modes) else np.zeros((0, 12 * observatory.nside**2))
        inside = np.where(observatory.mask_weights > 0, observatory.mask_weights, np.nan)
        is_high = observatory.ell > scales.last_low
        high = observatory.sphere.synthesize(finding.b * per_mode(window * is_high)) / inside
        shares = (2 * multipoles(scales.lmax) + 1) * window**2 * is_high / (4 * np.pi)
        pattern = self._network.grid.on_healpix(finding.pattern, observatory.nside)
        variance = shares @ scales.members[:, scales.low_steps :] @ sky.high_error * pattern
        variance *= observatory.coverage.unevenness(observatory.nside) * np.sign(inside)
        variance += np.sum((sky.uncertain.sum(axis=0) + sky.certain) @ low * low, axis=0)
        return sky.low @ low + high, np.sqrt(variance)

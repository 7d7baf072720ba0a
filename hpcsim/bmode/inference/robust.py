"""The estimator `robust`: from observed harmonics to a cleaned map with its error, and from that to cosmology."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import chdtrc

from hpcsim.bmode.harmonics import LMIN, Modes, count_modes, multipoles, per_mode
from hpcsim.bmode.inference.cleaning.checks import TrainedRange
from hpcsim.bmode.inference.cleaning.cleaner import Cleaner
from hpcsim.bmode.inference.cleaning.judge import Errors
from hpcsim.bmode.inference.cleaning.loss import Learner
from hpcsim.bmode.inference.cleaning.separation import Separated, Separator, map_unit
from hpcsim.bmode.inference.likelihood import Likelihood
from hpcsim.bmode.inference.posterior import Fit, Priors, fit
from hpcsim.bmode.inference.spectra import CleanedSky, Spectrum
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.engine.training.model import Model

_LENSING_LEVEL = 2e-6  # µK²
# On the network's spreads, which are a scatter over Galaxies. For the one Galaxy that we have, the miss is a bias.
_CAUTION = 2.0
_FIDUCIAL_R = 1e-3  # for the weights of the spectrum


def skies_at_once(lmax: int) -> int:
    """About 200 MB of the network's arrays."""
    return max(25_000 // count_modes(lmax), 1)


def learner(observatory: Observatory, width: int, lensing: float) -> Learner:
    instrument, mask = observatory.instrument, observatory.mask_weights if observatory.is_masked else None
    network = Cleaner(instrument.frequency_ghz, observatory.lmax, width, mask)
    return Learner(
        network, max(lensing, 0.1) * _LENSING_LEVEL / map_unit(instrument) ** 2, 4 * len(instrument) - 1
    )


@dataclass(frozen=True)
class Finding:
    """All that is found of one sky, in µK_CMB."""

    b: np.ndarray  # the cleaned harmonics
    sky: CleanedSky
    pattern: np.ndarray  # (node): the error's power at the high multipoles, over `sky.high_error`
    weights: np.ndarray  # (channel): of the ILC that the network corrects
    angle_deg: float
    checks: np.ndarray
    priors: Priors

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.sky, self.priors.theory.spectrum(_FIDUCIAL_R, lensing=self.priors.lensing))

    @cached_property
    def fit(self) -> Fit:
        return fit(Likelihood(self.sky), self.priors)

    @cached_property
    def theory(self) -> np.ndarray:
        """At the medians of r and lensing."""
        return self.priors.theory.spectrum(self.fit.r.median, lensing=max(self.fit.lensing.median, 0))

    @cached_property
    def goodness_of_fit(self) -> dict[str, float]:
        chi_square, freedom = self.spectrum.chi_square(self.theory), len(self.sky.windows) - 2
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
            "detected": self.fit.r.is_detected,
            "p_value": self.goodness_of_fit["p_value"],
        }


class Robust:
    def __init__(self, observatory: Observatory, model: Model, calibration: Calibration) -> None:
        self._observatory, self._calibration = observatory, calibration
        self._separator = Separator(observatory.instrument, observatory.lmax, calibration)
        self._network = model.load_into(
            learner(observatory, len(model.state["network.weigher.local_in.bias"]), 1)
        ).network
        self.range = TrainedRange(model.state["lowest"], model.state["highest"], observatory.instrument)

    def __call__(self, skies: Modes, priors: Priors) -> Iterator[Finding]:
        """For each of (sky, channel, mode), with no beam."""
        step = skies_at_once(self._observatory.lmax)
        for start in range(0, len(skies.b), step):
            yield from self._batch(skies.map(lambda field: field[start : start + step]), priors)  # noqa: B023

    def _batch(self, skies: Modes, priors: Priors) -> Iterator[Finding]:
        network, separator, calibration = self._network, self._separator, self._calibration
        separated, found = separator(skies)
        with torch.inference_mode():
            b, filtered, errors = network(
                Separated(*(torch.from_numpy(a.astype(np.float32)) for a in separated))
            )
            spectra = network.spectrum(filtered, errors.weights, errors.variance)
            patterns = errors.variance / network.spectrum.mean(errors.variance[..., None], errors.weights)
        arrays = (tensor.double().numpy() for tensor in (b, *spectra, patterns, *errors))
        low, count = network.last_low - 1, count_modes(network.last_low)
        # Each fitted weight takes one of the CMB's high modes away, and the error's power counts it again.
        kept = 1 - 2 * (separator.components + 1) / (count_modes(network.grid.lmax) - count)
        for index, (alm, power, scatter, pattern, *rest) in enumerate(zip(*arrays, strict=True)):
            own, units = Errors(*rest), separator.unit**2 * separated.redness[index]
            scale, parts = per_mode(np.sqrt(units)), own.high * units[low:]
            squares = np.outer(scale[:count], scale[:count])
            weights = separated.weights[index, 0] / separator.depth * separator.unit
            sky = CleanedSky(
                low=(alm * scale)[:count],
                basis=network.basis,
                uncertain=np.array([own.lowest, own.upper]) * squares,
                certain=squares * np.asarray(own.fitted),
                low_spreads=_CAUTION * np.asarray(own.low_spreads),
                high=(power * units[low:] - parts.sum(axis=0)) / kept,
                high_parts=parts,
                high_scatter=scatter,
                high_spreads=_CAUTION * np.asarray(own.high_spreads),
                gain_rms=np.hypot(
                    calibration.common_gain_rms, calibration.gain_rms * np.linalg.norm(weights)
                ),
            )
            yield Finding(
                alm * scale, sky, pattern, weights, float(found.angle_deg[index]), found.checks[index], priors
            )

    def error_map(self, finding: Finding, window: np.ndarray) -> np.ndarray:
        """The rms error of each pixel of the B map under a window, which is from ell = 0."""
        sky, observatory = finding.sky, self._observatory
        modes = np.eye(len(sky.low), len(finding.b)) * per_mode(window[LMIN:])
        maps = observatory.sphere.synthesize(modes)
        low = np.sum((sky.uncertain.sum(axis=0) + sky.certain) @ maps * maps, axis=0)
        shares = ((2 * multipoles(observatory.lmax) + 1) * window[LMIN:] ** 2 / (4 * np.pi))[
            sky.last_low - 1 :
        ]
        return np.sqrt(
            low + shares @ sky.high_error * self._network.grid.on_healpix(finding.pattern, observatory.nside)
        )

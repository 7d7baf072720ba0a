"""The estimator `parametric`: from observed harmonics to the cross-spectra of all channels, and from those to r."""

from dataclasses import replace
from functools import partial

import numpy as np

from hpcsim.bmode.harmonics import Modes
from hpcsim.bmode.inference.checks.e_modes import EModes
from hpcsim.bmode.inference.likelihood.cross import CrossFit, FitOptions, fit_spectra
from hpcsim.bmode.inference.likelihood.peak import Linearised, Templates
from hpcsim.bmode.inference.spectra.pairs import Measured, PairSpectra
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.survey.coverage import CutSky
from hpcsim.bmode.theory import Theory

_MOST_SKY = 0.9  # beyond it the Galactic plane sets every spectrum
_BRIGHTEST = 1e5  # over the noise, in power. The covariance has its square as a condition number
_LEAST_MODES = 30  # of a band, for its power to be nearly Gaussian
_LEAST_BANDS, _LEAST_FREQUENCIES = 3, 5  # the CMB, dust and synchrotron, and the index of each


def why_not(observatory: Observatory) -> str:
    """Why this estimator gives no number for an experiment, or nothing."""
    coverage, frequencies = observatory.coverage, len(set(observatory.instrument.frequency_ghz))
    if not isinstance(coverage, CutSky) or coverage.footprint.kept.mean() > _MOST_SKY:
        return f"its foreground model does not describe a whole bright sky: mask {1 - _MOST_SKY:.0%} or more"
    if frequencies < _LEAST_FREQUENCIES:
        return f"its foreground model needs {_LEAST_FREQUENCIES} frequencies, and there are {frequencies}"
    modes = PairSpectra(observatory, Calibration()).modes
    if len(modes) < _LEAST_BANDS or modes.min() < _LEAST_MODES:
        return (
            f"its Gaussian likelihood needs {_LEAST_BANDS} bands of {_LEAST_MODES} modes, and there are {len(modes)} "
            f"of {modes.min():.0f} or more: raise sky.lmin or sky.lmax"
        )
    return ""


class Parametric:
    """`theory` reaches as far as the simulations."""

    def __init__(self, observatory: Observatory, theory: Theory, calibration: Calibration) -> None:
        self.spectra = PairSpectra(observatory, calibration)
        self.templates = Templates(lensing=theory.terms[0], tensors=theory.terms[1])

    def measure(self, sky: Modes, nulls: Modes | None, e_modes: EModes) -> Measured:
        """Of one sky's pure harmonics, once the angle that its E modes show is undone."""
        assert sky.e is not None
        field = (sky.e + 1j * sky.b) * np.exp(-2j * np.radians(e_modes.angle_deg * e_modes.is_clear))
        return self.spectra.measure(Modes(field.imag, field.real), nulls)

    def fit(self, measured: Measured, options: FitOptions) -> CrossFit | None:
        """None for a Galaxy that is far beyond the model.

        The covariance follows the fitted model, since the band powers' own would favour the low ones.
        """
        if self.spectra.brightness(measured) > _BRIGHTEST:
            return None
        spectra, covariance = self.spectra.cross_spectra(measured), partial(self.spectra.covariance, measured)
        try:
            return fit_spectra(spectra, self.templates, options, covariance=covariance)
        except np.linalg.LinAlgError:  # the search has run away to such a Galaxy
            return None

    def r_sigma_at(self, r: float, measured: Measured, fit: CrossFit) -> float:
        """The error that the fit would state if it had found this r."""
        point, covariance = np.r_[r, fit.peak.point[1:]], partial(self.spectra.covariance, measured)
        return replace(
            fit, peak=Linearised(fit.peak.sky, point, fit.peak.departures, covariance)
        ).r_unbounded[1]

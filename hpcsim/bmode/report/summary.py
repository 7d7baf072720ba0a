"""One sky's result from `robust` as an xarray Dataset."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr

from hpcsim.bmode.inference.checks.cautions import about_posteriors, about_spectrum
from hpcsim.bmode.inference.checks.outcomes import with_angle
from hpcsim.bmode.inference.cleaning.reduction import Reducer
from hpcsim.bmode.inference.estimate import Estimate
from hpcsim.bmode.inference.robust import Robust
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.survey.coverage import ObservedAlm
from hpcsim.engine.report.intervals import LIMITS, POOR_FIT

_POWER = {"units": "uK_CMB^2"}
_SIGMAS = {"68": 1.0, "95": 1.96}


def _spectra(estimate: Estimate) -> dict[str, Any]:
    spectrum, theory = estimate.spectrum, estimate.priors.theory
    spectra = {
        "cl": spectrum.cl,
        "cl_theory": spectrum.windows @ estimate.theory,
        "cl_lensing": spectrum.windows @ theory.spectrum(0, lensing=estimate.priors.lensing),
    }
    for level, sigmas in _SIGMAS.items():
        spectra |= {
            f"cl_lo{level}": spectrum.cl - sigmas * spectrum.sigma,
            f"cl_hi{level}": spectrum.cl + sigmas * spectrum.sigma,
        }
    return {name: ("ell", cl, _POWER) for name, cl in spectra.items()} | {
        "bandpowers": ("band", spectrum.bandpowers, _POWER),
        "bandpower_covariance": (("band", "other_band"), estimate.band_covariance, {"units": "uK_CMB^4"}),
        "bandpower_noise": ("band", spectrum.scales.band_averages @ spectrum.noise, _POWER),
        "bandpower_fiducial": ("band", spectrum.band_windows @ estimate.theory, _POWER),
        "bandpower_windows": (("band", "multipole"), spectrum.band_windows),
    }


def _likelihood(estimate: Estimate) -> dict[str, Any]:
    """The arrays of the cleaned sky, from which `Likelihood` can be made again."""
    arrays = {field.name: np.asarray(getattr(estimate.sky, field.name)) for field in fields(estimate.sky)}
    return {
        f"likelihood_{name}": ([f"likelihood_{name}_{axis}" for axis in range(a.ndim)], a)
        for name, a in arrays.items()
    }


def measure(
    estimate: Estimate,
    sky: ObservedAlm,
    sources: Sequence[str],
    robust: Robust,
    observatory: Observatory,
    window: np.ndarray,
) -> xr.Dataset:
    """Of a batch of one sky. `sources` name the channels, and `window` is the run's."""
    priors, scales = estimate.priors, observatory.scales
    fit, cautions = estimate.fit, robust.range.cautions(robust.checks(estimate), sources)
    cautions += about_spectrum(estimate.goodness_of_fit["p_value"])
    cautions += about_posteriors(fit, lensing=priors.lensing, key="--r-max")
    ilc = Reducer(observatory, window).from_pure(sky.pure.b)["cl_ilc"][0]
    maps = dict(zip(("cleaned_b", "cleaned_b_error"), robust.maps(estimate, window), strict=True))
    about = {"units": "uK_CMB", "ordering": "RING", "fwhm_arcmin": 60 * observatory.beam_fwhm_deg}
    variables = {
        **_spectra(estimate),
        "cl_ilc": ("ell", scales.step_averages @ ilc, _POWER),
        **{
            f"{name}_{limit}": value
            for name, posterior in fit._asdict().items()
            for limit, value in zip(LIMITS, posterior.quantiles, strict=True)
        },
        **dict(zip(("r_unbounded", "r_unbounded_sigma"), estimate.r_unbounded, strict=True)),
        "detected": fit.r.is_detected and estimate.goodness_of_fit["p_value"] >= POOR_FIT,
        "posterior": ("r", fit.r.density, {"prior": f"flat on 0 to {priors.r_max:g}"}),
        "posterior_fixed_lensing": ("r", fit.r_fixed_lensing.density),
        **estimate.goodness_of_fit,
        "weights": ("channel", estimate.details["weights"]),
        "source": ("channel", list(sources)),
        **{name: ("pixel", values, about) for name, values in maps.items()},
        **_likelihood(estimate),
    }
    axes = {
        "ell": scales.ell,
        "multipole": observatory.ell,
        "band": scales.band_averages @ scales.ell,
        "ell_min": ("band", scales.edges[:-1]),
        "ell_max": ("band", np.array(scales.edges[1:]) - 1),
        "r": fit.r.centres,
        "channel": list(observatory.instrument.labels),
    }
    return with_angle(xr.Dataset(variables, axes, {"cautions": cautions}), *estimate.details["angle_deg"])

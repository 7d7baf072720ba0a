"""One sky's result from `robust`, by the steps that the simulations took."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr

from hpcsim.bmode.inference.checks.outcomes import with_angle
from hpcsim.bmode.inference.likelihood.posterior import DETECTION
from hpcsim.bmode.inference.reduction import Reducer
from hpcsim.bmode.inference.robust import Finding, Robust
from hpcsim.bmode.sky.coverage import Seen
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.engine.report.intervals import LIMITS, POOR_FIT

_POWER = {"units": "uK_CMB^2"}
_SIGMAS = {"68": 1.0, "95": 1.96}


def range_fault(finding: Finding, robust: Robust, sources: Sequence[str]) -> str:
    if not robust.range.is_refused(finding.checks[None])[0]:
        return ""
    return (
        f"These maps lie outside what the model was trained on: {robust.range.findings(finding.checks, sources)}. "
        "Check each file's unit, beam, channel and POLCCONV, or train a run for this instrument"
    )


def _cautions(finding: Finding, robust: Robust, sources: Sequence[str]) -> list[str]:
    outside, cautions = robust.range.findings(finding.checks, sources), []
    if outside:
        cautions.append(f"The Galaxy's spectrum is rougher than any in training: {outside}.")
    density = finding.fit.r.density
    if (end := density[-1] / density.max()) > DETECTION:
        cautions.append(
            f"The posterior is still at {end:.0%} of its peak where the prior ends, at r = {finding.priors.r_max:g}. "
            "So the prior sets the upper limits, and r may be higher. --r-max widens it."
        )
    if (p := finding.goodness_of_fit["p_value"]) < POOR_FIT:
        cautions.append(
            f"Lensing plus tensor modes do not fit this spectrum (p = {p:.1g}). The spectrum and the band powers "
            "are as measured, but r and lensing do not describe them, and no detection is claimed."
        )
    lensing, fixed = finding.fit.lensing, finding.priors.lensing
    if not POOR_FIT < lensing.rank(fixed, limit=np.inf) < 1 - POOR_FIT:
        cautions.append(
            f"The lensing amplitude is {lensing.median:.2f}, so r_fixed_lensing, which takes {fixed:g}, is biased."
        )
    return cautions


def _spectra(finding: Finding) -> dict[str, Any]:
    spectrum, theory = finding.spectrum, finding.priors.theory
    spectra = {
        "cl": spectrum.cl,
        "cl_theory": spectrum.windows @ finding.theory,
        "cl_lensing": spectrum.windows @ theory.spectrum(0, lensing=finding.priors.lensing),
    }
    for level, sigmas in _SIGMAS.items():
        spectra |= {
            f"cl_lo{level}": spectrum.cl - sigmas * spectrum.sigma,
            f"cl_hi{level}": spectrum.cl + sigmas * spectrum.sigma,
        }
    return {name: ("ell", cl, _POWER) for name, cl in spectra.items()} | {
        "bandpowers": ("band", spectrum.bandpowers, _POWER),
        "bandpower_covariance": (("band", "other_band"), spectrum.band_covariance, {"units": "uK_CMB^4"}),
        "bandpower_windows": (("band", "multipole"), spectrum.band_windows),
    }


def _likelihood(finding: Finding) -> dict[str, Any]:
    """The arrays of the cleaned sky, from which `Likelihood` can be made again."""
    arrays = {field.name: np.asarray(getattr(finding.sky, field.name)) for field in fields(finding.sky)}
    return {
        f"likelihood_{name}": ([f"likelihood_{name}_{axis}" for axis in range(a.ndim)], a)
        for name, a in arrays.items()
    }


def measure(
    finding: Finding,
    sky: Seen,
    sources: Sequence[str],
    robust: Robust,
    observatory: Observatory,
    window: np.ndarray,
) -> xr.Dataset:
    """Of a batch of one sky. `sources` name the channels, and `window` is the run's."""
    priors, scales = finding.priors, observatory.scales
    cautions, fit = _cautions(finding, robust, sources), finding.fit
    ilc = Reducer(observatory, window).from_pure(sky.pure.b)["cl_ilc"][0]
    maps = dict(zip(("cleaned_b", "cleaned_b_error"), robust.maps(finding, window), strict=True))
    about = {"units": "uK_CMB", "ordering": "RING", "fwhm_arcmin": 60 * observatory.beam_fwhm_deg}
    variables = {
        **_spectra(finding),
        "cl_ilc": ("ell", scales.step_averages @ ilc, _POWER),
        **{
            f"{name}_{limit}": value
            for name, posterior in fit._asdict().items()
            for limit, value in zip(LIMITS, posterior.quantiles, strict=True)
        },
        **dict(zip(("r_unbounded", "r_unbounded_sigma"), finding.r_unbounded, strict=True)),
        "detected": fit.r.is_detected and finding.goodness_of_fit["p_value"] >= POOR_FIT,
        "posterior": ("r", fit.r.density, {"prior": f"flat on 0 to {priors.r_max:g}"}),
        "posterior_fixed_lensing": ("r", fit.r_fixed_lensing.density),
        **finding.goodness_of_fit,
        "weights": ("channel", finding.weights),
        "source": ("channel", list(sources)),
        **{name: ("pixel", values, about) for name, values in maps.items()},
        **_likelihood(finding),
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
    return with_angle(xr.Dataset(variables, axes, {"cautions": cautions}), *finding.angle_deg)

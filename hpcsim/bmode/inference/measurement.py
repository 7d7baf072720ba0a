"""One sky's result, by the steps that the simulations took."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr

from hpcsim.bmode.harmonics import LMIN, per_mode
from hpcsim.bmode.inference.checks.e_modes import EModes
from hpcsim.bmode.inference.checks.nulls import TESTS, overall
from hpcsim.bmode.inference.likelihood.posterior import DETECTION
from hpcsim.bmode.inference.reduction import Reducer
from hpcsim.bmode.inference.robust import Finding, Robust
from hpcsim.bmode.sky.coverage import Seen
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.engine.report.intervals import LIMITS, POOR_FIT

_POWER = {"units": "uK_CMB^2"}
_ANGLE_SIGMAS = 3.0  # from which the angle is said not to be zero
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
    angle, sigma = finding.angle_deg
    if abs(angle) > _ANGLE_SIGMAS * sigma:
        cautions.append(
            f"The polarization angles are off by {angle:.2f} ± {sigma:.2f} degrees, or the CMB's polarization is "
            "turned by as much. That is fitted and removed."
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
    ilc = Reducer(observatory, window).from_pure(sky.pure.b * per_mode(window[LMIN:]))["cl_ilc"][0]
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
        **dict(zip(("angle_deg", "angle_sigma_deg"), finding.angle_deg, strict=True)),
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
    return xr.Dataset(variables, axes, {"cautions": cautions})


def with_null_tests(result: xr.Dataset, p_values: np.ndarray) -> xr.Dataset:
    """From probabilities (null, channel, test)."""
    tests, cautions = (
        xr.DataArray(p_values, {"test": list(TESTS)}, ("null", "channel", "test")),
        result.cautions,
    )
    if (p := overall(p_values)) < POOR_FIT:
        _, channel, test = np.unravel_index(p_values.argmin(), p_values.shape)
        failure = (
            f"A null test fails (p = {p:.1g}, allowing for their number): {TESTS[test]!r} in channel "
            f"{result.channel[channel].item()}. The splits differ by more than noise, so do not trust this "
            "result, which claims no detection."
        )
        result, cautions = result.assign(detected=False), [failure, *cautions]
    return result.assign(null_tests=tests, null_p_value=p).assign_attrs(cautions=cautions)


def with_e_modes(result: xr.Dataset, found: EModes) -> xr.Dataset:
    spectra = {"ee": found.ee, "ee_sigma": found.ee_sigma, "ee_theory": found.theory}
    spectra |= {"eb": found.eb, "eb_sigma": found.eb_sigma}
    result = result.assign(
        {name: ("e_band", cl, _POWER) for name, cl in spectra.items()} | {"e_p_value": found.p_value}
    )
    result = result.assign_coords(
        e_ell_min=("e_band", found.edges[:-1]), e_ell_max=("e_band", found.edges[1:] - 1)
    )
    if found.is_clear:
        return result
    unclear = (
        "The CMB's E modes do not stand out from the noise and the foregrounds, so the data cannot confirm the pixel "
        "order, the sign of U, the beams or the unit. No detection is claimed."
    )
    return result.assign(detected=False).assign_attrs(cautions=[unclear, *result.cautions])

"""The page of one sky's result."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from healpy import UNSEEN

from hpcsim.bmode.inference.likelihood.posterior import DETECTION
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky
from hpcsim.bmode.io.bandpowers import encode_cross_spectra, encode_sacc
from hpcsim.bmode.io.fits import encode_maps
from hpcsim.bmode.report import figures, result_figures
from hpcsim.bmode.report.cross import both_estimators, cross_spectra_of
from hpcsim.bmode.report.fit_page import fit_page
from hpcsim.engine.arrays import encode_arrays
from hpcsim.engine.report.intervals import LIMITS, POOR_FIT
from hpcsim.engine.report.page import Figure, Page, Section

_SPECTRA = ("ell", "cl", "cl_lo68", "cl_hi68", "cl_lo95", "cl_hi95", "cl_ilc")


def _tests(result: xr.Dataset) -> str:
    """The outcome of the fit's test and of the null tests, in one sentence."""
    p = float(result.p_value)
    fit = f"Lensing plus tensors {'fails to fit' if p < POOR_FIT else 'fits'} the spectrum (p = {p:.2g})"
    if "null_tests" not in result:
        return f"{fit}, and maps without splits allow no null test."
    p = float(result.null_p_value)
    return f"{fit}, and {'a null test fails' if p < POOR_FIT else 'the null tests pass'} (p = {p:.2g})."


def _headline(result: xr.Dataset, fitted: dict[str, dict[str, float]]) -> str:
    about_r = "r < {upper95:.2g} at 95%: tensor modes are not detected at 3 sigma."
    if result.detected:
        about_r = (
            "r = {median:.3g}, with 68% in {lo68:.3g} to {hi68:.3g} and 95% in {lo95:.3g} to {hi95:.3g}."
        )
    elif result.posterior[0] < DETECTION * result.posterior.max():
        about_r = "No detection is claimed, for the reason in the cautions, although the fit gives r = {median:.3g}."
    about_lensing = "The lensing amplitude is {median:.2f}, with 68% in {lo68:.2f} to {hi68:.2f}."
    return " ".join(
        [about_r.format(**fitted["r"]), about_lensing.format(**fitted["lensing"]), _tests(result)]
    )


def _bands(result: xr.Dataset) -> dict[str, np.ndarray]:
    return {
        "ell_min": result.ell_min.values,
        "ell_max": result.ell_max.values,
        "ell": result.band.values,
        "cl": result.bandpowers.values,
        "sigma": np.sqrt(result.bandpower_covariance.values.diagonal()),
    }


def _attachments(result: xr.Dataset) -> dict[str, bytes]:
    cards = {
        "FWHM": (result.cleaned_b.fwhm_arcmin, "arcmin; pixel window applied"),
        "BANDLIM": int(result.multipole[-1]),
        "BAD_DATA": UNSEEN,
    }
    maps = {"B_MODE": result.cleaned_b, "B_ERROR": result.cleaned_b_error}
    prefix = "likelihood_"
    sky = {str(k).removeprefix(prefix): v.values for k, v in result.items() if str(k).startswith(prefix)}
    bands = (result.multipole, result.bandpowers, result.bandpower_covariance, result.bandpower_windows)
    return {
        "cleaned_b.fits": encode_maps({name: one.values for name, one in maps.items()}, cards),
        "bandpowers.sacc": encode_sacc(
            *(array.values for array in bands),
            tags={name: result[f"bandpower_{name}"].values for name in ("noise", "fiducial")},
            notes={"assumptions": result.assumptions, "cautions": result.cautions},
        ),
        "likelihood.safetensors": encode_arrays(sky, CleanedSky.FILE_MARK),
    }


def _null_tests(result: xr.Dataset) -> tuple[list[Section], dict[str, Any]]:
    """For the page and for result.json, if the maps came in splits."""
    if "null_tests" not in result:
        return [], {}
    table = (
        result.null_tests.assign_coords(null=result.null + 2).to_series().unstack("test")[result.test.values]
    )
    table = table.rename_axis(index=["split", "channel"], columns=None).reset_index()
    about = (
        "Each split is set against the mean of those before it. The entries are probabilities: that the difference "
        "has a smooth spectrum, as much E as B with no EB, and no part of the sky. The chance of a lowest one like "
        f"this is {float(result.null_p_value):.2g}."
    )
    section = Section(
        "Null tests",
        [
            Figure(
                "nulls",
                f"Noise alone stays near the grey band. A p-value below {result_figures.LEAST_P:g} is drawn there.",
                result_figures.null_tests(result.null_tests),
            ),
            about,
            table,
        ],
    )
    return [section], {"null_tests": {"p_value": float(result.null_p_value), **table.to_dict("list")}}


def _e_modes(result: xr.Dataset) -> tuple[list[Section], dict[str, Any]]:
    names = ("e_ell_min", "e_ell_max", "ee", "ee_sigma", "ee_theory", "eb", "eb_sigma")
    table = pd.DataFrame({name.removeprefix("e_"): result[name].values for name in names})
    p = float(result.e_p_value)
    caption = (
        "The cleaned EE, less BB as its noise, and EB. The CMB's are known, so they test the maps. Errors hold cosmic "
        "variance."
    )
    about = (
        f"They agree with the theory at p = {p:.2g}, once the angle is undone. The common error of the polarization "
        f"angles is {float(result.angle_deg):.2f} ± {float(result.angle_sigma_deg):.2f} degrees."
    )
    section = Section("E modes", [Figure("e-modes", caption, result_figures.e_modes(table)), about, table])
    angle = {name: float(result[name]) for name in ("angle_deg", "angle_sigma_deg")}
    return [section], {"e_modes": {"p_value": p, **table.to_dict("list")}, **angle}


def _robust_page(result: xr.Dataset) -> Page:
    fitted = {
        name: {limit: float(result[f"{name}_{limit}"]) for limit in LIMITS}
        for name in ("r", "lensing", "r_fixed_lensing")
    }
    fit = {name: result[name].item() for name in ("chi_square", "degrees_of_freedom", "p_value")}
    bands, columns = (
        _bands(result),
        {"channel": result.channel, "file": result.source, "weight": result.weights},
    )
    channels = {name: column.values.tolist() for name, column in columns.items()}
    posterior = Figure(
        "posterior",
        f"The posterior of r, under a prior {result.posterior.prior}.",
        result_figures.posterior_of_r(result, fitted["r"]),
    )
    spectrum = Figure(
        "spectrum",
        "The BB spectrum of this sky, from the data alone. The errors of the band powers, below, hold cosmic "
        "variance, and those above do not. The scale is linear near zero, since an estimate may be negative.",
        result_figures.measured_spectrum(result, bands),
    )
    maps = {"cleaned": result.cleaned_b.values, "its rms error": result.cleaned_b_error.values}
    sky = Figure("map", "The cleaned B map in µK_CMB, noise included.", figures.sky_maps(maps, own_scale=1))
    quality = (
        "Lensing plus tensors gives a chi-square of {chi_square:.1f} for {degrees_of_freedom} degrees of "
        "freedom: p = {p_value:.2g}."
    )
    matrices = {"covariance": result.bandpower_covariance.values, "windows": result.bandpower_windows.values}
    matrices["multipole"] = result.multipole.values
    numbers: dict[str, Any] = {name: result[name].values.tolist() for name in _SPECTRA} | fitted
    numbers |= {
        "r_unbounded": {"estimate": float(result.r_unbounded), "sigma": float(result.r_unbounded_sigma)},
        "detected": bool(result.detected),
        "bandpowers": {name: values.tolist() for name, values in (bands | matrices).items()},
        "goodness_of_fit": fit,
        "units": "uK_CMB^2",
        "channels": channels,
    }
    return Page(
        title="",
        headline=_headline(result, fitted),
        sections=[
            Section("r", [posterior, pd.DataFrame(fitted).T.reset_index(names="")]),
            Section("Spectrum", [spectrum, quality.format(**fit), pd.DataFrame(bands)]),
            Section(
                "Cleaned map",
                [sky, "The weights are those of the ILC that the network corrects.", pd.DataFrame(channels)],
            ),
        ],
        assumptions=result.assumptions,
        cautions=result.cautions,
        result=numbers,
        attachments=_attachments(result),
    )


def _page_without_r(result: xr.Dataset) -> Page:
    return Page(
        title="",
        headline="No r is given, since the foreground model does not describe these maps. Their cross-spectra are in "
        "cross_spectra.sacc, which hpcsim fit takes with other models, channels and multipoles.",
        sections=[],
        assumptions=result.assumptions,
        cautions=result.cautions,
        result={
            "r": None,
            "lensing": None,
            "detected": False,
            "goodness_of_fit": {"p_value": float(result.p_value)},
        },
    )


def result_page(result: xr.Dataset) -> Page:
    """That of the estimator that answered, and then what both share."""
    is_robust = "cleaned_b" in result
    page = (_robust_page if is_robust else fit_page if "posterior" in result else _page_without_r)(result)
    sections, numbers = list(page.sections), {"estimator": "robust" if is_robust else "parametric"}
    for more, own in (both_estimators(result), _e_modes(result), _null_tests(result)):
        sections, numbers = sections + more, numbers | own
    return replace(
        page,
        title="B modes of your sky",
        sections=sections,
        result={**(page.result or {}), **numbers},
        attachments={
            **page.attachments,
            "cross_spectra.sacc": encode_cross_spectra(cross_spectra_of(result)),
        },
    )

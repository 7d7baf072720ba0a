"""The page of one sky's result."""

import numpy as np
import pandas as pd
import xarray as xr
from healpy import UNSEEN

from hpcsim.bmode.inference.posterior import QUANTILES
from hpcsim.bmode.io.fits import encode_maps
from hpcsim.bmode.report import figures, forecast_figures
from hpcsim.engine.report.page import Figure, Page, Section


def _headline(r: dict[str, float], detected: bool) -> str:
    if not detected:
        return f"r < {r['upper95']:.2g} at 95%. Tensor modes are not detected at 3 sigma."
    return (
        "r = {median:.3g}, with 68% in {lo68:.3g} to {hi68:.3g} and 95% in {lo95:.3g} to {hi95:.3g}.".format(
            **r
        )
    )


def result_page(result: xr.Dataset) -> Page:
    r, ell, cleaned = (
        {name: float(result[f"r_{name}"]) for name in QUANTILES},
        result.ell.values,
        result.cleaned_b,
    )
    spectra = {name: result[name].values for name in ("cl", "cl_lo68", "cl_hi68", "cl_ilc")}
    theory = {
        f"theory, r = {r['median']:.2g}": result.cl_theory.values,
        "theory, r = 0": result.cl_lensing.values,
    }
    columns = {"channel": result.channel, "file": result.source, "weight": result.weights}
    channels = {name: column.values.tolist() for name, column in columns.items()}
    posterior = Figure(
        "posterior",
        "The posterior of r, under a flat prior on 0 to 0.1.",
        forecast_figures.posterior_of_r(result.posterior.values, r),
    )
    spectrum = Figure(
        "spectrum",
        "The full-sky BB spectrum of this sky, with beams and any mask divided out.",
        forecast_figures.measured_spectrum(ell, spectra, theory),
    )
    sky = Figure(
        "map", "The pixel ILC's B map in µK_CMB, noise included.", figures.sky_maps({"": cleaned.values})
    )
    cards = {
        "FWHM": (cleaned.fwhm_arcmin, "arcmin; pixel window applied"),
        "BANDLIM": int(ell[-1]),
        "BAD_DATA": UNSEEN,
    }
    numbers = {name: values.tolist() for name, values in ({"ell": ell} | spectra).items()}
    numbers |= {"r": r, "detected": bool(result.detected), "units": "uK_CMB^2", "cl_prior": result.cl_prior}
    return Page(
        title="B modes of your sky",
        headline=_headline(r, bool(result.detected)),
        sections=[
            Section("r", [posterior, pd.DataFrame([r])]),
            Section("Spectrum", [spectrum]),
            Section("Cleaned map", [sky, pd.DataFrame(channels)]),
        ],
        assumptions=result.assumptions,
        cautions=result.cautions,
        result=numbers | {"channels": channels},
        attachments={
            "cleaned_b.fits": encode_maps({"B_MODE": np.nan_to_num(cleaned.values, nan=UNSEEN)}, cards)
        },
    )

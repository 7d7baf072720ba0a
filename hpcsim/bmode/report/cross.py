"""The cross-spectra of a sky's maps in its result, and `parametric` beside `robust`."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hpcsim.bmode.inference.likelihood.cross import CrossFit
from hpcsim.bmode.sky.cross import CrossSpectra
from hpcsim.engine.report.intervals import LIMITS
from hpcsim.engine.report.page import Section

_DISAGREEMENT = 3.0  # of the larger error. The two share their data, so they differ by less than either
_STATISTICS = [*LIMITS, "r_unbounded", "r_unbounded_sigma", "lensing", "p_value"]


def with_cross_spectra(result: xr.Dataset, spectra: CrossSpectra) -> xr.Dataset:
    longest = max(band.shape[1] for band in spectra.bands)
    bands = [
        np.pad(band, [(0, 0), (0, longest - band.shape[1])], constant_values=np.nan) for band in spectra.bands
    ]
    return result.assign(
        cross_spectra=(("cross_band", "pair"), spectra.bandpowers, {"units": "uK_CMB^2"}),
        cross_windows=(("cross_band", "pair", "cross_multipole"), spectra.windows),
        cross_covariance=(("cross_row", "cross_column"), spectra.covariance, {"units": "uK_CMB^4"}),
        passbands=(("channel", "ghz_and_response", "band_sample"), np.array(bands)),
    ).assign_coords(channel=list(spectra.labels), pair=spectra.pair_labels)


def cross_spectra_of(result: xr.Dataset) -> CrossSpectra:
    return CrossSpectra(
        labels=tuple(map(str, result.channel.values)),
        bands=tuple(band[:, np.isfinite(band[0])] for band in result.passbands.values),
        bandpowers=result.cross_spectra.values,
        windows=result.cross_windows.values,
        covariance=result.cross_covariance.values,
    )


def beside_robust(result: xr.Dataset, fit: CrossFit) -> xr.Dataset:
    """A result of `robust`, with the same few numbers of both estimators."""
    names = [
        *(f"r_{limit}" for limit in LIMITS),
        "r_unbounded",
        "r_unbounded_sigma",
        "lensing_median",
        "p_value",
    ]
    found, (r, sigma) = fit.posteriors, fit.r_unbounded
    rows = [
        [float(result[name]) for name in names],
        [*found.r.quantiles, r, sigma, found.lensing.median, fit.goodness_of_fit["p_value"]],
    ]
    axes = {"estimator": ["robust", "parametric"], "estimate": _STATISTICS}
    own, own_sigma = float(result.r_unbounded), float(result.r_unbounded_sigma)
    caution = (
        f"The estimators disagree: r is {own:.2g} ± {own_sigma:.1g} by robust, and {r:.2g} ± {sigma:.1g} by "
        "parametric. At least one is misled by this Galaxy or this instrument."
    )
    disagree = abs(own - r) > _DISAGREEMENT * max(own_sigma, sigma)
    result = result.assign(estimators=xr.DataArray(rows, axes, list(axes)))
    return result.assign_attrs(cautions=[*result.cautions, *[caution] * disagree])


def both_estimators(result: xr.Dataset) -> tuple[list[Section], dict[str, Any]]:
    """For the page and for result.json, if both gave a number."""
    if "estimators" not in result:
        return [], {}
    table = pd.DataFrame(result.estimators.values, result.estimator.values, result.estimate.values)
    about = "The limits are those of r. robust cleans the maps, and parametric fits their cross-spectra."
    section = Section("Both estimators", [about, table.reset_index(names="estimator")])
    return [section], {"estimators": table.to_dict("index")}

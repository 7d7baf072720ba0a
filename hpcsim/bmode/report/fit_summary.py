"""A fit to cross-spectra as an xarray Dataset, under the names that a result of `apply` has."""

import numpy as np
import xarray as xr

from hpcsim.bmode.inference.checks.cautions import about_cross_fit
from hpcsim.bmode.inference.likelihood.cross import CrossFit
from hpcsim.bmode.inference.likelihood.peak import LENSING
from hpcsim.bmode.inference.likelihood.samples import Sampled
from hpcsim.engine.report.intervals import LIMITS

_POWER = {"units": "uK_CMB^2"}


def summarise(fit: CrossFit, sampled: Sampled, *, wanted: int) -> xr.Dataset:
    """`wanted` is the effective number of samples that was asked for."""
    spectra, sky, bands, (posteriors, samples, _) = fit.spectra, fit.peak.sky, fit.bandpowers, sampled
    shown = np.delete(np.arange(len(fit.names)), [] if fit.options.is_lensing_free else [LENSING])
    ranges = np.array([[0, *sky.low[1:]], [fit.options.r_max, *sky.high[1:]]]).T
    table = np.vstack([samples.quantiles(list(LIMITS.values())), fit.peak.point]).T
    lensing, tensors = (bands.windows @ cl[: len(spectra.multipoles)] for cl in sky.templates)
    amplitude = posteriors.lensing.median if fit.options.is_lensing_free else fit.options.lensing
    ell = spectra.multipoles
    by_pair = {"spectra": spectra.bandpowers, "spectra_sigma": spectra.sigma, "spectra_model": fit.model}
    variables = {
        **{
            f"{name}_{limit}": value
            for name, posterior in posteriors._asdict().items()
            for limit, value in zip(LIMITS, posterior.quantiles, strict=True)
        },
        "r_unbounded": fit.r_unbounded[0],
        "r_unbounded_sigma": fit.r_unbounded[1],
        "detected": posteriors.r.is_detected and fit.is_good,
        "posterior": ("r", posteriors.r.density, {"prior": f"flat on 0 to {fit.options.r_max:g}"}),
        "posterior_fixed_lensing": ("r", posteriors.r_fixed_lensing.density),
        **fit.goodness_of_fit,
        "parameters": (("parameter", "statistic"), table[shown]),
        "ranges": (("parameter", "end"), ranges[shown]),
        "samples": (("sample", "parameter"), samples.points[:, shown]),
        "sample_weights": ("sample", samples.weights),
        "ln_posterior": ("sample", samples.ln_posterior),
        "effective_samples": samples.effective,
        "bandpowers": ("band", bands.cl, _POWER),
        "bandpower_covariance": (("band", "other_band"), bands.covariance, {"units": "uK_CMB^4"}),
        "bandpower_windows": (("band", "multipole"), bands.windows),
        "cl_theory": ("band", amplitude * lensing + posteriors.r.median * tensors, _POWER),
        "cl_lensing": ("band", fit.options.lensing * lensing, _POWER),
        "spectra_of_unit_dl": ("band", spectra.binned(2 * np.pi / (ell * (ell + 1))).mean(axis=1)),
        **{name: (("band", "pair"), values, _POWER) for name, values in by_pair.items()},
    }
    axes = {
        "r": posteriors.r.centres,
        "parameter": np.array(fit.names)[shown],
        "statistic": [*LIMITS, "best_fit"],
        "band": spectra.ell,
        "multipole": spectra.multipoles,
        "pair": spectra.pair_labels,
        "channel": list(spectra.labels),
    }
    about = {"likelihood": sky.residuals.name, "cautions": about_cross_fit(fit, sampled, wanted)}
    return xr.Dataset(variables, axes, about)

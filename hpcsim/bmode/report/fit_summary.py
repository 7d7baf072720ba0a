"""A fit to cross-spectra as an xarray Dataset, under the names that a result of `apply` has."""

import numpy as np
import xarray as xr
from scipy.special import ndtr

from hpcsim.bmode.inference.likelihood.cross import CrossFit
from hpcsim.bmode.inference.likelihood.peak import LENSING
from hpcsim.bmode.inference.likelihood.posterior import DETECTION
from hpcsim.bmode.inference.likelihood.samples import Sampled
from hpcsim.engine.report.intervals import LIMITS, POOR_FIT

_POWER = {"units": "uK_CMB^2"}
_PRESSED = 3  # sigmas by which the data would take a parameter beyond its prior, for a caution


def _cautions(fit: CrossFit, sampled: Sampled, wanted: int) -> list[str]:
    (r, sigma), (posterior, lensing, _), cautions = fit.r_unbounded, sampled.posteriors, []
    if not fit.has_settled:
        cautions.append("The search for the best fit did not settle, so r does not describe these spectra.")
    elif not fit.is_good:
        cautions.append(
            f"The model does not fit these spectra (p = {fit.goodness_of_fit['p_value']:.1g}), so r does not describe "
            "them, and no detection is claimed. The residuals show which channels are at fault."
        )
    if ndtr(r / sigma) < POOR_FIT:
        cautions.append(f"The best r is {-r / sigma:.1f} sigma below zero, so the upper limit is too tight.")
    if (end := posterior.density[-1] / posterior.density.max()) > DETECTION:
        cautions.append(
            f"The posterior is still at {end:.0%} of its peak where the prior ends, at r = {fit.options.r_max:g}. "
            "So the prior sets the upper limits. r_max widens it."
        )
    if not POOR_FIT < lensing.rank(fit.options.lensing, limit=np.inf) < 1 - POOR_FIT:
        cautions.append(
            f"The lensing amplitude is {lensing.median:.2f}, so r_fixed_lensing, which takes "
            f"{fit.options.lensing:g}, is biased. Unless the maps are delensed, check their unit and the windows."
        )
    peak = fit.peak
    is_at_end = (peak.point <= peak.sky.low) | (peak.point >= peak.sky.high)
    for index in np.flatnonzero(is_at_end & (abs(peak.pull) > _PRESSED * np.sqrt(peak.precision.diagonal()))):
        name = fit.names[index]
        cautions.append(
            f"{name} presses on the end of its prior, at {peak.point[index]:g}. priors.{name} widens it."
        )
    if sampled.effective < wanted:
        cautions.append(
            f"The samples are worth only {sampled.effective:.0f} independent ones, of {wanted}, so the limits are "
            "rough. Narrow the priors of parameters that these channels cannot measure."
        )
    return cautions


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
    about = {"likelihood": sky.residuals.name, "cautions": _cautions(fit, sampled, wanted)}
    return xr.Dataset(variables, axes, about)

"""What speaks against a posterior of r, whichever estimator gave it."""

import numpy as np
from scipy.special import ndtr

from hpcsim.bmode.inference.likelihood.cross import CrossFit
from hpcsim.bmode.inference.likelihood.posterior import DETECTION, Fit
from hpcsim.bmode.inference.likelihood.samples import Sampled
from hpcsim.engine.report.intervals import POOR_FIT

_PRESSED = 3  # sigmas by which the data would take a parameter beyond its prior, for a caution


def about_posteriors(fit: Fit, *, lensing: float, key: str) -> list[str]:
    """`lensing` is the amplitude that `r_fixed_lensing` takes, and `key` what sets the end of r's prior."""
    cautions = []
    if (end := fit.r.density[-1] / fit.r.density.max()) > DETECTION:
        cautions.append(
            f"The posterior is still at {end:.0%} of its peak where the prior ends, at r = {fit.r.edges[-1]:g}. "
            f"So the prior sets the upper limits, and r may be higher. {key} widens it."
        )
    if not POOR_FIT < fit.lensing.rank(lensing, limit=np.inf) < 1 - POOR_FIT:
        cautions.append(
            f"The lensing amplitude is {fit.lensing.median:.2f}, so r_fixed_lensing, which takes {lensing:g}, is "
            "biased. Unless the maps are delensed, check their unit and their beams or windows."
        )
    return cautions


def about_spectrum(p_value: float) -> list[str]:
    caution = (
        f"Lensing plus tensor modes do not fit this spectrum (p = {p_value:.1g}). The spectrum and the band powers "
        "are as measured, but r and lensing do not describe them, and no detection is claimed."
    )
    return [caution] * (p_value < POOR_FIT)


def about_cross_fit(fit: CrossFit, sampled: Sampled, wanted: int) -> list[str]:
    (r, sigma), cautions = fit.r_unbounded, []
    if not fit.has_settled:
        cautions.append("The search for the best fit did not settle, so r does not describe these spectra.")
    elif not fit.is_good:
        cautions.append(
            f"The model does not fit these spectra (p = {fit.goodness_of_fit['p_value']:.1g}), so r does not describe "
            "them, and no detection is claimed. The residuals show which channels are at fault."
        )
    if ndtr(r / sigma) < POOR_FIT:
        cautions.append(f"The best r is {-r / sigma:.1f} sigma below zero, so the upper limit is too tight.")
    cautions += about_posteriors(sampled.posteriors, lensing=fit.options.lensing, key="r_max")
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

"""Scores of an estimator over the realizations of one test case. docs/bmode.md defines them."""

import numpy as np

from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.inference.estimators import Estimate
from hpcsim.engine.report.intervals import is_covered


def cosmic_variance(theory: np.ndarray) -> np.ndarray:
    """The standard deviation of one full-sky C_ell."""
    return np.sqrt(2 / (2 * multipoles(theory.shape[-1] + LMIN - 1) + 1)) * theory


def score(estimate: Estimate, truth: np.ndarray, theory: np.ndarray, r: float) -> dict[str, float]:
    """`truth` is each realization's own C_ell, and `theory` their expectation."""
    error = (estimate.cl - truth) / cosmic_variance(theory)
    bias = abs(error.mean(axis=0))
    scores = {"bias_cv": bias.mean(), "bias_cv_max": bias.max()}
    scores["rms_cv"] = np.median(np.sqrt(np.mean(error**2, axis=0)))
    if estimate.interval:
        scores["coverage68"] = is_covered(estimate.interval, truth).mean()
    if estimate.posterior:
        summary = estimate.posterior.summary()
        scores["r_median"] = np.median(summary["median"])
        scores["r_sigma"] = np.median(summary["hi68"] - summary["lo68"]) / 2
        scores["r_upper95"] = np.median(summary["upper95"])
        if r > 0:
            scores["r_coverage95"] = is_covered((summary["lo95"], summary["hi95"]), r).mean()
        else:
            scores["r_false_detection"] = summary["detected"].mean()
    return {name: float(value) for name, value in scores.items()}

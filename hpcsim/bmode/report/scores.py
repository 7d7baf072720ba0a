"""Scores of an estimator over the realizations of one test case. docs/scores.md defines them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hpcsim.engine.report.intervals import POOR_FIT, by_limit, is_covered


@dataclass(frozen=True)
class EstimatedCl:
    """C_ell (sky, ell) in µK². Networks add the ends of its 68% interval."""

    cl: np.ndarray
    interval: tuple[np.ndarray, np.ndarray] | None = None

    def averaged(self, matrix: np.ndarray) -> EstimatedCl:
        ends = self.interval and (self.interval[0] @ matrix.T, self.interval[1] @ matrix.T)
        return EstimatedCl(self.cl @ matrix.T, ends)


def bias_by_step(estimate: EstimatedCl, truth: np.ndarray, cosmic_variance: np.ndarray) -> np.ndarray:
    return abs((estimate.cl - truth).mean(axis=0)) / cosmic_variance


def score(estimate: EstimatedCl, truth: np.ndarray, cosmic_variance: np.ndarray) -> dict[str, float]:
    """`truth` is each realization's own C_ell, and `cosmic_variance` its standard deviation, which may be zero."""
    scores = {}
    if cosmic_variance.all():
        error = (estimate.cl - truth) / cosmic_variance
        bias = bias_by_step(estimate, truth, cosmic_variance)
        scores = {"bias_cv": bias.mean(), "bias_cv_max": bias.max()}
        scores["rms_cv"] = np.median(np.sqrt(np.mean(error**2, axis=0)))
    if estimate.interval:
        scores["coverage68"] = is_covered(estimate.interval, truth).mean()
    return {name: float(value) for name, value in scores.items()}


def score_bands(read: Callable[[str], np.ndarray], truth: np.ndarray) -> dict[str, float]:
    bias = abs(np.mean(read("bandpowers") - truth, axis=0)) / read("bandpower_sigma").mean(axis=0)
    return {"bias_sigma": float(bias.mean()), "bias_sigma_max": float(bias.max())}


def is_detected(read: Callable[[str], np.ndarray]) -> np.ndarray:
    """A model that does not fit a sky claims no detection in it."""
    return (read("detected") > 0) & (read("p_value") >= POOR_FIT)


def score_fits(read: Callable[[str], np.ndarray], r: float, lensing: float | None) -> dict[str, float]:
    """From what is stored of each sky's posteriors. `lensing` is None for a spectrum that is not the theory's."""
    free, fixed, amplitude = (by_limit(read(name)) for name in ("r", "r_fixed_lensing", "lensing"))
    scores = {"r_median": np.median(free["median"]), "lensing_median": np.median(amplitude["median"])}
    for ending, limits in (("", free), ("_fixed_lensing", fixed)):
        scores[f"r_sigma{ending}"] = np.median(limits["hi68"] - limits["lo68"]) / 2
        # The order statistics that bound a median at 68%
        spread = 0.5 / np.sqrt(len(limits["upper95"]))
        low, median, high = np.quantile(limits["upper95"], [0.5 - spread, 0.5, 0.5 + spread])
        scores |= {f"r_upper95{ending}": median, f"r_upper95{ending}_error": (high - low) / 2}
    estimate, sigma = read("r_unbounded").mean(axis=0)
    scores |= {"r_unbounded_sigma": sigma, "r_unbounded_scatter": read("r_unbounded")[:, 0].std(ddof=1)}
    if lensing is not None:
        scores["r_bias_sigma"] = (estimate - r) / read("r_sigma_at_truth").mean()
        scores["lensing_coverage95"] = is_covered((amplitude["lo95"], amplitude["hi95"]), lensing).mean()
        if r > 0:
            scores["r_coverage95"] = is_covered((free["lo95"], free["hi95"]), r).mean()
        else:
            scores["r_false_detection"] = is_detected(read).mean()
    scores |= {"poor_fit": np.mean(read("p_value") < POOR_FIT), "refused": read("refused").mean()}
    return {name: float(value) for name, value in scores.items()}


def score_parametric(read: Callable[[str], np.ndarray], r: float, lensing: float | None) -> dict[str, float]:
    """A sky that was too bright to fit counts only among the poor fits."""
    fitted, poor = (
        np.isfinite(read("chi_square_ratio")),
        {"poor_fit": float(np.mean(read("p_value") < POOR_FIT))},
    )
    if fitted.sum() < 2:
        return poor

    def own(name: str) -> np.ndarray:
        return read(name)[fitted]

    ratios = own("cross_spectra").var(axis=0, ddof=1) / np.mean(own("cross_spectra_sigma") ** 2, axis=0)
    # Both are 1 if the analytic covariance is right, the second only if the model is too.
    checks = {"scatter_ratio": ratios.mean() ** 0.5, "chi_square_ratio": own("chi_square_ratio").mean()}
    scores = score_bands(own, own("bandpower_theory")) | score_fits(own, r, lensing) | poor
    return scores | {name: float(value) for name, value in checks.items()}

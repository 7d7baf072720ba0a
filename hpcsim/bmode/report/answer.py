"""What a B-mode report says first: the limit on r, the bias beside a baseline, and the tests of calibration."""

from collections.abc import Sequence

import numpy as np

from hpcsim.bmode.report.assessment import Assessment, Case
from hpcsim.bmode.report.scores import is_detected
from hpcsim.engine.report import calibration
from hpcsim.engine.report.calibration import Check, alarm_check, bias_check, coverage_check, rank_check
from hpcsim.engine.report.intervals import POOR_FIT, is_covered, span

_THREE_SIGMA = 0.00135  # one-sided


def _span(cases: Sequence[Case], estimator: str, metric: str) -> str:
    return span([case.scores[estimator][metric] for case in cases])


def _held(case: Case, name: str, truth: float) -> np.ndarray:
    limits = case.limits(name)
    return is_covered((limits["lo95"], limits["hi95"]), truth)


def _errors(case: Case, name: str, truth: float) -> np.ndarray:
    """Of each posterior's median, over the mean of their 68% half-widths."""
    limits = case.limits(name)
    return (limits["median"] - truth) / np.mean(limits["hi68"] - limits["lo68"]) * 2


def checks(assessment: Assessment, network: str) -> list[Check]:
    """On every case that has the truth which a test needs, stress tests included."""
    covered = {case.label: case.is_covered(network) for case in assessment.cases}
    found = [coverage_check(f"{network}'s C_ell", 0.6827, covered)]
    if network == "robust":
        fitted = [(one, one.lensing) for one in assessment.cases if one.lensing is not None]
        found += [
            coverage_check("r", 0.95, {one.label: _held(one, "r", one.r) for one, _ in fitted if one.r > 0}),
            coverage_check("lensing", 0.95, {one.label: _held(one, "lensing", own) for one, own in fitted}),
            bias_check("lensing", {one.label: _errors(one, "lensing", own) for one, own in fitted}),
            alarm_check(
                "false detections",
                _THREE_SIGMA,
                {one.label: is_detected(one.found) for one, _ in fitted if not one.r},
            ),
            alarm_check(
                "poor fits", POOR_FIT, {one.label: one.found("p_value") < POOR_FIT for one, _ in fitted}
            ),
            rank_check("r", {f"r flat on 0 to {limit:g}": own for limit, own in assessment.ranks.items()}),
        ]
    return [check for check in found if check.outcomes]


def _about_r(assessment: Assessment) -> str:
    if assessment.best != "robust":
        return (
            f"The paper's network gives C_ell with an rms error of {_span(assessment.grid(), 'paper', 'rms_cv')} "
            "cosmic-variance sigmas, where the theory curve alone scores 1."
        )
    cases = assessment.grid(r := min(assessment.sets["evaluation"].grid))
    metric, opening = (
        ("r_sigma", f"At r = {r:g}, the median error of r")
        if r
        else ("r_upper95", "With no tensor modes, the median 95% limit on r")
    )
    free, fixed = (_span(cases, "robust", metric + ending) for ending in ("", "_fixed_lensing"))
    return f"{opening} is {free}, or {fixed} with lensing known."


def _about_bias(assessment: Assessment) -> str:
    best, baseline, cases = assessment.best, assessment.baseline, assessment.grid()
    trained_on = assessment.sets["train"].foregrounds[0]
    groups = {
        where: own
        for where, seen in (("the sky it was trained on", True), ("skies it never saw", False))
        if (own := [case for case in cases if (case.foreground == trained_on) == seen])
    }
    bias = assessment.fair_bias
    ours = " and ".join(f"{span(bias(own, best))} on {where}" for where, own in groups.items())
    theirs = " and ".join(span(bias(own, baseline)) for own in groups.values())
    lost = int(np.sum(bias(cases, baseline) < bias(cases, best)))
    above = f" above ell = {assessment.observatory.scales.last_low}" * bool(assessment.unfair_steps)
    method = baseline.removesuffix("-debiased").removeprefix("ilc").lstrip("-") or "pixel"
    return (
        f"In cosmic-variance sigmas, {best}'s C_ell{above} is biased by {ours}, against {theirs} for the run's best "
        f"baseline, the debiased {method} ILC"
        + f", which does better in {lost} of {len(cases)} cases" * bool(lost)
        + "."
    )


def headline(assessment: Assessment, tests: Sequence[Check]) -> str:
    return " ".join([_about_r(assessment), _about_bias(assessment), calibration.summary(tests)])

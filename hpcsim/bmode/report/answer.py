"""What a B-mode report says first: the limit on r, the bias beside a baseline, and the tests of calibration."""

from collections.abc import Sequence

import numpy as np

from hpcsim.bmode.report.assessment import Assessment, Case
from hpcsim.bmode.report.scores import is_detected
from hpcsim.engine.report import calibration
from hpcsim.engine.report.calibration import Check, alarm_check, bias_check, coverage_check, rank_check
from hpcsim.engine.report.intervals import POOR_FIT, by_limit, is_covered, span

_THREE_SIGMA = 0.00135  # one-sided


def _span(cases: Sequence[Case], estimator: str, metric: str) -> str:
    return span([case.scores[estimator][metric] for case in cases])


def _fit_checks(cases: Sequence[Case], estimator: str) -> list[Check]:
    """Of the intervals of r and lensing, and of detections."""
    held_r, held_lensing, errors, alarms = {}, {}, {}, {}
    for case in cases:
        if case.lensing is None:
            continue
        read = case.fits[estimator]
        if not case.r:
            alarms[case.label] = is_detected(read)
        # parametric gives no number where it does not fit. A case in which it seldom does has none to test.
        given = (read("p_value") >= POOR_FIT) | (estimator == "robust")
        if given.mean() < 0.5:
            continue
        r, lensing = (by_limit(read(name)[given]) for name in ("r", "lensing"))
        if case.r:
            held_r[case.label] = is_covered((r["lo95"], r["hi95"]), case.r)
        held_lensing[case.label] = is_covered((lensing["lo95"], lensing["hi95"]), case.lensing)
        errors[case.label] = (
            (lensing["median"] - case.lensing) / np.mean(lensing["hi68"] - lensing["lo68"]) * 2
        )
    return [
        coverage_check(f"{estimator}'s r", 0.95, held_r),
        coverage_check(f"{estimator}'s lensing", 0.95, held_lensing),
        bias_check(f"{estimator}'s lensing", errors),
        alarm_check(f"{estimator}'s false detections", _THREE_SIGMA, alarms),
    ]


def checks(assessment: Assessment, estimator: str) -> list[Check]:
    """On every case that has the truth which a test needs, stress tests included."""
    cases, found = assessment.cases, []
    if estimator in assessment.networks:
        covered = {case.label: case.is_covered(estimator) for case in cases}
        found.append(coverage_check(f"{estimator}'s C_ell", 0.6827, covered))
    if estimator in assessment.fitters:
        found += _fit_checks(cases, estimator)
    if estimator == "robust":
        poor = {case.label: case.found("p_value") < POOR_FIT for case in cases if case.lensing is not None}
        ranks = {f"r flat on 0 to {limit:g}": own for limit, own in assessment.ranks.items()}
        found += [alarm_check("robust's poor fits", POOR_FIT, poor), rank_check("robust's r", ranks)]
    return [check for check in found if check.outcomes]


def _about_r(assessment: Assessment) -> str:
    if not assessment.fitters and not assessment.networks:
        return f"The estimator parametric gives no r, since {assessment.why_not_parametric}."
    if not assessment.fitters:
        return (
            f"The paper's network gives C_ell with an rms error of {_span(assessment.grid(), 'paper', 'rms_cv')} "
            "cosmic-variance sigmas, where the theory curve alone scores 1."
        )
    estimator, cases = assessment.fitters[0], assessment.grid(r := min(assessment.sets["evaluation"].grid))
    if estimator == "parametric" and not (cases := _fitting(cases)):
        return "The estimator parametric fits none of the test foregrounds, and so gives no r."
    metric, opening = (
        ("r_sigma", f"At r = {r:g}, the median error of r")
        if r
        else ("r_upper95", "With no tensor modes, the median 95% limit on r")
    )
    free, fixed = (_span(cases, estimator, metric + ending) for ending in ("", "_fixed_lensing"))
    known = max(
        one.scores[estimator]["r_upper95_error"] / one.scores[estimator]["r_upper95"] for one in cases
    )
    return f"{opening} is {free}{f' (good to {known:.0%})' * (not r)}, or {fixed} with lensing known."


def _fitting(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.scores.get("parametric", {}).get("poor_fit", 1) <= 0.5]


def _about_parametric(assessment: Assessment) -> str:
    cases = assessment.grid()
    if not (fitting := _fitting(cases)):
        return "A larger mask may help."
    bias = [case.scores["parametric"]["r_bias_sigma"] for case in fitting]
    return (
        f"The r of parametric is off by {min(bias):+.2f} to {max(bias):+.2f} of its error"
        + f", where its model fits, which is in {len(fitting)} of {len(cases)} cases"
        * (len(fitting) < len(cases))
        + "."
    )


def _about_bias(assessment: Assessment) -> str:
    best, baseline, cases = assessment.networks[0], assessment.baseline, assessment.grid()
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
    bias = _about_bias(assessment) if assessment.networks else _about_parametric(assessment)
    return " ".join([_about_r(assessment), bias, calibration.summary(tests)])

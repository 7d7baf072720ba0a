import numpy as np
import pytest
from scipy import stats

from hpcsim.engine.report.calibration import (
    alarm_check,
    bias_check,
    cautions,
    coverage_check,
    for_model,
    rank_check,
    summary,
)
from hpcsim.engine.report.intervals import is_central


def checks(errors):
    """Of posteriors that claim a unit Gaussian error, by case."""
    ranks = {case: stats.norm.cdf(own) for case, own in errors.items()}
    return [
        coverage_check("x", 0.95, {case: is_central(own, 0.95) for case, own in ranks.items()}),
        rank_check("x", ranks),
        alarm_check("false detections", 0.00135, {case: own > 3 for case, own in errors.items()}),
    ]


def test_honest_posteriors_pass_in_many_cases_and_one_narrow_case_is_said_to_fail():
    errors = {f"sky {n}": own for n, own in enumerate(np.random.default_rng(0).standard_normal((100, 400)))}
    assert summary(checks(errors)) == "Calibration passes all 3 of its tests." and not cautions(
        checks(errors)
    )
    narrow = checks(errors | {"dusty": 1.7 * errors["sky 0"]})
    assert summary(narrow) == (
        "Calibration fails 3 of its 3 tests: the 95% intervals of x, the ranks of x and false detections."
    )
    assert [text.count("fails in 1 of 101 cases. The worst is dusty:") for text in cautions(narrow)] == [
        1
    ] * 3


def test_wide_intervals_are_called_so_and_their_ranks_fail():
    intervals, ranks, alarms = checks({"sky": np.random.default_rng(0).standard_normal(400) / 2})
    assert intervals.verdict == "passes, but too wide" and "are too wide" in summary([intervals])
    assert ranks.failures == 1 and alarms.verdict == "passes"


def test_the_p_value_of_coverage_is_the_binomial_one():
    (outcome,) = coverage_check("x", 0.95, {"sky": np.arange(100) < 88}).outcomes.values()
    assert outcome.p_value == pytest.approx(stats.binomtest(88, 100, 0.95, "less").pvalue)


def test_intervals_that_miss_together_are_not_counted_as_independent():
    held = np.arange(100) < 63
    assert not coverage_check("x", 0.68, {"sky": np.tile(held[:, None], 40)}).failures
    assert coverage_check("x", 0.68, {"sky": np.array([np.roll(held, 7 * n) for n in range(40)]).T}).failures


def test_four_realizations_are_too_few_to_tell():
    few = checks({"sky": np.random.default_rng(0).standard_normal(4)})
    assert "too few realizations to tell" in summary(few) and not for_model(few).passed


@pytest.mark.parametrize(("factor", "is_gross"), [(1.6, False), (2.4, True)])
def test_errors_that_are_over_twice_too_small_miss_grossly(factor, is_gross):
    for check in checks({"sky": factor * np.random.default_rng(0).standard_normal(2000)})[::2]:
        assert check.failures and for_model([check]).missed_grossly == is_gross


def test_a_bias_fails_although_wide_intervals_hide_it():
    errors = np.random.default_rng(0).standard_normal(100) / 3
    assert not coverage_check("x", 0.95, {"sky": abs(errors - 1.2) < 1.96}).failures
    assert [bias_check("x", {"sky": errors + bias}).failures for bias in (-1.2, 0.4, 0.7)] == [1, 0, 1]

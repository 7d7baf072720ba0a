"""Tests of whether intervals, ranks and false alarms are as they claim, and their outcome in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from hpcsim.engine.report.intervals import rank_p_value
from hpcsim.engine.training.model import ModelTests

FAILS = 0.01  # a p-value, once it is multiplied by the number of a test's cases
FEWEST = 50  # realizations in a case. With fewer, 95% intervals that hold 80% of the time would mostly pass
GROSS = 2.0  # the factor by which stated errors are too small, from which a model claims no detection
TOLERATED_BIAS = 0.5  # in stated errors. It takes a 95% interval down to 92%
ABOUT = (
    f"A case fails if its p-value, times the number of its test's cases, is below {FAILS:g}. Intervals fail if they "
    "hold the truth too seldom, and are too wide if they hold it too often. Ranks are the posterior's probability "
    "below the truth, and fail if a Kolmogorov-Smirnov test finds them not uniform. "
    f"A bias fails if it is above {TOLERATED_BIAS:g} stated errors. A test needs {FEWEST} realizations in each case to "
    f"pass. It fails grossly if errors are {GROSS:g} times too small, and the model then claims no detection."
)


class Outcome(NamedTuple):
    found: str
    realizations: int
    p_value: float
    p_too_wide: float = 1.0
    is_gross: bool = False  # if it fails at all


@dataclass(frozen=True)
class Check:
    """One test, on each of its cases by name."""

    subject: str  # such as "the ranks of r"
    outcomes: Mapping[str, Outcome]

    def _is_unlikely(self, p_value: float) -> bool:
        return p_value * len(self.outcomes) < FAILS

    @property
    def failures(self) -> int:
        return sum(self._is_unlikely(outcome.p_value) for outcome in self.outcomes.values())

    @property
    def too_wide(self) -> int:
        return sum(self._is_unlikely(outcome.p_too_wide) for outcome in self.outcomes.values())

    @property
    def fails_grossly(self) -> bool:
        return any(one.is_gross and self._is_unlikely(one.p_value) for one in self.outcomes.values())

    @property
    def has_too_few(self) -> bool:
        return min(outcome.realizations for outcome in self.outcomes.values()) < FEWEST

    def _in(self, count: int) -> str:
        return f" in {count} of {len(self.outcomes)} cases" * (len(self.outcomes) > 1)

    @property
    def verdict(self) -> str:
        if self.failures:
            return f"fails{self._in(self.failures)}" + ", grossly" * self.fails_grossly
        if self.has_too_few:
            return "too few to tell"
        return "passes" + f", but too wide{self._in(self.too_wide)}" * bool(self.too_wide)

    @property
    def worst(self) -> str:
        case, outcome = min(self.outcomes.items(), key=lambda item: item[1].p_value)
        chance = f"= {outcome.p_value:.1g}" if outcome.p_value > 1e-9 else "< 1e-9"
        return f"{case}: {outcome.found} (p {chance})"


def _coverage(covered: np.ndarray, level: float) -> Outcome:
    count, share = len(covered), covered.mean()
    if covered.ndim == 1:
        held = stats.binom(count, level)
        tails = held.cdf(covered.sum()), held.sf(covered.sum() - 1)
    else:
        # The intervals of one realization may miss together, so the error is from the scatter between realizations.
        variance = max(covered.mean(axis=1).var(ddof=1), level * (1 - level) / covered.shape[1])
        excess = (share - level) / np.sqrt(variance / count)
        tails = stats.t.cdf([excess, -excess], count - 1)
    is_gross = share < 2 * stats.norm.cdf(stats.norm.isf((1 - level) / 2) / GROSS) - 1
    return Outcome(f"{share:.1%} hold the truth", count, float(tails[0]), float(tails[1]), bool(is_gross))


def coverage_check(of: str, level: float, covered: Mapping[str, np.ndarray]) -> Check:
    """`covered` says whether each interval holds the truth, by (realization) or (realization, interval)."""
    outcomes = {case: _coverage(held, level) for case, held in covered.items()}
    return Check(f"the {level:.0%} intervals of {of}", outcomes)


def alarm_check(subject: str, rate: float, alarms: Mapping[str, np.ndarray]) -> Check:
    """Of something that chance should bring in no more than this share of the realizations."""
    outcomes = {
        case: Outcome(
            f"{raised.sum():g} in {len(raised)}, where {rate:.2%} is expected",
            len(raised),
            float(stats.binom.sf(raised.sum() - 1, len(raised), rate)),
            is_gross=bool(raised.mean() > stats.norm.sf(stats.norm.isf(rate) / GROSS)),
        )
        for case, raised in alarms.items()
    }
    return Check(subject, outcomes)


def rank_check(of: str, ranks: Mapping[str, np.ndarray]) -> Check:
    outcomes = {
        case: Outcome(f"mean rank {own.mean():.2f}", len(own), rank_p_value(own))
        for case, own in ranks.items()
    }
    return Check(f"the ranks of {of}", outcomes)


def bias_check(of: str, errors: Mapping[str, np.ndarray]) -> Check:
    """`errors` are each realization's estimate less the truth, over the stated error."""
    outcomes = {
        case: Outcome(
            f"off by {own.mean():+.2f} stated errors",
            len(own),
            float(stats.t.sf((abs(own.mean()) - TOLERATED_BIAS) / stats.sem(own), len(own) - 1)),
        )
        for case, own in errors.items()
    }
    return Check(f"the bias of {of}", outcomes)


def summary(checks: Sequence[Check]) -> str:
    """One sentence, for a headline."""
    if failed := [check.subject for check in checks if check.failures]:
        count = f"{len(failed)} of its {len(checks)} tests" if len(checks) > 1 else "its one test"
        listed = " and ".join(filter(None, [", ".join(failed[:-1]), failed[-1]]))
        gross = ", so grossly that no detection is claimed" * any(check.fails_grossly for check in checks)
        return f"Calibration fails {count}{gross}: {listed}."
    fewest = min((one.realizations for check in checks for one in check.outcomes.values()), default=0)
    if fewest < FEWEST:
        return f"Calibration has too few realizations to tell: {fewest} in a case, where it needs {FEWEST}."
    count = {1: "its one test", 2: "both of its tests"}.get(len(checks), f"all {len(checks)} of its tests")
    wide = any(check.too_wide for check in checks)
    return f"Calibration passes {count}" + ", although some intervals are too wide" * wide + "."


def cautions(checks: Sequence[Check]) -> list[str]:
    return [
        f"The test of {check.subject} {check.verdict}. The worst is {check.worst}."
        for check in checks
        if check.failures
    ]


def table(checks: Sequence[Check]) -> pd.DataFrame:
    rows = [(check.subject, check.verdict, check.worst) for check in checks]
    return pd.DataFrame(rows, columns=["test", "outcome", "worst case"])


def for_model(checks: Sequence[Check]) -> ModelTests:
    return ModelTests(
        summary=summary(checks),
        passed=bool(checks) and not any(check.failures or check.has_too_few for check in checks),
        missed_grossly=any(check.fails_grossly for check in checks),
        outcomes=table(checks).to_dict("records"),
    )

"""The intervals that every study quotes, and the tests of whether they are honest."""

import numpy as np

QUANTILES = {"median": 0.5, "lo68": 0.15866, "hi68": 0.84134, "lo95": 0.025, "hi95": 0.975}
LIMITS = QUANTILES | {"upper95": 0.95}
POOR_FIT = 0.001  # a p-value


def is_covered(interval: tuple[np.ndarray, np.ndarray], truth: np.ndarray | float) -> np.ndarray:
    return (interval[0] <= truth) & (truth <= interval[1])


def coverage(ranks: np.ndarray, level: float) -> float:
    """The share of central intervals that hold the truth. A rank is the posterior's probability below it."""
    return float(np.mean(np.abs(ranks - 0.5) <= level / 2))


def rank_p_value(ranks: np.ndarray) -> float:
    """Of the KS test that the ranks are uniform, as a calibrated posterior makes them."""
    from scipy.stats import kstest

    return float(kstest(ranks, "uniform").pvalue)

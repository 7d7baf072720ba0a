from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hpcsim.bmode.sky.priors import PRIORS
from hpcsim.studies import new_run


def training_set(job, *assignments):
    found = new_run(job, Path(), assignments).study.sets["train"]
    return found, range(found.size)


def test_the_paper_has_2000_values_in_each_decade_15_times_over():
    train, rows = training_set("bmode-paper")
    values, repeats = np.unique(train.r(rows), return_counts=True)
    assert set(repeats) == {15}
    assert np.histogram(values, 10.0 ** np.arange(-6, 0))[0].tolist() == [2000] * 5
    assert stats.kstest(values[-2000:], stats.uniform(0.01, 0.09).cdf).pvalue > 0.001
    assert np.bincount(train.split(rows)).tolist() == [120_000, 15_000, 15_000]
    assert (
        np.histogram(train.r(rows)[train.split(rows) == 1], 10.0 ** np.arange(-6, 0))[0].tolist()
        == [3000] * 5
    )


@given(
    st.integers(20, 3000),
    st.sampled_from(list(PRIORS)),
    st.sampled_from(["random", "synthetic"]),
    st.integers(1, 50),
)
def test_no_r_and_no_galaxy_is_in_two_splits(size, prior, foreground, per_galaxy):
    values = {
        "realizations": size,
        "r_prior": prior,
        "foreground": foreground,
        "realizations_per_galaxy": per_galaxy,
    }
    train, rows = training_set("bmode-paper", *(f"simulation.{key}={value}" for key, value in values.items()))
    split, r, galaxy = train.split(rows), train.r(rows), train.foreground_index(rows)
    assert set(split) == {0, 1, 2} and set(galaxy) == set(range(train.models))
    assert len(set(zip(r, split, strict=True))) == len(set(r))
    assert foreground != "random" or len(set(zip(galaxy, split, strict=True))) == train.models
    np.testing.assert_array_equal(train.r(range(size // 2, size)), r[size // 2 :])


@pytest.mark.parametrize("name", PRIORS)
def test_the_prior_that_the_network_divides_out_is_the_one_drawn_from(name):
    draws = PRIORS[name].draw(np.arange(50_000), np.random.default_rng(0).random(50_000))
    assert stats.kstest(draws, PRIORS[name].cdf).pvalue > 0.001

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcsim.global21.antenna import measured_antenna, paper_antenna
from hpcsim.global21.foreground import FiveTerm, LogPolynomial
from hpcsim.global21.settings import Global21Job
from hpcsim.global21.simulation import draw_noise, draw_parameters
from hpcsim.global21.study import Global21Study

BAND = np.linspace(20, 160, 57)


def experiment_of(**settings):
    return Global21Study(Global21Job(study="global21", **settings)).cases["train"][0].experiment


@given(st.lists(st.floats(-1, 1), max_size=7))
def test_log_polynomial_of_any_order(coefficients):
    model, parameters = LogPolynomial(len(coefficients)), np.array([2000, *coefficients])
    expected = np.exp(np.polyval([*coefficients[::-1], np.log(2000)], np.log(BAND[10:] / 80)))
    np.testing.assert_allclose(model.evaluate(BAND[10:], parameters), expected, rtol=1e-12)
    np.testing.assert_allclose(model.fit(BAND[10:], expected), parameters, atol=1e-6)


def test_five_terms_at_twice_the_pivot():
    log = np.log(2)
    expected = 2**-2.5 * (1 + 2 * log + 3 * log**2) + 4 * 2**-4.5 + 5 / 4
    assert FiveTerm().evaluate(np.array([150.0]), np.arange(1.0, 6)) == pytest.approx([expected])


def test_gains_follow_equations_9_to_11():
    simple = 0.4 + 0.5 * np.sin(0.044 * BAND + 0.7)
    for case, gamma in {"perfect": 0, "simple": simple, "moderate": simple - 0.05 * np.sin(BAND / 4)}.items():
        np.testing.assert_allclose(paper_antenna(case, BAND).gain(BAND, np.empty(0)), 1 - gamma**2)


def test_measured_gain_is_smooth_between_the_measurements():
    def gamma(frequency):
        return 0.3 * np.exp(-0.1j * frequency - frequency / 200)

    measured = np.arange(10.0, 171)
    gain = measured_antenna(measured, gamma(measured), BAND).gain(BAND, np.empty(0))
    np.testing.assert_allclose(gain, 1 - np.abs(gamma(BAND)) ** 2, atol=1e-7)


@pytest.mark.parametrize("foreground", ["log-polynomial", "five-term"])
@pytest.mark.parametrize("case", ["simple", "simple-varying", "moderate-varying"])
def test_derivatives_match_finite_differences(case, foreground):
    experiment = experiment_of(instrument={"cases": [case]}, foreground={"model": foreground})
    parameters = draw_parameters(experiment, range(1), seed=0, group="test")[0]
    nuisances, steps = parameters[7:], 1e-4 * np.diag(np.diff(experiment.bounds, axis=0)[0])[7:]
    sky = experiment.foreground_k(nuisances) + experiment.signal_k(parameters)
    found = steps[:, 7:] @ experiment.nuisance_derivatives(nuisances, sky, experiment.gain(nuisances))
    expected = (experiment.spectrum_k(parameters + steps) - experiment.spectrum_k(parameters - steps)) / 2
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-8)


def test_radiometer_noise_takes_the_channel_width():
    experiment = experiment_of(channels={"count": 141}, noise={"hours": 100.0})
    assert experiment.noise_k(experiment.bounds.mean(axis=0))[60] == pytest.approx(2039.611 / 6e5)


@given(st.integers(0, 250), st.integers(1, 120))
def test_a_realization_does_not_depend_on_its_chunk(start, length):
    experiment, rows, key = experiment_of(), range(start, start + length), {"seed": 3, "group": "train"}
    for draw, first in ((draw_parameters, experiment), (draw_noise, 16)):
        np.testing.assert_array_equal(draw(first, rows, **key), draw(first, range(400), **key)[rows])


def test_parameters_are_independent_or_on_one_line():
    experiment = experiment_of(instrument={"cases": ["moderate-varying"]})
    free, line, fresh = (
        experiment.to_unit(draw_parameters(experiment, range(4000), seed=0, group=group, along_line=along))
        for group, along in (("train", False), ("train", True), ("evaluation", False))
    )
    np.testing.assert_allclose(12 * np.cov(np.hstack([free, fresh]).T), np.eye(34), atol=0.07)
    assert np.ptp(line, axis=1).max() < 1e-9

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcsim.api import load_job
from hpcsim.global21.antenna import measured_antenna, paper_antenna
from hpcsim.global21.foreground import FiveTerm, LogPolynomial
from hpcsim.global21.inference.likelihood import compress
from hpcsim.global21.parameters import named
from hpcsim.global21.pipeline.settings import Global21Job
from hpcsim.global21.pipeline.study import Global21Study
from hpcsim.global21.sky.simulation import draw_noise, draw_parameters

BAND = np.linspace(20, 160, 57)


def experiment_of(**settings):
    return Global21Study(Global21Job(study="global21", **settings)).cases["train"][0].experiment


@given(st.lists(st.floats(-1, 1), max_size=7))
def test_log_polynomial_of_any_order(coefficients):
    model, parameters = LogPolynomial(len(coefficients)), np.array([2000, *coefficients])
    expected = np.exp(np.polyval([*coefficients[::-1], np.log(2000)], np.log(BAND[10:] / 80)))
    np.testing.assert_allclose(
        model.evaluate(BAND[10:], named(model.ranges, parameters)), expected, rtol=1e-12
    )
    np.testing.assert_allclose(np.ravel([*model.fit(BAND[10:], expected).values()]), parameters, atol=1e-6)


def test_five_terms_at_twice_the_pivot():
    log = np.log(2)
    expected = 2**-2.5 * (1 + 2 * log + 3 * log**2) + 4 * 2**-4.5 + 5 / 4
    assert FiveTerm().evaluate(np.array([150.0]), named(FiveTerm().ranges, range(1, 6))) == pytest.approx(
        [expected]
    )


def test_gains_follow_equations_9_to_11():
    simple = 0.4 + 0.5 * np.sin(0.044 * BAND + 0.7)
    for case, gamma in {"perfect": 0, "simple": simple, "moderate": simple - 0.05 * np.sin(BAND / 4)}.items():
        np.testing.assert_allclose(paper_antenna(case, BAND).gain(BAND, {}), 1 - gamma**2)


def test_measured_gain_is_smooth_between_the_measurements():
    def gamma(frequency):
        return 0.3 * np.exp(-0.1j * frequency - frequency / 200)

    measured = np.arange(10.0, 171)
    gain = measured_antenna(measured, gamma(measured), BAND).gain(BAND, {})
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


OWN = """
import numpy as np

class Sky:
    ranges = {"T0": (1733.66935, 2345.55265), "a1": (-2.663056, -2.178864)}
    def evaluate(self, mhz, p):
        return p["T0"] * (mhz / 80) ** p["a1"]

class Dish:
    ranges = {"c0": (0.38, 0.42), "c1": (0.475, 0.525), "w1": (0.0418, 0.0462), "p1": (0.665, 0.735)}
    def gain(self, mhz, p):
        return 1 - (p["c0"] + p["c1"] * np.sin(p["w1"] * mhz + p["p1"])) ** 2

class Hiss:
    ranges = {"noise_mK": (10, 50)}
    def sigma_k(self, mhz, foreground_k):
        return 0.01
"""


def test_users_copies_of_the_built_in_parts_give_the_same_likelihood(tmp_path):
    """Theirs have no derivatives and no fit, so those are found numerically."""
    (tmp_path / "own.py").write_text(OWN)
    parts = {name.lower(): {"code": f"{tmp_path}/own.py:{name}"} for name in ("Sky", "Dish", "Hiss")}
    built_in = {"foreground.order": 1, "instrument.cases": ["simple-varying"], "noise.model": "uniform"}
    own = {"parts": parts, "foreground.model": "sky", "instrument.cases": ["dish"], "noise.model": "hiss"}
    found = []
    for changes in (built_in, own):
        study = Global21Study(load_job("global21-quick", changes | {"channels.count": 128}))
        study.check_files()
        experiment, key = study.cases["train"][0].experiment, {"seed": 0, "group": "test"}
        truth = draw_parameters(experiment, range(6), **key)
        spectra = experiment.observe(truth, draw_noise(128, range(6), **key))
        found.append(
            compress(experiment, study.modes, spectra).chi2(truth[:, None, :8])[:, 0]
            / (truth[:, 7] / 10) ** 2
        )
    np.testing.assert_allclose(*found, atol=0.1)
    assert np.mean(found) == pytest.approx(128 - 6, rel=0.15)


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

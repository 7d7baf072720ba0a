"""The likelihood of cross-spectra, on skies that are written out here from the textbook laws."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from cross_skies import MODES, TEMPLATES, WINDOWS, draw, noise, signal, spectra
from scipy.linalg import block_diag

from hpcsim.bmode.inference.likelihood.cross import FitOptions, fit_spectra
from hpcsim.bmode.inference.likelihood.foregrounds import PowerLaw, Prior
from hpcsim.bmode.inference.likelihood.residuals import HamimecheLewis, Whitener
from hpcsim.bmode.sky.cross import as_pairs, knox_covariance


def test_the_covariance_is_the_scatter_of_spectra_across_splits():
    rng, sky, own = np.random.default_rng(0), np.array([[2, 1], [1, 3.0]]), np.diag([4, 1.0])
    modes = np.linalg.cholesky(sky) @ rng.normal(size=(40_000, 2, 10))
    a, b = modes + np.sqrt(2 * own) @ rng.normal(size=(2, 40_000, 2, 10))
    expected = knox_covariance(as_pairs(sky)[None], as_pairs(own)[None], np.array([10]), splits=2)[0]
    assert np.cov(as_pairs(a @ b.mT + b @ a.mT).T / 20) == pytest.approx(expected, abs=0.08, rel=0.04)


def test_hamimeche_lewis_is_the_wishart_likelihood_on_a_whole_sky():
    data = spectra(draw(signal(), np.random.default_rng(0)), few_modes=True)
    model = 1.2 * signal(r=0.02, beta_dust=1.55)
    ratio = np.linalg.solve(model + noise(), draw(signal(), np.random.default_rng(0)) + noise())
    exact = MODES @ (np.trace(ratio, axis1=1, axis2=2) - np.linalg.slogdet(ratio)[1] - 6)
    found = Whitener(data.covariance)(HamimecheLewis(data)(as_pairs(model))[None])
    assert np.sum(found**2) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("few_modes", [False, True])
def test_a_power_law_gives_back_what_went_in(few_modes):
    truth = {"r": 0.01, "lensing": 0.8, "A_dust": 12, "beta_dust": 1.59, "epsilon": 0.3, "delta_dust": 0.98}
    options = FitOptions(foregrounds=PowerLaw, priors={"delta_dust": Prior.flat(0.5, 1.5)})
    fit = fit_spectra(spectra(signal(**truth), few_modes=few_modes), TEMPLATES, options)
    for name, value in truth.items():
        assert fit.parameters[name][0] == pytest.approx(value, abs=0.02 * fit.parameters[name][1])
    assert fit.is_detected


def test_moments_take_up_an_index_that_varies_where_a_power_law_is_biased():
    data = spectra(signal(beta_rms=0.25, A_dust=15))
    moments, plain = (
        fit_spectra(data, TEMPLATES, options) for options in (None, FitOptions(foregrounds=PowerLaw))
    )
    assert abs(moments.r_unbounded[0]) < 0.5 * moments.r_unbounded[1]
    assert moments.parameters["variance_dust"][0] == pytest.approx(0.25**2, rel=0.15)
    assert plain.r_unbounded[0] > 2 * plain.r_unbounded[1]


@pytest.mark.slow
def test_errors_and_p_values_are_honest_with_a_covariance_that_follows_the_fit():
    rng, sky = np.random.default_rng(1), signal(r=0.005)
    covariance = partial(knox_covariance, noise=as_pairs(noise()), modes=MODES)
    fits = [fit_spectra(spectra(draw(sky, rng)), TEMPLATES, covariance=covariance) for _ in range(200)]
    pulls = np.array([(fit.r_unbounded[0] - 0.005) / fit.r_unbounded[1] for fit in fits])
    assert abs(pulls.mean()) < 0.35 and 0.75 < pulls.std() < 1.2
    assert sum(not fit.is_good for fit in fits) <= 2
    for test in ("", "pooled_"):
        found = [fit.goodness_of_fit for fit in fits]
        ratios = [one[f"{test}chi_square"] / one[f"{test}degrees_of_freedom"] for one in found]
        assert np.mean(ratios) == pytest.approx(1, abs=0.2 if test else 0.03)
    cl = (TEMPLATES.lensing + 0.005 * TEMPLATES.tensors)[: WINDOWS.shape[1]]
    bands = [fit.bandpowers for fit in fits]
    pulls = np.array([(one.cl - one.windows @ cl) / np.sqrt(one.covariance.diagonal()) for one in bands])
    assert abs(pulls.mean()) < 0.2 and pulls.std() == pytest.approx(1, abs=0.12)


def test_a_poor_fit_gives_no_detection():
    gains = np.array([1, 1, 1, 1.3, 1, 1])
    fit = fit_spectra(spectra(signal(r=0.05) * np.outer(gains, gains)), TEMPLATES)
    assert fit.posteriors.r.is_detected and not fit.is_detected


def test_the_form_of_the_covariance_and_the_order_of_channels_change_nothing():
    data = spectra(draw(signal(), np.random.default_rng(2)))
    whole = replace(
        data, covariance=block_diag(*data.covariance), windows=np.repeat(data.windows, 21, axis=1)
    )
    first, second = (
        fit_spectra(one, TEMPLATES) for one in (data, whole.select([3, 1, 5, 0, 2, 4], range(27)))
    )
    assert second.r_unbounded == pytest.approx(first.r_unbounded, rel=1e-5)
    assert second.goodness_of_fit == pytest.approx(first.goodness_of_fit, rel=1e-5)
    assert second.bandpowers.cl == pytest.approx(first.bandpowers.cl, rel=1e-4)


def test_fixed_lensing_is_the_same_whether_it_is_held_or_conditioned_on():
    data = spectra(draw(signal(r=0.01), np.random.default_rng(3)))
    free, held = (fit_spectra(data, TEMPLATES, FitOptions(is_lensing_free=one)) for one in (True, False))
    assert held.posteriors.r.quantiles == pytest.approx(free.posteriors.r_fixed_lensing.quantiles, abs=1e-4)
    assert held.r_unbounded[1] < free.r_unbounded[1]


def test_22_channels_with_repeated_frequencies():
    ghz = np.array(
        [40, 50, 60, 68, 68, 78, 78, 89, 89, 100, 100, 119, 119, 140, 140, 166, 195, 195, 235, 280, 337, 402]
    )
    fit = fit_spectra(spectra(signal(r=0.004, ghz=ghz), ghz=ghz), TEMPLATES)
    assert fit.is_good and fit.r_unbounded[0] == pytest.approx(0.004, abs=0.1 * fit.r_unbounded[1])

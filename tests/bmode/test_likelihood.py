"""The spectrum and the likelihood of a cleaned sky whose error model is exactly right."""

from dataclasses import replace

import numpy as np
import pytest
from outside_sky import camb_spectra
from scipy import stats
from scipy.special import logsumexp, softmax

from hpcsim.bmode.harmonics import per_mode, spectrum
from hpcsim.bmode.inference.likelihood.cleaned import Likelihood
from hpcsim.bmode.inference.likelihood.posterior import Posterior, Priors, cell_edges, fit
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky, Spectrum
from hpcsim.bmode.theory import compute_tau_slope

pytestmark = pytest.mark.usefixtures("one_core")
ELL, LOW, MODES = np.arange(2, 48), 11, 165
NOISE = 2e-6
_SHAPES = np.random.default_rng(0).standard_normal((MODES, 30)) * per_mode(ELL[:LOW] ** -1.0)[:, None]
PARTS = np.array([_SHAPES @ _SHAPES.T * NOISE, NOISE * np.eye(MODES)])


def cleaned(rng, cl, spread=1e-3, kept=MODES):
    """A sky, and its CMB's own spectrum."""
    cmb = per_mode(np.sqrt(cl)) * rng.standard_normal(2300)
    total = cmb + np.sqrt(NOISE) * rng.standard_normal(2300)
    response = stats.ortho_group.rvs(MODES, random_state=0)[:kept] if kept < MODES else np.eye(MODES)
    sky = CleanedSky(
        multipoles=np.array([2, 47, 1]),
        low=response @ (total[:MODES] + np.sqrt(NOISE) * _SHAPES @ rng.standard_normal(30)),
        response=response,
        spread=per_mode(np.eye(46)).T[:MODES],
        uncertain=response @ PARTS @ response.T,
        certain=np.zeros((kept, kept)),
        high_windows=np.eye(46)[LOW:],
        low_spreads=np.full(2, spread),
        high=spectrum(total)[LOW:] - NOISE,
        high_parts=np.full((2, 46 - LOW), NOISE / 2),
        high_scatter=np.diag(2 / (2 * ELL[LOW:] + 1)),
        high_spreads=np.full(3, spread),
        gain_rms=np.zeros(()),
        residual=np.zeros((kept, kept)),
        high_residual=np.zeros(46 - LOW),
    )
    return sky, spectrum(cmb)


def priors(theory, **changes):
    usual = {"tau_slope": 30.0 * (ELL < 12), "tau_sigma": 0.007, "lensing": 1.0, "r_max": 0.1}
    return Priors(theory=theory, **usual | changes)


@pytest.mark.parametrize("kept", [MODES, 100])
def test_the_spectrum_is_unbiased_for_any_cmb_and_its_errors_are_its_scatter(theory, kept):
    rng, cl = np.random.default_rng(1), theory.spectrum(0.003) * np.where((ELL > 9) & (ELL < 16), 10, ELL % 2)
    skies = [cleaned(rng, cl, kept=kept) for _ in range(300)]
    found = [Spectrum(sky, theory.spectrum(0.001)) for sky, _ in skies]
    estimates, truths = np.array([one.cl for one in found]), np.array([truth for _, truth in skies])
    sigma = np.sqrt(found[0].covariance(cl).diagonal())
    assert abs((estimates.mean(axis=0) - cl) / sigma).max() < 4 / np.sqrt(300)
    np.testing.assert_allclose(estimates.std(axis=0), sigma, rtol=0.25)
    assert 0.62 < np.mean(abs(estimates - truths) < [one.sigma for one in found]) < 0.75
    assert np.mean([one.chi_square(cl, one.band_covariance(cl)) for one in found]) == pytest.approx(
        len(found[0].bandpowers), rel=0.15
    )


def test_the_likelihood_is_the_gaussian_with_its_levels_integrated_out(theory):
    sky = cleaned(np.random.default_rng(2), theory.spectrum(0.002), spread=0.3)[0]
    likelihood, steps = Likelihood(sky), np.linspace(-1, 1, 15)

    def by_quadrature(r):
        signal = np.diag(per_mode(theory.spectrum(r)[:LOW]))
        terms = [
            stats.multivariate_normal.logpdf(
                1e3 * sky.low, cov=1e6 * (signal + np.tensordot(np.exp([a, b]), PARTS, 1))
            )
            - (a**2 + b**2) / (2 * 0.3**2)
            for a in steps
            for b in steps[3:-3]
        ]
        return logsumexp(terms)

    grid = [0.0005, 0.002, 0.006]
    low_alone = [np.r_[theory.spectrum(r)[:LOW], theory.spectrum(0)[LOW:]] for r in grid]
    np.testing.assert_allclose(
        np.diff([likelihood(cl) for cl in low_alone]), np.diff([*map(by_quadrature, grid)]), atol=0.1
    )


def with_residual(rng, cl, level):
    """The steep part is a residual, of `level` times what is predicted."""
    sky = cleaned(rng, cl)[0]
    cmb = per_mode(np.sqrt(cl[:LOW] + NOISE)) * rng.standard_normal(MODES)
    low = cmb + np.sqrt(level * NOISE) * _SHAPES @ rng.standard_normal(30)
    return replace(sky, low=low, uncertain=PARTS * [[[0]], [[1]]], residual=PARTS[0])


@pytest.mark.parametrize("level", [0, 1, 3])
def test_the_residuals_level_is_integrated_out_under_an_exponential_law(theory, level):
    sky, roots = (
        with_residual(np.random.default_rng(6), theory.spectrum(0.002), level),
        np.linspace(0.01, 3, 60),
    )

    def by_quadrature(r):
        rest = np.diag(per_mode(theory.spectrum(r)[:LOW])) + PARTS[1]
        logs = [
            stats.multivariate_normal.logpdf(1e3 * sky.low, cov=1e6 * (rest + z**2 * PARTS[0])) for z in roots
        ]
        return logsumexp(logs - roots**2 + np.log(roots))

    grid = [0.0005, 0.002, 0.006]
    found = [Likelihood(sky)(np.r_[theory.spectrum(r)[:LOW], theory.spectrum(0)[LOW:]]) for r in grid]
    np.testing.assert_allclose(np.diff(found), np.diff([*map(by_quadrature, grid)]), atol=0.2)


def test_a_sky_with_no_residual_is_less_than_one_error_low(theory):
    rng, cl = np.random.default_rng(7), theory.spectrum(0)
    found = [Spectrum(with_residual(rng, cl, 0), theory.spectrum(0.001)) for _ in range(100)]
    mean = np.mean([one.bandpowers for one in found], axis=0) - found[0].band_windows @ cl
    pulls = mean[:4] / np.sqrt(found[0].band_covariance(cl).diagonal()[:4])
    assert pulls.min() > -1 and pulls.mean() < 0


def test_posteriors_hold_the_truth_as_often_as_they_say(theory):
    rng, ranks = np.random.default_rng(3), []
    for r, lensing in rng.uniform([0, 0.2], [0.02, 2], (200, 2)):
        found = fit(
            Likelihood(cleaned(rng, theory.spectrum(r, lensing=lensing))[0]), priors(theory, tau_sigma=0)
        )
        ranks.append([found.r.rank(r, limit=0.02), found.lensing.rank(lensing, limit=np.inf)])
    assert all(stats.kstest(column, "uniform").pvalue > 0.01 for column in np.transpose(ranks))


def test_an_unknown_tau_widens_r(theory):
    likelihood = Likelihood(cleaned(np.random.default_rng(4), theory.spectrum(0.005))[0])
    known, unknown = (fit(likelihood, priors(theory, tau_sigma=sigma)) for sigma in (0, 0.015))
    assert np.diff(unknown.r.quantiles[1:3]) > 1.1 * np.diff(known.r.quantiles[1:3])
    np.testing.assert_allclose(unknown.r_fixed_lensing.quantiles, known.r_fixed_lensing.quantiles, rtol=0.03)


def test_a_posterior_is_summarised_as_scipy_would():
    def gaussian(mean):
        edges = cell_edges(0.1)
        return Posterior(
            edges, stats.truncnorm(-mean / 0.001, np.inf, mean, 0.001).pdf((edges[1:] + edges[:-1]) / 2)
        )

    expected = stats.truncnorm(-1, np.inf, 0.001, 0.001)
    levels = [0.5, 0.15866, 0.84134, 0.025, 0.975, 0.95]
    np.testing.assert_allclose(gaussian(0.001).quantiles, expected.ppf(levels), rtol=1e-3)
    assert [gaussian(mean).is_detected for mean in (0.001, 0.0029, 0.0031)] == [False, False, True]
    assert gaussian(0.001).rank(0.001, limit=0.003) == pytest.approx(
        expected.cdf(0.001) / expected.cdf(0.003), rel=1e-3
    )


def test_the_theory_holds_to_the_end_of_the_widest_prior(theory):
    np.testing.assert_allclose(theory.spectrum(1.0), camb_spectra(1.0, 47)[2, 2:], rtol=0.02)


def test_tau_scales_the_reionization_bump_and_not_the_recombination_bump():
    """The bump goes as tau², and a fixed As exp(-2 tau) cancels the damping above it."""
    slope = compute_tau_slope(80, As=2.1e-9, ns=0.9665, tau=0.056, H0=67.66, ombh2=0.0224, omch2=0.119)
    assert slope[:6].mean() == pytest.approx(2 / 0.056, rel=0.25) and abs(slope[-20:]).max() < 0.3


def test_a_theory_is_weighed_with_its_own_scatter(theory):
    """A bump's amplitude is known to its cosmic variance, however low the other bands are."""
    rng, bump, amplitudes = (
        np.random.default_rng(5),
        theory.spectrum(0) * ((ELL > 12) & (ELL < 16)),
        np.arange(2, 24.0),
    )
    misses = []
    for _ in range(20):
        likelihood = Likelihood(cleaned(rng, theory.spectrum(0) + 9 * bump)[0])
        weights = softmax([likelihood(theory.spectrum(0) + a * bump) for a in amplitudes])
        misses.append((weights @ amplitudes - 9) / np.sqrt(np.cov(amplitudes, aweights=weights, ddof=0)))
    assert 0.6 < np.sqrt(np.mean(np.square(misses))) < 1.4

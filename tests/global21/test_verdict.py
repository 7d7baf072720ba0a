"""The evidence for a signal, against dense Gaussians and quadrature, and on mocks."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from edges_mocks import FLAWS, FOREGROUND, MHZ, TROUGH, TRUTH, noise
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp, softmax

from hpcsim.api import load_job
from hpcsim.global21.inference import flaws
from hpcsim.global21.inference.family import Family
from hpcsim.global21.inference.fit import fit
from hpcsim.global21.inference.marginal import Marginal
from hpcsim.global21.inference.measurement import Measurement, of_spectrum
from hpcsim.global21.inference.noise import Noise, measured_noise
from hpcsim.global21.inference.stacking import stack
from hpcsim.global21.inference.summary import agreement, residual_p_value
from hpcsim.global21.io.arrays import spectra_of_arrays
from hpcsim.global21.io.days import days_on_grid
from hpcsim.global21.pipeline.study import Global21Study

pytestmark = pytest.mark.usefixtures("one_core")


@pytest.fixture(scope="module")
def study():
    return Global21Study(load_job("global21-edges"))


@pytest.fixture(scope="module")
def family(study):
    return Family(study.cases["train"][0].experiment, MHZ, 0.004)


@pytest.fixture(scope="module")
def measured(study, family):
    return lambda spectrum: of_spectrum(family.experiment, study.modes, spectrum, np.ones(len(MHZ)), "A mock")


def test_the_likelihood_is_the_dense_gaussian_summed_over_flaws_and_noise_levels():
    """Two bins with correlated noise, a missing and a flagged channel, and a ripple in the gain."""
    rng, mhz = np.random.default_rng(0), 50 + np.delete(np.arange(21.0), 7)
    sigma, terms = rng.uniform(0.004, 0.008, (2, 20)), rng.standard_normal((3, 2, 20))
    sky, shape = np.outer([1, 3], (mhz / 60) ** -2.5), np.exp(-((mhz - 60) ** 2) / 20)
    data = terms[0] + 0.3 * shape + 0.02 * sky * np.sin(mhz) + sigma * rng.standard_normal((2, 20))
    sigma[1, 4], gain = np.inf, np.linspace(0.9, 1, 20)
    arrays = {"frequency_mhz": mhz, "spectra_k": data, "gain": gain, "mean_k": 0 * data, "terms": terms}
    noisy = Noise(sigma, np.diff(mhz), 0.35)
    ours = Marginal.of(Measurement(noise=noisy, widths_k=np.ones((1, 3)), sky=sky, **arrays), shape[None])
    own, prior, used = ours.covariances, flaws.PRIORS["default"], np.isfinite(sigma).ravel()

    def covariance(columns):
        flat = columns.reshape(len(columns), -1)[:, used]
        return flat.T @ flat

    scale = own.noise.sigma_k.ravel()[used]
    correlation = np.kron(np.eye(2), 0.35 ** abs(mhz - mhz[:, None]) / (1 - 0.35**2))[np.ix_(used, used)]
    fixed = correlation * np.outer(scale, scale) + covariance(terms)
    aperiodic = covariance(own.in_bins(own.process.aperiodic)) * own.noise.of_mean_k**2
    features = np.array([covariance(one) for one in own.in_bins(own.process.features)])
    chances = np.take(prior.kinds, own.process.kinds) * own.process.shares / flaws.SIZES
    left, levels, logs = (data - 0.3 * shape * gain).ravel()[used], np.linspace(-2, 5, 141)[:, None], []
    for (rms, chance), size in product(zip(flaws.APERIODIC, prior.aperiodic, strict=True), own.sizes_k):
        whole = fixed + rms**2 * aperiodic + size**2 * features
        squares, spread = np.linalg.solve(whole, left) @ left, np.linalg.slogdet(2 * np.pi * whole)[1]
        logs.append(np.log(chance * chances) - squares / 2 * np.exp(-2 * levels) - spread / 2 - 39 * levels)
    expected = logsumexp(logs) + np.log(2 * 0.05)  # flat in the logarithm of the variance
    assert ours.log_likelihood(np.array([[0.3]]))[0] == pytest.approx(expected, abs=0.01)


def test_a_flaw_is_added_to_each_bin_or_follows_its_sky(measured, family):
    one = measured(FOREGROUND + noise(np.random.default_rng(0), 20))
    own = Marginal.of(one, family.shapes_k(MHZ)).covariances
    added, multiplied = (own.in_bins(np.outer(part, np.ones(len(MHZ))))[0] for part in np.eye(2))
    np.testing.assert_allclose(added, 1)
    np.testing.assert_allclose(multiplied / multiplied[0], (MHZ / MHZ[0]) ** -2.5)


def test_the_evidence_and_the_posterior_are_those_of_quadrature(measured, family):
    rng = np.random.default_rng(1)
    found = fit(
        family, [measured(FOREGROUND + 0.3 * TROUGH + noise(rng, 40))], rng, prior="aperiodic only", effort=4
    )
    unit = stats.qmc.Sobol(4, seed=0).random(2**15)
    logs = np.concatenate(
        [found.likelihood.log_likelihood(family.amplitudes(own)) for own in np.split(unit, 128)]
    )
    assert found.ln_with == pytest.approx(logsumexp(logs) - np.log(len(unit)), abs=0.2)
    np.testing.assert_allclose(found.unit.mean(axis=0), softmax(logs) @ unit, atol=0.05)


def test_the_evidence_of_a_sharp_peak_does_not_depend_on_the_seed(measured, family):
    one = measured(FOREGROUND + 0.5 * TROUGH + noise(np.random.default_rng(1), 5))
    assert np.std([fit(family, [one], np.random.default_rng(seed)).ln_bayes for seed in range(4)]) < 0.3


@pytest.mark.parametrize("name", FLAWS)
def test_a_flaw_is_no_signal(measured, family, name):
    rng = np.random.default_rng(2)
    for _ in range(2):
        spectrum = FOREGROUND + FLAWS[name](rng, FOREGROUND) + noise(rng, 10)
        assert fit(family, [measured(spectrum)], rng).verdict == "not detected"


def test_without_the_process_a_damped_ripple_would_be_a_signal(measured, family):
    rng = np.random.default_rng(0)
    one = measured(FOREGROUND + 0.1 * (MHZ / 75) ** -4 * np.sin(2 * np.pi * MHZ / 20) + noise(rng, 10))
    plain = replace(one, widths_k=one.widths_k[:1])
    assert fit(family, [plain], rng, prior="no flaws").ln_bayes > 5 > 1 > fit(family, [one], rng).ln_bayes


def test_a_quiet_trough_is_detected_and_held_by_its_intervals(measured, family):
    rng = np.random.default_rng(3)
    found = fit(family, [measured(FOREGROUND + TROUGH + noise(rng, 4, 0.35))], rng)
    samples = family.experiment.from_unit(found.more(1000, rng))
    assert found.verdict == "detected" and samples[:, 0].std() < 0.02
    assert (abs(samples.mean(0) - list(TRUTH.values())) < 3.5 * samples.std(0)).all()


def test_two_antennas_share_the_signal_and_not_their_ripples(measured, family):
    rng = np.random.default_rng(4)
    first, second, empty = (
        measured(FOREGROUND + signal + 0.08 * np.sin(2 * np.pi * MHZ / period) + noise(rng, 15))
        for signal, period in ((TROUGH, 13), (TROUGH, 22), (0, 7))
    )
    *alone, both = (fit(family, chosen, rng) for chosen in ([first], [second], [first, second]))
    assert both.unit[:, 0].std() < min(one.unit[:, 0].std() for one in alone)
    assert both.ln_bayes > max(one.ln_bayes for one in alone) and agreement(both, alone)["agree"]
    first = measured(FOREGROUND + TROUGH + noise(rng, 5))
    other = measured(FOREGROUND + np.roll(TROUGH, -15) + noise(rng, 5))
    *alone, both = (fit(family, chosen, rng) for chosen in ([first], [other], [first, other]))
    assert not agreement(both, alone)["agree"]
    assert fit(family, [first, empty], rng).ln_bayes < alone[0].ln_bayes


@pytest.mark.parametrize("correlation", [0, 0.65])
def test_the_noise_is_measured_through_a_trough_and_a_ripple(correlation):
    rng, shapes = np.random.default_rng(5), [np.ones((1, len(MHZ))), (MHZ[None] / 75) ** -2.5]
    spectrum = FOREGROUND + TROUGH + 0.1 * np.sin(MHZ / 2) + shapes[1] * noise(rng, 20, correlation)
    found = measured_noise(MHZ, spectrum, shapes, MHZ[1] - MHZ[0])
    assert found.correlation == pytest.approx(correlation, abs=0.31)
    np.testing.assert_allclose(found.sigma_k, 0.02 * np.sqrt(1 - correlation**2) * shapes[1], rtol=0.2)


def test_a_trough_in_a_few_wide_channels_is_not_taken_for_correlated_noise():
    spectrum = (FOREGROUND + TROUGH + noise(np.random.default_rng(5), 10))[None, ::5]
    assert measured_noise(MHZ[::5], spectrum, [np.ones(spectrum.shape)], MHZ[5] - MHZ[0]).correlation == 0


def test_the_test_of_residuals_passes_noise_and_fails_a_spike_or_a_wave():
    white = np.random.default_rng(6).standard_normal((200, 2, 100))
    assert np.mean([residual_p_value(one) < 0.05 for one in white]) < 0.06
    assert residual_p_value(white[0] + 7 * (np.arange(100) == 40)) < 1e-3
    assert residual_p_value(white[0] + np.sin(np.arange(100) / 5)) < 1e-3


def test_days_are_weighted_by_their_noise():
    rng = np.random.default_rng(7)
    found = stack(MHZ, FOREGROUND + np.array([noise(rng, 10), noise(rng, 100)]), np.ones((2, len(MHZ))))
    assert found.shares == pytest.approx([0.99, 0.01], abs=0.01)
    assert np.std(found.spectrum_k - FOREGROUND) < 0.012


@given(st.integers(10, 113))
def test_two_sub_bands_are_the_whole_spectrum(study, cut):
    whole, lower = FOREGROUND + TROUGH + noise(np.random.default_rng(8), 10), np.arange(len(MHZ)) < cut
    pieces = spectra_of_arrays(MHZ, [whole, whole], [1.0 * lower, 1.0 * ~lower], None)
    days = days_on_grid(pieces, study.grid, None)
    found = stack(MHZ, days.spectra_k, days.weights)
    np.testing.assert_allclose(found.spectrum_k, whole, atol=1e-6)
    np.testing.assert_allclose(found.weights, 1)


def test_channels_off_the_grid_keep_their_frequencies_unless_those_were_only_rounded(study):
    moved = MHZ + np.random.default_rng(9).uniform(-0.005, 0.005, len(MHZ))
    for stated, true in ((moved, moved), (MHZ.round(2), MHZ)):
        days = days_on_grid(
            spectra_of_arrays(stated, 1600 * (true / 75) ** -2.5, None, None), study.grid, None
        )
        np.testing.assert_allclose(days.spectra_k[0], 1600 * (MHZ / 75) ** -2.5, atol=1e-3)


@given(st.integers(0, 1000), st.integers(3, 30))
def test_flags_spikes_and_a_noisy_day_leave_no_mark_on_a_stack(seed, count):
    rng = np.random.default_rng(seed)
    days = (
        rng.uniform(0.8, 1.6, (count, 1)) * FOREGROUND * (MHZ / 75) ** rng.normal(0, 0.02, (count, 1))
        + TROUGH
    )
    days *= 1 + 3e-5 * np.r_[30, np.ones(count - 1)][:, None] * rng.standard_normal(days.shape)
    weights = 1.0 * (rng.random(days.shape) > 0.1)
    weights[:3, 50] = 1
    days[1, 50] += 30
    found = stack(MHZ, np.where(weights > 0, days, np.nan), weights)
    good = found.weights > 0.3
    design = (np.vander(np.log(MHZ / 75), 6) * FOREGROUND[:, None])[good]
    left = (
        (found.spectrum_k - TROUGH)[good]
        - design @ np.linalg.lstsq(design, (found.spectrum_k - TROUGH)[good])[0]
    ) / FOREGROUND[good]
    assert abs(left * np.sqrt(found.weights[good])).max() < 6 * 4e-5 and found.shares[0] < 0.02

"""The likelihood and the sampler, started from the prior so that no network is needed."""

import numpy as np
import pytest
from scipy.optimize import least_squares, minimize_scalar

from hpcsim.engine.report.intervals import coverage
from hpcsim.global21.inference.likelihood import compress, nuisance_prior
from hpcsim.global21.inference.posterior import Effort, best_fit, infer_posterior, point_estimate
from hpcsim.global21.inference.sampling import PRIOR_WIDTH, Mixture, sample_posterior
from hpcsim.global21.pipeline.settings import Global21Job
from hpcsim.global21.pipeline.study import Global21Study
from hpcsim.global21.report.scores import Summary, nrmse
from hpcsim.global21.sky.simulation import draw_noise, draw_parameters

TROUGH = {
    "channels": {"first_mhz": 50.0, "last_mhz": 100.0, "count": 100},
    "signal": {"model": "flattened-gaussian"},
    "foreground": {"model": "five-term"},
    "noise": {"model": "uniform"},
}


def setting(count, **settings):
    study = Global21Study(Global21Job(study="global21", **{"channels": {"count": 256}} | settings))
    experiment, key = study.cases["train"][0].experiment, {"seed": 5, "group": "test"}
    truth = draw_parameters(experiment, range(count), **key)
    noise = experiment.noise_k(truth) * draw_noise(study.channels, range(count), **key)
    return experiment, study.modes, truth, noise


def prior_of(likelihood):
    count, size = len(likelihood), likelihood.experiment.target_count
    roots = np.tile(np.eye(size) / PRIOR_WIDTH, (count, 1, 1, 1))
    return Mixture(np.zeros((count, 1)), np.zeros((count, 1, size)), roots)


def infer(likelihood, particles=256, moves=8):
    effort = Effort(starts=32, particles=particles, moves=moves)
    return infer_posterior(likelihood, prior_of(likelihood), effort=effort, rng=np.random.default_rng(0))


def sample(likelihood, particles=256):
    return infer(likelihood, particles).samples


def nearly_noiseless(rows):
    experiment, modes, truth, noise = setting(64, noise={"hours": 1e7})
    return compress(experiment, modes, (experiment.spectrum_k(truth) + noise)[rows]), truth[rows]


def test_chi2_at_the_truth_is_that_of_the_noise_however_low():
    experiment, modes, truth, noise = setting(64, noise={"hours": 1e7})
    chi2 = compress(experiment, modes, experiment.spectrum_k(truth) + noise).chi2(truth[:, None, :7])
    assert abs(chi2 - 256).max() < 4 * np.sqrt(2 * 256)


@pytest.mark.parametrize("case", ["perfect", "moderate", "simple-varying", "moderate-varying"])
def test_compressed_chi2_equals_a_full_nonlinear_fit(case):
    experiment, modes, truth, noise = setting(8, instrument={"cases": [case]})
    spectra, (middle, sharpness) = experiment.spectrum_k(truth) + noise, nuisance_prior(experiment)
    found = compress(experiment, modes, spectra).chi2(truth[:, None, :7])[:, 0]
    for chi2, parameters, spectrum in zip(found, truth, spectra, strict=True):

        def residuals(nuisances, parameters=parameters, spectrum=spectrum):
            model = experiment.spectrum_k(np.append(parameters[:7], nuisances))
            return np.append(
                (spectrum - model) / experiment.noise_k(parameters), (nuisances - middle) * sharpness
            )

        assert chi2 == pytest.approx(2 * least_squares(residuals, parameters[7:], method="lm").cost, abs=0.5)


def test_posterior_equals_brute_force_integration():
    ranges = {"A": [0.0, 0.5], "nu0": [72.0, 80.0], "w": [12.0, 20.0], "tau": [2.0, 12.0]}
    experiment, modes, truth, noise = setting(1, **TROUGH | {"signal": TROUGH["signal"] | {"ranges": ranges}})
    truth[0, 0], truth[0, 4] = 0.1, 30
    spectrum = experiment.spectrum_k(truth) + noise * 0.03 / noise.std()
    points = experiment.from_unit(np.random.default_rng(1).random((200_000, 5)))
    terms = np.linalg.qr(experiment.foreground_k(np.eye(5)).T)[0]
    left = spectrum - experiment.signal_k(points)
    chi2 = np.sum((left - left @ terms @ terms.T) ** 2, axis=1) / (points[:, 4] / 1000) ** 2
    log_weights = -chi2 / 2 - 95 * np.log(points[:, 4])
    weights = np.exp(log_weights - log_weights.max())
    mean, spread = np.average(points, 0, weights), np.sqrt(np.diag(np.cov(points.T, aweights=weights)))
    samples = sample(compress(experiment, modes, spectrum), particles=4000)[0, :, :5]
    np.testing.assert_allclose((samples.mean(axis=0) - mean) / spread, 0, atol=0.1)
    np.testing.assert_allclose(samples.std(axis=0), spread, rtol=0.08)


@pytest.mark.parametrize("settings", [{"instrument": {"cases": ["moderate-varying"]}}, TROUGH])
def test_intervals_are_calibrated(settings):
    experiment, modes, truth, noise = setting(150, **settings)
    likelihood = compress(experiment, modes, experiment.spectrum_k(truth) + noise)
    posterior = infer(likelihood)
    samples = posterior.samples
    assert posterior.converged.all()
    ranks = Summary.of(experiment, samples, truth).ranks
    for part in np.split(ranks, [experiment.target_count], axis=1):
        assert coverage(part, 0.68) == pytest.approx(0.68, abs=0.08)
        assert coverage(part, 0.95) == pytest.approx(0.95, abs=0.04)


def test_very_thin_posteriors_are_found():
    likelihood, truth = nearly_noiseless([14, 30, 34, 50])  # on long, curved ridges
    posterior = infer(likelihood)
    # No sample of a true posterior in 7 dimensions is far above the truth's chi², and none is a copy.
    excess = np.median(likelihood.chi2(posterior.samples), axis=1) - likelihood.chi2(truth[:, None])[:, 0]
    assert excess.max() < 12
    assert min(len(np.unique(samples[:, 0])) for samples in posterior.samples) > 128
    assert posterior.converged.all()


def test_a_sampler_that_runs_out_of_stages_says_so():
    experiment, modes, truth, noise = setting(2, noise={"hours": 10.0})
    likelihood = compress(experiment, modes, experiment.spectrum_k(truth) + noise)
    for stages, expected in [(2, False), (40, True)]:
        options = {"particles": 256, "moves": 8, "rng": np.random.default_rng(0), "stages": stages}
        assert (
            sample_posterior(likelihood, prior_of(likelihood), **options).converged.tolist() == [expected] * 2
        )


def test_particles_that_have_collapsed_are_no_posterior():
    likelihood, _ = nearly_noiseless([14, 16])
    options = {"particles": 32, "moves": 1, "rng": np.random.default_rng(0), "stages": 1000}
    assert not sample_posterior(likelihood, prior_of(likelihood), **options).converged.any()


def test_too_little_effort_is_flagged_and_never_passed_off():
    likelihood, truth = nearly_noiseless([14, 30, 34, 50])
    posterior = infer(likelihood, particles=8, moves=1)
    excess = np.median(likelihood.chi2(posterior.samples), axis=1) - likelihood.chi2(truth[:, None])[:, 0]
    assert not posterior.converged.all() and (excess[posterior.converged] < 12).all()


def test_best_fit_recovers_a_spectrum_without_noise():
    experiment, modes, truth, _ = setting(1, **TROUGH)
    truth[0, :5] = 0.5, 78, 19, 7, 10
    likelihood = compress(experiment, modes, experiment.spectrum_k(truth))
    *signal, noise_mk = best_fit(likelihood, sample(likelihood)[0])[:5]
    np.testing.assert_allclose(signal, truth[0, :4], rtol=2e-3)
    assert noise_mk < 0.1  # the residual's, whatever the job's range


def test_point_estimate_minimises_the_relative_error():
    experiment = Global21Study(Global21Job(study="global21")).cases["train"][0].experiment
    samples = experiment.from_unit(np.random.default_rng(0).random((500, 7)))
    best = minimize_scalar(lambda value: nrmse(value, samples[:, 0]), bounds=(5, 18))
    assert point_estimate(experiment, samples)[0] == pytest.approx(best.x, abs=1e-3)
    assert nrmse(np.array([1.1, 1.8]), np.array([1.0, 2.0])) == pytest.approx(0.1)

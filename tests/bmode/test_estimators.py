import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from hpcsim.bmode.inference.spectra.paper import PaperNetwork, heteroscedastic_loss
from hpcsim.bmode.report.scores import EstimatedCl, score, score_bands, score_fits


def test_the_papers_network_has_its_shape_and_he_weights():
    torch.manual_seed(0)
    weights = [p for name, p in PaperNetwork(46, np.ones(1)).named_parameters() if "weight" in name]
    assert [tuple(w.shape) for w in weights] == [(100, 46), (128, 100), (92, 128)]
    for w in weights:
        assert w.std().item() == pytest.approx((2 / w.shape[1]) ** 0.5, rel=0.03)


def test_the_loss_is_the_gaussian_likelihood():
    mean, log_variance, target = torch.randn(3, 5, 46, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.gaussian_nll_loss(mean, target, log_variance.exp(), reduction="none").mean(
        dim=1
    )
    torch.testing.assert_close(heteroscedastic_loss(mean, log_variance, target), expected)


def test_scores_have_their_defined_values():
    rng, modes = np.random.default_rng(0), 2 * np.arange(2, 48) + 1
    theory, sigma = np.full(46, 3.0), 3 * np.sqrt(2 / modes)
    truth = theory * rng.chisquare(modes, (4000, 46)) / modes
    assert score(EstimatedCl(theory), truth, sigma)["rms_cv"] == pytest.approx(1, abs=0.01)
    cl = truth + sigma * (0.4 + 0.3 * rng.standard_normal(truth.shape))
    limits = rng.normal(0.02, 0.002, (4000, 1)) + 0.002 * stats.norm.ppf(
        [0.5, 0.15866, 0.84134, 0.025, 0.975, 0.95]
    )
    stored = {"r": limits, "r_fixed_lensing": limits / 2, "lensing": 50 * limits, "p_value": rng.random(4000)}
    stored["r_unbounded"] = np.tile([0.021, 0.005], (4000, 1))
    stored |= {"r_sigma_at_truth": np.full(4000, 0.004), "refused": np.zeros(4000)}
    found = score(EstimatedCl(cl, (cl - 0.7 * sigma, cl - 0.1 * sigma)), truth, sigma) | score_fits(
        stored.get, 0.02, 1
    )
    bands = {"bandpowers": 3.5 + rng.standard_normal((4000, 9)), "bandpower_sigma": np.full((4000, 9), 2.0)}
    found |= score_bands(bands.get, np.full((4000, 9), 3.0))
    assert found["r_upper95_error"] == pytest.approx(0.002 * np.sqrt(np.pi / 2 / 4000), rel=0.3)
    expected = {"bias_cv": 0.4, "rms_cv": 0.5, "coverage68": 0.683, "r_coverage95": 0.95, "r_sigma": 0.002}
    expected |= {"lensing_coverage95": 0.95, "r_upper95_fixed_lensing": 0.01164, "r_bias_sigma": 0.25}
    assert found["bias_sigma"] == pytest.approx(0.25, abs=0.02)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.015)


def test_the_quick_job_removes_the_ilcs_bias_with_honest_intervals(quick):
    metrics = pd.read_csv(quick / "report/metrics.csv")
    assert list(metrics.columns) == ["estimator", "foreground", "r", "metric", "value"]
    scores = metrics.pivot(index="r", columns=["estimator", "metric"], values="value")
    for network in ("robust", "paper"):
        assert (scores[network, "bias_cv"] < scores["ilc", "bias_cv"] / 3).all()
    # So short a training leaves a large residual, and one sigma of its exponential law holds 86%.
    assert scores["robust", "coverage68"].between(0.58, 0.88).all()
    assert scores["robust", "r_coverage95"].min() > 0.85 and scores["robust", "r_false_detection"][0] < 0.03
    assert scores["robust", "r_median"][0.01] == pytest.approx(0.01, rel=0.3)

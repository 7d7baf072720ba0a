import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from hpcsim.bmode.inference.estimators import Estimate
from hpcsim.bmode.inference.networks import PaperNetwork, heteroscedastic_loss
from hpcsim.bmode.inference.posterior import Posterior, cell_centres, cell_edges
from hpcsim.bmode.report.scores import score


def gaussian_posterior(means, sigma):
    return Posterior.from_log_likelihood(-(((cell_centres(cell_edges()) - np.c_[means]) / sigma) ** 2) / 2)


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


def test_a_posterior_is_summarised_as_scipy_would():
    posterior = gaussian_posterior([0.001, 0.0029, 0.0031], 0.001)
    summary, expected = posterior.summary(), stats.truncnorm(-1, np.inf, 0.001, 0.001)
    for name, level in {"median": 0.5, "lo68": 0.15866, "hi95": 0.975, "upper95": 0.95}.items():
        assert summary[name][0] == pytest.approx(expected.ppf(level), rel=1e-3)
    assert summary["detected"].tolist() == [False, False, True]
    cut = posterior.rank(np.full(3, 0.001), limit=0.003)[0]
    assert cut == pytest.approx(expected.cdf(0.001) / expected.cdf(0.003), rel=1e-3)


def test_scores_have_their_defined_values():
    rng, modes = np.random.default_rng(0), 2 * np.arange(2, 48) + 1
    theory, sigma = np.full(46, 3.0), 3 * np.sqrt(2 / modes)
    truth = theory * rng.chisquare(modes, (4000, 46)) / modes
    assert score(Estimate(theory), truth, theory, 0)["rms_cv"] == pytest.approx(1, abs=0.01)
    cl = truth + sigma * (0.4 + 0.3 * rng.standard_normal(truth.shape))
    posterior = gaussian_posterior(rng.normal(0.02, 0.002, 4000), 0.002)
    found = score(Estimate(cl, (cl - 0.7 * sigma, cl - 0.1 * sigma), posterior), truth, theory, 0.02)
    expected = {"bias_cv": 0.4, "rms_cv": 0.5, "coverage68": 0.683, "r_coverage95": 0.95, "r_sigma": 0.002}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.015)


def test_the_quick_job_removes_the_ilcs_bias_with_honest_intervals(quick):
    metrics = pd.read_csv(quick / "report/metrics.csv")
    assert list(metrics.columns) == ["estimator", "foreground", "r", "metric", "value"]
    scores = metrics.pivot(index="r", columns=["estimator", "metric"], values="value")
    for network in ("robust", "paper"):
        assert (scores[network, "bias_cv"] < scores["ilc", "bias_cv"] / 3).all()
    assert scores["robust", "coverage68"].between(0.58, 0.78).all()
    assert scores["robust", "r_coverage95"].min() > 0.85 and scores["robust", "r_false_detection"][0] < 0.03
    assert scores["robust", "r_median"][0.01] == pytest.approx(0.01, rel=0.3)


def test_the_report_is_one_page_that_leads_with_the_result(quick):
    html = (quick / "report/index.html").read_text()
    assert re.search(r'class="headline">With no tensor modes, the median 95% limit on r is 0\.00', html)
    assert not re.search(r'(src|href)="(?!data:|#)', html)
    assert html.count("<img") == len(list(quick.glob("report/*.png"))) == 14


def test_the_report_finds_the_test_split_among_few_galaxies(hpcsim, tmp_path):
    sets = ["simulation={realizations=2300, realizations_per_galaxy=230, storage='seeds'}"]
    sets += ["training={estimators=['paper'], max_epochs=1}", "evaluation={realizations=10, r=[0.01]}"]
    hpcsim("run", "bmode-quick", "--out", tmp_path, "--ranks", 1, *(w for s in sets for w in ("--set", s)))
    assert (tmp_path / "report/single-skies.png").exists()

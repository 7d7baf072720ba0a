"""`parametric` from maps: SO's channels on a small run, and on skies that healpy and pysm3 made."""

import json
import shutil

import numpy as np
import pytest
import sacc
from drawings import assert_nothing_is_cut_off
from ground_sky import CHANNELS, HITS, GroundSky, table

from hpcsim import api

pytestmark = pytest.mark.usefixtures("one_core")
SMALL = {"sky.nside": 32, "sky.lmax": 80, "sky.beam_fwhm_deg": 2.0, "evaluation.calibration": 0}


@pytest.fixture(scope="module")
def run(hpcsim, data, tmp_path_factory):
    """Measured bands of BICEP/Keck and Planck, on SO's field."""
    folder = tmp_path_factory.mktemp("parametric")
    (folder / "channels.csv").write_text(table(data, list(CHANNELS)))
    own = {
        "instrument": {"file": folder / "channels.csv"},
        "noise": {"hits": data / HITS, "sky_fraction": 0.1, "splits": 2},
        "evaluation": {"realizations": 60, "r": [0.05], "foregrounds": ["d0s0"]},
    }
    return api.run_job(api.load_job("bmode-so", own | SMALL), folder / "run", ranks=1)


@pytest.fixture(scope="module")
def outside(data):
    sky = GroundSky(data, list(CHANNELS), ["d0", "s0"], 0.05, lmax=300, coarse=32)
    return sky.draw(np.random.default_rng(0))


def applied(run, maps):
    return run.apply(maps, unit="uK_CMB", coordsys="C", polcconv="COSMO")


def test_the_analytic_covariance_is_that_of_the_simulations(run):
    scores = run.metrics.query("estimator == 'parametric'").set_index("metric").value
    assert scores.scatter_ratio == pytest.approx(1, abs=0.15)
    assert scores.r_unbounded_scatter == pytest.approx(scores.r_unbounded_sigma, rel=0.3)
    assert abs(scores.r_bias_sigma) < 0.4 and scores.r_coverage95 > 0.85 and scores.poor_fit < 0.04


def test_an_outside_sky_gives_its_r_and_its_band_powers(run, outside):
    maps, cl = outside
    found = applied(run, maps)
    assert found.r_lo95 < 0.05 < found.r_hi95 and found.p_value > 0.01 and found.null_p_value > 0.01
    truth = found.bandpower_windows.values @ cl[found.multipole]
    assert (abs(found.bandpowers - truth) < 3 * np.sqrt(found.bandpower_covariance.values.diagonal())).all()
    assert_nothing_is_cut_off(found.hpcsim.page)


def test_a_foreground_beyond_the_model_gives_no_number_and_keeps_the_spectra(run, outside, tmp_path):
    """A line in one channel, with the pattern of the dust."""
    maps = outside[0]
    line = 0.05 * np.mean(maps["P353"], axis=0)
    applied(run, maps | {"BK15_95": [split + line for split in maps["BK15_95"]]}).hpcsim.save(tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (
        result["r"] is None and not result["detected"] and "gives no number" in " ".join(result["cautions"])
    )
    assert len(sacc.Sacc.load_fits(str(tmp_path / "cross_spectra.sacc")).get_tracer_combinations()) == 21


def test_apply_gives_what_the_run_scored_and_fit_gives_it_again(hpcsim, run, tmp_path):
    files = run.export(tmp_path / "maps", 3, group="evaluation")
    model = shutil.copy(run.folder / "models/parametric.safetensors", tmp_path)
    hpcsim("apply", model, *files, "--out", tmp_path / "out")
    result = json.loads((tmp_path / "out/result.json").read_text())
    estimate, sigma = run.scored("parametric-evaluation").r_unbounded.isel(sky=3, model=0).values
    again = api.fit(tmp_path / "out/cross_spectra.sacc", {"samples": 200})
    assert result["estimator"] == "parametric"
    assert result["r_unbounded"]["estimate"] == pytest.approx(estimate, abs=0.1 * sigma)
    assert float(again.r_unbounded) == pytest.approx(estimate, abs=0.1 * sigma)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"instrument.name": "echo", "noise.splits": 1}, "whole bright sky"),
        ({"instrument.drop": ["27", "39"]}, "needs 5 frequencies, and there are 4"),
    ],
)
def test_a_job_that_it_cannot_serve_is_refused(changes, reason, tmp_path):
    with pytest.raises(api.UserError, match=reason):
        api.run_job(api.load_job("bmode-so", SMALL | changes), tmp_path / "run", ranks=1)

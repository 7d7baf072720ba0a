"""A small ground experiment through every stage: four measured bands, a measured beam, SO's hits and two splits."""

import html
import json
import re
import shlex
import shutil

import healpy as hp
import numpy as np
import pysm3
import pytest
from astropy.io import fits
from drawings import assert_nothing_is_cut_off, sentences
from ground_skies import applied, job, spoilers
from ground_sky import CHANNELS, GroundSky, band_file, beam_file, table, through_band
from scipy.stats import kstest

from hpcsim import api
from hpcsim.bmode.harmonics import Modes, count_modes, per_mode
from hpcsim.bmode.inference.checks.nulls import NullTests
from hpcsim.bmode.instrument import mission, read_instrument
from hpcsim.bmode.sky.pysm import _smooth_channel
from hpcsim.studies import existing_run, new_run

pytestmark = pytest.mark.usefixtures("one_core")
LABELS = ["P030", "BK15_95", "BK15_150", "P353"]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ground")
    changes = {
        "sky": {"nside": 32, "lmin": 20, "lmax": 63, "beam_fwhm_deg": 2.0},
        "simulation": {"realizations": 200, "realizations_per_galaxy": 5},
        "training": {"max_epochs": 2, "robust": {"batch_size": 4, "width": 16}},
        "ilc.methods": ["harmonic", "needlet"],
    }
    api.run_job(job(data, folder, LABELS, **changes), folder / "run", ranks=1)
    (folder / "channels.csv").unlink()
    return api.open_run(folder / "run")


@pytest.fixture(scope="module")
def outside(data):
    sky = GroundSky(data, LABELS, ["d0", "s0"], 0.01, lmax=300, coarse=32)
    return sky, *sky.draw(np.random.default_rng(0))


@pytest.fixture(scope="module")
def found(run, outside):
    return applied(run, outside[1])


def test_an_outside_sky_gives_its_spectrum_and_passes_its_null_tests(found, outside):
    truth = found.bandpower_windows.values @ outside[2][found.multipole]
    assert (
        found.ell_min[0] == 20
        and (abs(found.bandpowers - truth) < 3 * np.sqrt(found.bandpower_covariance.values.diagonal())).all()
    )
    assert (
        found.r_lo95 < 0.01 < found.r_hi95
        and found.null_p_value > 0.01
        and found.null_tests.shape == (1, 4, 3)
    )


def test_nothing_outside_the_footprint_changes_a_number(run, outside, found):
    junk = 1e6 * np.random.default_rng(1).standard_cauchy(outside[1]["P030"].shape)
    assert applied(
        run, {label: np.where(np.isnan(one), junk, one) for label, one in outside[1].items()}
    ).equals(found)


def test_a_systematic_in_one_split_fails_a_null_test(run, outside):
    sky, maps, _ = outside
    for label, spoil in spoilers(sky, np.random.default_rng(2)).values():
        found = applied(run, maps | {label: [maps[label][0], spoil(maps[label][1])]})
        _about_the_model, first, *_ = found.cautions
        assert first.startswith("A null test fails") and f"in channel {label}." in first
    page = found.hpcsim.page
    assert "a null test fails" in sentences(page.headline)[-1]
    assert_nothing_is_cut_off(page)


def test_clean_splits_give_uniform_probabilities(run):
    stored = existing_run(run.folder)
    skies, tests = stored.study.skies("train", stored.sims, with_e=True), NullTests(stored.study.observatory)
    batches = (views[0] for _, views in skies.seen(range(50)))
    found = np.array([tests(batch.map(lambda field, n=n: field[n:])) for batch in batches for n in range(10)])
    assert all(kstest(found[..., test].ravel(), "uniform").pvalue > 0.005 for test in range(3))


def test_exported_splits_give_what_the_run_scored_from_the_model_alone(hpcsim, run, tmp_path):
    files, model = run.export(tmp_path / "maps", 3, group="evaluation"), tmp_path / "robust.safetensors"
    shutil.copy(run.folder / "models/robust.safetensors", model)
    with fits.open(files[0]) as file:
        cards = [(key, file[1].header[key]) for key in ("CHANNEL", "SPLIT", "BANDLIM")]
    hp.write_map(
        files[0],
        hp.read_map(files[0], None),
        partial=True,
        column_units="uK_CMB",
        extra_header=cards,
        overwrite=True,
    )
    hpcsim("apply", model, *files, "--out", tmp_path / "out")
    result, stored = json.loads((tmp_path / "out/result.json").read_text()), run.scored().isel(sky=3, model=0)
    assert len(files) == 8 and abs((result["cl"] - stored.cl) / stored.cl_sigma).max() < 0.1
    assert (
        result["null_tests"]["channel"] == LABELS
        and "Null tests" in (tmp_path / "out/index.html").read_text()
    )
    assert 0.6 < np.mean(hp.read_map(tmp_path / "out/cleaned_b.fits") == hp.UNSEEN) < 0.85


def test_maps_that_the_run_cannot_take_are_refused_with_the_command_that_trains_for_them(run, tmp_path):
    files = run.export(tmp_path / "maps", 0)
    with pytest.raises(api.UserError, match="Channel P353 lacks the split '2'"):
        run.apply_files(files[:-1])
    with pytest.raises(api.UserError, match=r"--set noise\.splits=1"):
        run.apply_files(files[::2])
    with fits.open(files[2], mode="update") as file:
        q = file[1].data["Q_STOKES"]
        gap = hp.query_disc(128, hp.pix2vec(128, np.flatnonzero(q != hp.UNSEEN)[-9000]), 0.15)
        q[gap] = file[1].data["U_STOKES"][gap] = 0
    with pytest.raises(api.UserError, match="constant value") as refusal:
        run.apply_files(files)
    _, path, _, _, _, change = shlex.split(str(refusal.value).partition(": hpcsim ")[2])
    before, after = (
        new_run(path, tmp_path, sets).study.observatory.coverage.footprint.kept for sets in ([], [change])
    )
    assert not hp.ud_grade(after, 128)[gap].any() and 0 < before.mean() - after.mean() < 0.01


@pytest.mark.parametrize("preset", ["d1", "s1"])
def test_measured_bands_are_integrated_as_pysm_does(data, tmp_path, preset):
    (tmp_path / "t.csv").write_text(table(data, list(CHANNELS)))
    instrument, sky = (
        read_instrument(tmp_path / "t.csv"),
        pysm3.Sky(nside=4, preset_strings=[preset]),
    )
    for channel, label in enumerate(instrument.labels):
        expected = through_band(sky, band_file(data, label))[1:]
        assert abs(_smooth_channel(sky.components[0], instrument, channel) / expected - 1).max() < 1e-4
        assert len(instrument.band(channel)[0]) <= 12
    np.testing.assert_allclose(instrument.beams(256)[2], np.loadtxt(beam_file(data, 100))[2:257, 1])


def saved(
    folder, band="GHz response\n90 1\n110 1\n100 1", convention="", beam="0 0\n1 0\n2 1\n50 0.9\n100 0.7"
):
    (folder / "band.txt").write_text(band)
    (folder / "beam.txt").write_text(beam)
    header = "frequency_ghz,fwhm_arcmin,depth_p_uk_arcmin,Bandpass File,bandpass_convention,beam_file"
    (folder / "t.csv").write_text(
        f"{header}\n30,30,9,,,\n100,68,3,band.txt,{convention},beam.txt\n200,5,5,,,"
    )
    return folder / "t.csv"


def test_a_curves_columns_are_found_by_name(tmp_path):
    clean = read_instrument(saved(tmp_path, band="90 1\n110 2", beam="2 1\n100 0.7")).curves
    band, beam = "Notes,response,Frequency [GHz]\nedge,1,90\n,2,110", "B_ell,ell\n1,2\n0.7,100"
    np.testing.assert_equal(read_instrument(saved(tmp_path, band=band, beam=beam)).curves, clean)


def test_a_bands_convention_is_applied(tmp_path):
    flat, rising = (read_instrument(saved(tmp_path, convention=word)).band(1) for word in ("RJ", "Radiance"))
    assert np.average(flat[0], weights=flat[1]) == pytest.approx(100, rel=1e-3)
    assert np.average(rising[0], weights=rising[1]) == pytest.approx(
        (110**4 - 90**4) / 4 / ((110**3 - 90**3) / 3), rel=1e-3
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"band": "9e10 1\n11e10 1"}, "Give its band in GHz"),
        ({"band": "90 -20\n100 0\n110 -3"}, "not dB"),
        ({"band": "90 1 0.1\n110 1 0.1"}, "has 3 columns"),
        ({"convention": "power"}, "Use radiance or RJ"),
        ({"beam": "0 12\n100 9"}, "near 1 at ell = 2"),
        ({"beam": "0 1\n40 0.94"}, "not positive all the way to ell = 47"),
    ],
)
def test_a_curve_that_cannot_be_right_is_refused(tmp_path, fault, message):
    with pytest.raises(api.UserError, match=message):
        read_instrument(saved(tmp_path, **fault)).beams(47)


def test_a_run_keeps_its_bands_and_depends_on_them(tmp_path):
    sets, folder = [f"instrument.file={saved(tmp_path)}", "training.estimators=[paper]"], tmp_path / "run"
    (first := new_run("bmode-quick", folder, sets)).adopt(redo=False)
    saved(tmp_path, band="80 1\n120 1")
    assert new_run("bmode-quick", folder, sets).products["sims.zarr/train"].is_stale
    np.testing.assert_equal(
        existing_run(folder).study.observatory.instrument.curves, first.study.observatory.instrument.curves
    )


def test_so_has_its_published_channels_and_sees_a_tenth_of_the_sky_without_a_hit_map(data, tmp_path):
    so, rows = mission("so-sat"), np.loadtxt(data / "instruments/so_sat.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(
        [so.frequency_ghz, so.fwhm_arcmin, so.depth_uk_arcmin, so.ell_knee, -so.alpha_knee],
        rows.T[[0, 1, 2, 5, 6]],
    )
    coverage = new_run("bmode-so", tmp_path).study.observatory.coverage
    assert coverage.footprint.kept.mean() == pytest.approx(0.1, abs=0.001) and not coverage.is_uneven


def test_each_channel_may_have_its_own_hits(data, tmp_path):
    height = hp.pix2vec(64, np.arange(12 * 64**2))[2]
    for name, hits in {"even": 0 * height + 7, "tilted": 1 + 0.8 * height}.items():
        hp.write_map(tmp_path / name, hits, column_names=["HITS"])
    sets = [f"noise.hits={{all='{tmp_path}/even', 145='{tmp_path}/tilted'}}"]
    observatory = new_run("bmode-quick", tmp_path / "run", sets).study.observatory
    white = np.random.default_rng(0).standard_normal((2, 20, count_modes(64))) / per_mode(observatory.beams)
    noise = observatory.coverage.with_hits(Modes(*white), observatory.beams).b * per_mode(observatory.beams)
    expected = np.where(np.arange(20) == 8, np.arctanh(0.8) / 0.8, 1)
    np.testing.assert_allclose(noise.var(axis=1), expected, rtol=0.08)
    np.testing.assert_allclose(observatory.coverage.noise_factors[:, -1], expected, rtol=0.04)
    with pytest.raises(api.UserError, match="lacks the channels 28, 35"):
        new_run("bmode-quick", tmp_path / "run", [f"noise.hits={{145='{tmp_path}/even'}}"]).adopt(redo=False)


def test_a_galactic_mask_works_through_every_stage_with_every_ilc(data, tmp_path):
    changes = {
        "mask": {"file": data / "masks/planck_gal_binary_nside64.fits", "column": "GAL070"},
        "sky": {"lmax": 32},
        "simulation.realizations": 100,
        "training": {"max_epochs": 1, "robust": {"width": 16}},
        "evaluation": {"realizations": 20, "r": [0.05]},
        "ilc.methods": ["harmonic", "constrained", "needlet"],
        "instrument.name": "litebird",
    }
    run = api.run_job(api.load_job("bmode-quick", changes), tmp_path / "run", ranks=1)
    mean = run.reduced("evaluation").sel(ell=slice(20, 32)).mean()
    # More local weights leave less, and nulling moments costs noise.
    assert mean.cl_true < mean.cl_needlet < mean.cl_harmonic < mean.cl_ilc < mean.cl_constrained
    assert float(mean.cl_constrained) == pytest.approx(float(mean.noise_constrained + mean.cl_true), rel=0.15)
    # The headline's comparison leaves out the low multipoles, which no ILC measures on a cut sky.
    truth = run.reduced("evaluation").cl_true.mean("realization").sel(ell=slice(11, 32))
    bias = abs(run.scored().cl.mean(["sky", "model"]) - truth) / (truth * (2 / (2 * truth.ell + 1)) ** 0.5)
    page = html.unescape((tmp_path / "run/report/index.html").read_text())
    quoted = re.search(r"C_ell above ell = 10 is biased by ([\d.]+)", page)
    assert float(quoted[1]) == pytest.approx(float(bias.mean()), rel=0.1)
    found, stored = (
        run.apply_files(run.export(tmp_path / "maps", 3, group="evaluation")),
        run.scored().isel(sky=3, model=0),
    )
    assert abs((found.cl - stored.cl) / stored.cl_sigma).max() < 0.15 and found.r_lo95 < 0.05 < found.r_hi95

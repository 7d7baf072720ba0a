"""From files made with healpy and pysm3 alone to C_ell and r."""

import gzip
import html
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import astropy.units as u
import healpy as hp
import numpy as np
import pysm3
import pytest
from outside_sky import OutsideSky, write

from hpcsim.api import UserError, open_model, open_run
from hpcsim.engine.files import shipped
from hpcsim.engine.report.calibration import coverage_check, for_model
from hpcsim.engine.training.model import read_model
from hpcsim.studies import new_run


@pytest.fixture(scope="module")
def run(quick):
    return open_run(quick)


@pytest.fixture(scope="module")
def outside(data, echo):
    channels = np.column_stack([echo.frequency_ghz, echo.fwhm_arcmin, echo.depth_uk_arcmin])
    return OutsideSky(channels, ["d4", "s3", "a2"], 0.005, nside=256, pixwin=data / "pixwin", lmax=300)


@pytest.fixture(scope="module")
def drawn(outside):
    return outside.draw(np.random.default_rng(0))


@pytest.fixture(scope="module")
def found(run, echo, drawn):
    return run.apply(dict(zip(echo.labels, drawn[0], strict=True)), unit="uK_CMB")


def test_an_outside_sky_gives_its_spectrum_and_r(found, drawn):
    truth = drawn[1][2:48]
    assert 0.45 < np.mean((found.cl_lo68 <= truth) & (truth <= found.cl_hi68)) < 0.9
    assert np.corrcoef(found.cl_ilc[15:], truth[15:])[0, 1] > 0.3
    assert found.r_lo95 < 0.005 < found.r_hi95 < 0.02


def test_every_convention_gives_the_same_result(hpcsim, quick, echo, drawn, found, tmp_path):
    files = []
    for channel, (ghz, stokes) in enumerate(zip(echo.frequency_ghz, drawn[0], strict=True)):
        intensity = (1 * u.uK).to(u.MJy / u.sr, u.thermodynamic_temperature(ghz * u.GHz, 2.7255 * u.K))
        factor, options = [
            (1, {"nest": True}),
            (np.array([[1], [-1]]), {"POLCCONV": "IAU"}),
            (1e-6, {"unit": "K_CMB"}),
            (intensity.to_value(u.uK, u.brightness_temperature(ghz * u.GHz)), {"unit": "uK_RJ"}),
            (intensity.value, {"unit": "MJy/sr"}),
        ][channel % 5]
        files.append(write(tmp_path / f"<b>{channel}.fits", stokes * factor, ghz, **options))
    files[3].write_bytes(gzip.compress(files[3].read_bytes(), 1))
    files[3] = files[3].rename(tmp_path / "3.fits.gz")
    hpcsim("apply", quick, *files[::-1], "--out", tmp_path / "result")
    result = json.loads((tmp_path / "result/result.json").read_text())
    assert result["ell"] == list(range(2, 48))
    for name in ("cl", "cl_lo68", "cl_hi68"):
        np.testing.assert_allclose(result[name], found[name], rtol=1e-3, atol=1e-8)
    assert result["r"] == pytest.approx({name: float(found[f"r_{name}"]) for name in result["r"]}, rel=1e-3)
    np.testing.assert_allclose(hp.read_map(tmp_path / "result/cleaned_b.fits"), found.cleaned_b, atol=1e-4)
    assert "<b>" not in (tmp_path / "result/index.html").read_text()


@pytest.mark.parametrize("fault", ["too large", "swapped", "noisy", "degraded"])
def test_a_faulty_sky_gets_no_r(run, echo, outside, drawn, fault):
    maps, rng = dict(zip(echo.labels, drawn[0], strict=True)), np.random.default_rng(1)
    if fault == "too large":
        maps["95"], message = 1000 * maps["95"], "channel 95"
    elif fault == "swapped":
        maps["130"], maps["145"], message = maps["145"], maps["130"], r"maps\['1(30|45)'\]"
    elif fault == "noisy":
        extra = (outside.noise(rng, np.sqrt(8) * depth) for depth in echo.depth_uk_arcmin)
        maps, message = {label: sky + next(extra) for label, sky in maps.items()}, "noise power"
    else:
        maps, message = {label: hp.ud_grade(sky, 64) for label, sky in maps.items()}, "E modes alias into B"
    with pytest.raises(UserError, match=message):
        run.apply(maps, unit="uK_CMB")


@pytest.fixture(scope="module")
def coarse(data, echo):
    """Band-limited skies with r = 0, which are quick to analyse."""
    channels = np.column_stack([echo.frequency_ghz, echo.fwhm_arcmin, echo.depth_uk_arcmin])
    sky = OutsideSky(channels, ["d1", "s1", "a2"], 0, nside=64, pixwin=data / "pixwin", lmax=64)
    return sky.draw(np.random.default_rng(0))[0]


def applied(run, maps, **stated):
    labels = run.reduced().channel.values
    return run.apply(dict(zip(labels, maps, strict=True)), unit="uK_CMB", band_limit=64, **stated)


def turned(maps, degrees):
    cosine, sine = np.cos(np.radians(2 * degrees)), np.sin(np.radians(2 * degrees))
    return np.array([[cosine, sine], [-sine, cosine]]) @ maps


def smoothed(maps, degrees):
    return np.array([hp.smoothing([0 * q, q, u], np.radians(degrees), lmax=64)[1:] for q, u in maps])


def about_the_sky(found):
    """The quick job's short training fails a test of its own, which every result says first."""
    return [text for text in found.cautions if not text.startswith("The model's own tests")]


def in_frame(maps, frame):
    rotator = hp.Rotator(coord=["G", frame])
    alm = (hp.map2alm([0 * q, q, u], lmax=64, iter=5) for q, u in maps)
    return np.array([hp.alm2map([rotator.rotate_alm(part) for part in one], 64)[1:] for one in alm])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda maps: maps * [[1], [-1]], "the sign of U"),
        (lambda maps: maps[:, ::-1], "Q and U swapped"),
        (lambda maps: turned(maps, 45), r"off by 4[45] degrees.* swapped and one with the wrong sign"),
        (lambda maps: turned(maps, 5), r"off by (4\.[6-9]|5|5\.[1-4]) degrees"),
        (lambda maps: np.array([hp.reorder(one, r2n=True) for one in maps]), "pixel order"),
        (lambda maps: smoothed(maps, 2), r"and 0\.[67]\d times at 40 to 47.* undeclared beam"),
        (lambda maps: 0.8 * maps, r"0\.[5-7]\d times the CMB's.* a unit or a gain"),
        (lambda maps: in_frame(maps, "C"), "in equatorial coordinates"),
        (lambda maps: [*maps[:-1], *in_frame(maps[-1:], "E")], r"maps\['850'\] .* in ecliptic coordinates"),
        (lambda maps: [*maps[:9], maps[9] * [[1], [-1]], *maps[10:]], "channels? 165"),
        (lambda maps: maps * (hp.pix2vec(64, np.arange(12 * 64**2))[2] < 0.966), "unobserved sky"),
    ],
)
def test_what_no_header_says_is_found_in_the_data(run, coarse, spoil, message):
    with pytest.raises(UserError, match=message):
        applied(run, spoil(coarse))


def test_stated_conventions_are_used_and_unstated_ones_are_listed(run, coarse):
    plain = applied(run, coarse)
    stated = applied(run, in_frame(coarse, "C") * [[1], [-1]], polcconv="IAU", coordsys="equatorial")
    assert not plain.detected and not about_the_sky(plain)
    assert float(stated.r_upper95) == pytest.approx(float(plain.r_upper95), rel=0.02)
    for word in ("COSMO", "Galactic"):
        assert word in " ".join(plain.assumptions) and word not in " ".join(stated.assumptions)


def test_the_frame_is_told_from_one_that_is_12_degrees_off(run, coarse):
    with pytest.raises(UserError, match=r"taken as ecliptic.* in equatorial coordinates"):
        applied(run, in_frame(coarse, "C"), coordsys="E")


def test_the_e_modes_are_cambs(found, outside):
    ell = np.arange(48)
    modes = (2 * ell + 1) * (
        (found.e_ell_min.values[:, None] <= ell) & (ell <= found.e_ell_max.values[:, None])
    )
    np.testing.assert_allclose(
        found.ee_theory, modes @ outside.spectra[1, :48] / modes.sum(axis=1), rtol=0.03
    )
    assert (abs(found.ee - found.ee_theory) < 3 * found.ee_sigma).all() and found.e_p_value > 0.01
    assert (abs(found.eb) < 3 * found.eb_sigma).all() and (found.ee_sigma < 0.25 * found.ee_theory).all()
    assert found.hpcsim.page.result["e_modes"]["ee"] == found.ee.values.tolist()


def test_a_spectrum_that_the_theory_does_not_fit_gives_no_detection(run, coarse):
    rng, ell = np.random.default_rng(0), hp.Alm.getlm(64)[0]
    b = rng.standard_normal(len(ell)) * (ell <= 4) * (ell >= 2) * (1 + 0j)
    found = applied(run, coarse + hp.alm2map_spin([0 * b, b], 64, 2, 64))
    assert (
        found.posterior.values.argmax() == found.sizes["r"] - 1
        and found.p_value < 1e-3
        and not found.detected
    )
    assert "No detection is claimed" in found.hpcsim.page.headline


def test_arrays_may_carry_their_unit_and_a_missing_one_is_named(run, coarse, echo):
    maps = dict(zip(echo.labels, (coarse * pysm3.units.uK_CMB).to(pysm3.units.K_CMB), strict=True))
    np.testing.assert_allclose(
        run.apply(maps, band_limit=64).cl, applied(run, coarse).cl, rtol=1e-3, atol=1e-9
    )
    with pytest.raises(UserError, match="has the unit 'K_CMB', but 'uK_CMB' is stated"):
        run.apply(maps, unit="uK_CMB", band_limit=64)
    del maps["145"]
    with pytest.raises(UserError, match=r"no map is given for the channels 145\."):
        run.apply(maps, band_limit=64)


def test_files_may_come_from_a_generator_and_a_path_may_start_at_home(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    run.export("~/maps", 1)
    found = run.apply_files(tmp_path.glob("maps/*.fits"))
    assert found.hpcsim.save("~/result") == tmp_path / "result/index.html" and not Path("~").exists()


def test_a_model_carries_its_tests_and_one_that_misses_grossly_claims_no_detection(run, tmp_path):
    model, files = (
        read_model(run.folder / "models/robust.safetensors"),
        run.export(tmp_path, 0, group="evaluation"),
    )
    assert model.tests.summary in html.unescape((run.folder / "report/index.html").read_text())
    found = {}
    for share in (0.95, 0.8, 0.5):
        tests = for_model([coverage_check("r", 0.95, {"sky": np.arange(100) < 100 * share})])
        (tmp_path / "model").write_bytes(replace(model, tests=tests).encode())
        found[share] = result = open_model(tmp_path / "model").apply_files(files)
        page = result.hpcsim.page
        assert page.result["calibration"]["outcomes"][0]["worst case"].startswith(f"sky: {share:.1%}")
        assert tests.summary in (result.assumptions[-1] if share == 0.95 else result.cautions[0])
        assert page.headline.startswith("This model has not passed") == (share < 0.95)
    assert [bool(one.detected) for one in found.values()] == [True, True, False]


def test_a_small_common_angle_is_fitted_and_removed(run, coarse):
    plain, found = applied(run, coarse), applied(run, turned(coarse, 2.5))
    assert abs(float(found.angle_deg - plain.angle_deg)) == pytest.approx(2.5, abs=0.2)
    assert abs(plain.angle_deg) < 3 * plain.angle_sigma_deg < 0.6
    turn = np.radians(4 * float(found.angle_deg - plain.angle_deg))
    assert float(((found.eb - plain.eb) / plain.ee).mean()) == pytest.approx(np.sin(turn) / 2, rel=0.1)
    assert "fitted and removed" in about_the_sky(found)[0] and not found.detected
    assert float(found.lensing_median) == pytest.approx(float(plain.lensing_median), abs=0.1)


def test_dust_that_decorrelates_gets_a_result_with_a_caution(run, data, echo):
    np.random.seed(0)  # noqa: NPY002 (d6 draws from the global generator)
    channels = np.column_stack([echo.frequency_ghz, echo.fwhm_arcmin, echo.depth_uk_arcmin])
    sky = OutsideSky(channels, ["d6", "s1", "a2"], 0, nside=64, pixwin=data / "pixwin", lmax=64)
    found = applied(run, sky.draw(np.random.default_rng(0))[0])
    assert abs(found.r_unbounded) < 2 * found.r_unbounded_sigma and found.r_upper95 < 0.01
    assert "rougher than any in training" in about_the_sky(found)[0]


def test_every_caution_and_assumption_reaches_each_output(hpcsim, tiny, tmp_path):
    run = open_run(tiny)
    files = run.export(tmp_path / "maps", 1)
    terminal = hpcsim("apply", tiny, *files, "--r-max", 0.005, "--out", tmp_path / "result").stdout
    result = json.loads((tmp_path / "result/result.json").read_text())
    page, found = (
        html.unescape((tmp_path / "result/index.html").read_text()),
        run.apply_files(files, r_max=0.005),
    )
    assert found.posterior[-1] > 0.02 * found.posterior.max() and "where the prior ends" in " ".join(
        result["cautions"]
    )
    assert (result["cautions"], result["assumptions"]) == (found.cautions, found.assumptions)
    assert all(text in terminal and text in page for text in result["cautions"] + result["assumptions"])


def test_a_column_that_the_simulations_cannot_model_must_be_acknowledged(tmp_path):
    header, *rows = (shipped("bmode") / "missions/echo.csv").read_text().splitlines()[1:]
    (tmp_path / "mine.csv").write_text("\n".join([f"{header},efficiency", *(f"{row},30" for row in rows)]))
    sets = [f"instrument.file={tmp_path / 'mine.csv'}"]
    with pytest.raises(UserError, match="'efficiency', which the simulations cannot model"):
        new_run("bmode-quick", tmp_path / "run", sets).adopt(redo=False)
    new_run("bmode-quick", tmp_path / "run", [*sets, "instrument.ignore=[efficiency]"]).adopt(redo=False)


def test_an_exported_sky_is_reduced_as_it_was_in_the_run(hpcsim, quick, run, tmp_path):
    hpcsim("export", quick, "--group", "evaluation", "--realization", 113, "--out", tmp_path / "maps")
    files = sorted(tmp_path.glob("maps/*.fits"))
    stored = run.reduced("evaluation").isel(realization=113, model=0)
    np.testing.assert_allclose(run.apply_files(files).cl_ilc, stored.cl_ilc, rtol=0.005)
    assert dict(hp.read_map(files[0], h=True)[1])["TRUE_R"] == stored.r == 0.005

    out = tmp_path / "result"
    hpcsim("apply", quick, *files, "--out", out)
    assert "Add --redo" in hpcsim("apply", quick, *files[1:], "--out", out, check=False).stderr
    assert "no map is given" in hpcsim("apply", quick, *files[1:], "--out", out, "--redo", check=False).stderr
    assert (out / "result.json").exists()  # a refusal discards nothing
    assert "no hpcsim result" in hpcsim("apply", quick, *files, "--out", quick, "--redo", check=False).stderr


def test_copies_of_one_map_are_refused(run, echo):
    stokes = np.random.default_rng(0).standard_normal((2, 12 * 32**2))
    with pytest.raises(UserError, match="No r is given"):
        run.apply(dict.fromkeys(echo.labels, stokes), unit="uK_CMB", band_limit=47)


def test_a_call_with_the_wrong_kind_of_argument_is_refused(run):
    with pytest.raises(UserError, match="dict by channel label"):
        run.apply(np.ones((20, 2, 12)), unit="uK_CMB")
    with pytest.raises(UserError, match="list of files"):
        run.apply_files("maps.fits")


def test_a_run_without_robust_is_not_applied(unbroken):
    with pytest.raises(UserError, match="no estimator robust"):
        open_run(unbroken).apply_files([])


def test_the_examples_of_the_docs_run(quick, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/bmode-quick").symlink_to(quick)
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs/python.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["result"].r_lo95 < 0.01 < names["result"].r_hi95
    np.testing.assert_allclose(names["result"].cl, names["from_arrays"].cl, rtol=1e-6)
    assert any(np.array_equal(line.get_ydata(), names["result"].cl) for line in names["figure"].axes[0].lines)
    assert float(names["fit"].residual_rms_mK) < 20 and (tmp_path / "fit/result.json").exists()


def test_band_powers_have_the_same_bytes_in_every_process():
    """A repeat of a killed apply compares its files with those that are there."""
    code = (
        "import sys, numpy as np; from hpcsim.bmode.io.bandpowers import encode_sacc;"
        "sys.stdout.buffer.write(encode_sacc(np.arange(2, 5), np.ones(3), np.eye(3), np.eye(3)))"
    )
    found = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "123"
    }
    assert len(found) == 1

import shutil

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from kills import JOB

from hpcsim.bmode.emission import ame_spectrum, dust_spectrum
from hpcsim.bmode.galaxy import random_galaxy
from hpcsim.bmode.harmonics import cross_spectra, from_complex
from hpcsim.bmode.instrument import Instrument, mission
from hpcsim.bmode.pysm import pysm_sky


def direct_pysm(presets, ghz, weights=None):
    import pysm3
    import pysm3.units as u

    emission = pysm3.Sky(nside=64, preset_strings=presets).get_emission(ghz * u.GHz, weights)
    maps = (emission * pysm3.bandpass_unit_conversion(ghz * u.GHz, weights, u.uK_CMB)).value
    return from_complex(hp.map2alm(maps.astype(float), lmax=47)[2], 47)


def one_channel(ghz, bandwidth=0.0):
    return Instrument(("only",), *np.array([[ghz], [10.0], [1.0], [bandwidth]]))


@pytest.mark.usefixtures("data")
class TestPySM:
    def test_a_preset_is_pysm3_through_healpy(self, echo):
        alm, checksums = pysm_sky("d1s1a2", echo, 47, nside=64, seed=0)
        for channel in (0, 8):
            expected = direct_pysm(["d1", "s1", "a2"], echo.frequency_ghz[channel])
            np.testing.assert_allclose(alm[0, channel], expected, atol=1e-4 * expected.std())
        assert len(checksums["pysm_2/dust_q_new.fits"]) == 64

    def test_a_band_is_pysm3s_top_hat(self):
        expected = direct_pysm(["d1"], np.linspace(280, 380, 101), np.ones(101))
        alm = pysm_sky("d1", one_channel(330, 100), 47, nside=64, seed=0)[0][0, 0]
        np.testing.assert_allclose(alm, expected, atol=1e-3 * expected.std())

    def test_545_ghz_is_scaled_like_its_neighbours(self):
        at, beside = (pysm_sky("d1", one_channel(ghz), 47, nside=64, seed=0)[0] for ghz in (545, 545.01))
        assert at.std() / beside.std() == pytest.approx(1, abs=0.001)

    def test_d6_follows_the_seed_and_differs_between_draws(self, tmp_path, monkeypatch):
        skies = []
        for attempt, seed in enumerate((1, 1, 2)):
            monkeypatch.setenv("HPCSIM_CACHE", str(tmp_path / str(attempt)))
            skies.append(pysm_sky("d6", one_channel(100), 47, nside=64, seed=seed, draws=2)[0])
        np.testing.assert_array_equal(skies[0], skies[1])
        assert not np.allclose(skies[0], skies[2]) and not np.allclose(*skies[0])

    def test_the_ilc_has_its_reference_bias(self, hpcsim, tmp_path):
        sets = ["simulation.storage=seeds", "simulation.realizations=150", "evaluation.realizations=2000"]
        sets += ["evaluation.r=[0.01, 0.0]", "evaluation.foregrounds=[d1s1a2, d4s3a2]"]
        for stage in ("simulate", "reduce"):
            hpcsim(stage, "bmode-paper", "--out", tmp_path, *(word for s in sets for word in ("--set", s)))
        found = xr.open_zarr(tmp_path / "reduced.zarr", group="evaluation").sel(ell=[2, 10, 20, 47]).load()
        for model, r, expected in [
            ("d1s1a2", 0.01, [0.75, 2.43, 2.45, 2.41]),
            ("d1s1a2", 0.0, [6.29, 3.41, 3.24, 2.94]),
            ("d4s3a2", 0.01, [0.70, 1.49, 1.51, 1.52]),
        ]:
            mean = found.sel(model=model).isel(realization=found.r == r).mean("realization")
            assert (abs(mean.cl_ilc / mean.cl_true / expected - 1) < [0.1, 0.04, 0.04, 0.04]).all()


def test_changed_templates_are_never_mixed_with_the_old(hpcsim, data, tmp_path):
    templates, run = (
        shutil.copytree(data / "pysm", tmp_path / "pysm", copy_function=shutil.copyfile),
        tmp_path / "run",
    )
    command = ["simulate", JOB, "--out", run, "--ranks", 1, "--set", "simulation.storage=seeds"]
    command += ["--set", "evaluation.foregrounds=[s1]"]
    env, training = {"PYSM_LOCAL_DATA": str(templates)}, run / "sims.zarr/train/r/c.0"
    hpcsim(*command, env=env)
    before, written = xr.open_zarr(run / "sims.zarr", group="evaluation").load(), training.stat().st_mtime_ns
    assert "already done" in hpcsim(*command, env={"PYSM_LOCAL_DATA": str(tmp_path / "none")}).stdout

    for name in ("synch_q_new.fits", "synch_u_new.fits"):
        file = templates / "pysm_2" / name
        hp.write_map(file, 2 * hp.read_map(file), overwrite=True)
    assert "This affects sims.zarr/evaluation." in hpcsim(*command, env=env, check=False).stderr
    (run / "sims.zarr/evaluation/foreground_alm/c.0.0.0").unlink()
    assert "synch_q_new.fits differs" in hpcsim("verify", run, env=env, check=False).stderr
    hpcsim(*command, "--redo", env=env)
    after = xr.open_zarr(run / "sims.zarr", group="evaluation")
    np.testing.assert_allclose(after.foreground_alm, 2 * before.foreground_alm, rtol=1e-6)
    assert training.stat().st_mtime_ns == written


def test_missing_templates_stop_the_job(hpcsim, tmp_path):
    options = [
        "--out",
        tmp_path / "run",
        "--set",
        "simulation.realizations=150",
        "--set",
        "evaluation.realizations=5",
    ]
    done = hpcsim(
        "run", "bmode-paper", *options, env={"PYSM_LOCAL_DATA": str(tmp_path / "none")}, check=False
    )
    assert done.returncode == 1 and "PYSM_LOCAL_DATA" in done.stderr
    assert not (tmp_path / "run/sims.zarr").exists()


def test_dust_is_astropys_black_body_times_a_power_law():
    import astropy.units as u
    from astropy.modeling.models import BlackBody

    low, high = BlackBody(17 * u.K)([100, 353] * u.GHz)
    assert dust_spectrum(100, 1.7, 17) == pytest.approx(float(low / high) * (100 / 353) ** (1.7 - 2))


def test_ame_peaks_in_intensity_where_it_should():
    ghz = np.arange(10, 60, 0.1)
    assert ghz[np.argmax([f**2 * ame_spectrum(f, np.log(27), 0.4) for f in ghz])] == pytest.approx(27)


def test_random_galaxies_are_red_decorrelated_and_of_many_amplitudes(echo):
    rng = np.random.default_rng(0)
    spectra = np.array([cross_spectra(random_galaxy(rng, echo, 47)) for _ in range(30)])
    dust, (low, high) = spectra[:, :, 13, 13], (11, 13)  # 220 and 340 GHz
    slope = np.polyfit(np.log(np.arange(10, 48)), np.log(dust[:, 8:].T), 1)[0]
    assert -3 < np.median(slope) < -1.8 and dust.sum(axis=1).max() > 4 * dust.sum(axis=1).min()
    band = spectra[:, 30:].sum(axis=1)
    decorrelation = 1 - band[:, low, high] / np.sqrt(band[:, low, low] * band[:, high, high])
    assert decorrelation.min() > 0 and np.median(decorrelation) < 0.009 and decorrelation.max() > 0.003


def test_a_repeated_frequency_sees_the_same_galaxy():
    litebird = mission("litebird").without_bands()
    first, second = random_galaxy(np.random.default_rng(0), litebird, 20)[litebird.frequency_ghz == 68]
    np.testing.assert_array_equal(first, second)

import json
import shutil
import subprocess
import sys
import tracemalloc

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from kills import JOB

from hpcsim.bmode.emission import ame_spectrum, dust_spectrum
from hpcsim.bmode.galaxy import random_galaxy
from hpcsim.bmode.harmonics import cross_spectra, from_complex
from hpcsim.bmode.instrument import Instrument, mission
from hpcsim.bmode.sky.pysm import pysm_sky
from hpcsim.engine.streams import stream


def pysm_b(*arguments, **options):
    modes, sources = pysm_sky(*arguments, **options)
    return modes.b, sources


def direct_pysm(presets, ghz, weights=None, nside=64):
    import pysm3
    import pysm3.units as u

    emission = pysm3.Sky(nside=nside, preset_strings=presets).get_emission(ghz * u.GHz, weights)
    maps = (emission * pysm3.bandpass_unit_conversion(ghz * u.GHz, weights, u.uK_CMB)).value
    return from_complex(hp.map2alm(maps.astype(float), lmax=47)[2], 47)


def one_channel(ghz, bandwidth=0.0):
    return Instrument.from_rows({"only": [ghz, 10.0, 1.0, bandwidth]})


def channels(ghz, bandwidths=0.0):
    return Instrument(
        tuple(map(str, range(len(ghz)))), *np.array(np.broadcast_arrays(ghz, 10, 1.0, bandwidths, 0, 0))
    )


def amplitude(alm, template):
    return alm @ template / (template @ template)


@pytest.fixture
def write_template(tmp_path, monkeypatch):
    """Write smooth random maps under a name that pysm3 asks for, into a PYSM_LOCAL_DATA of the test's own."""
    monkeypatch.setenv("PYSM_LOCAL_DATA", str(tmp_path / "templates"))
    rng = np.random.default_rng(0)

    def write(name, nside, columns=1, unit=""):
        path = tmp_path / "templates" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        alm = rng.standard_normal((columns, hp.Alm.getsize(40), 2)) @ [1, 1j]
        maps = [2 + hp.alm2map(row, nside) / 50 for row in alm]
        hp.write_map(path, maps, dtype=np.float32, column_units=unit)

    return write


@pytest.mark.parametrize("name", ["co1", "co2", "co3"])
def test_co_lines_fall_in_the_bands_that_hold_them(write_template, name):
    for file in ("HFI_CompMap_CO-Type1_512_R2.00_ring.fits", "mcmoleCO_HGL_512.fits"):
        write_template(f"co/{file}", 64, columns=3)
    for file in ("psimap_dust90_512.fits", "gmap_dust90_512.fits"):
        write_template(f"co/{file}", 64)
    bands = [(119.0, 36.0), (166.0, 50.0), (290.0, 140.0)]  # with one line, none and two
    alm, sources = pysm_b(name, channels(*np.transpose(bands)), 47, nside=64, seed=0)
    for found, (ghz, width) in zip(alm[0], bands, strict=True):
        expected = direct_pysm([name], np.linspace(ghz - width / 2, ghz + width / 2, 300), np.ones(300))
        np.testing.assert_allclose(found, expected, atol=1e-3 * expected.std())
    is_polarized = name != "co1"
    assert alm[0].any(axis=1).tolist() == [is_polarized, False, is_polarized]
    assert (f"the band integration of {name}" in sources) == is_polarized
    assert not any(source.startswith("/") for source in sources)


@pytest.mark.parametrize(("stored", "expected"), [(128, 128), (1024, 512)])
def test_pysm_2_models_run_at_512_or_their_templates_nside(write_template, stored, expected):
    for stokes in "tqu":
        write_template(f"pysm_2/synch_{stokes}_new.fits", stored)
    alm, sources = pysm_b("s0", one_channel(30), 47, nside=None, seed=0)
    assert sources["the nside of s0"] == str(expected)
    truth = direct_pysm(["s0"], 30.0, nside=expected)
    np.testing.assert_allclose(alm[0, 0], truth, atol=1e-4 * truth.std())


def test_each_component_has_its_own_nside(write_template):
    write_template("synch/synch_template_nside2048_2023.02.25.fits", 1024, columns=3, unit="uK_RJ")
    write_template("pysm_2/ff_t_new.fits", 64)
    sources = pysm_b("s4f1", one_channel(30), 20, nside=None, seed=0)[1]
    assert (sources["the nside of s4"], sources["the nside of f1"]) == ("1024", "64")


def test_a_job_leaves_the_nside_to_pysm(write_template, hpcsim, tmp_path):
    for stokes in "tqu":
        write_template(f"pysm_2/synch_{stokes}_new.fits", 128)
    options = ["--ranks", 1, "--set", "simulation.storage=seeds", "--set", "evaluation.foregrounds=[s0]"]
    hpcsim("simulate", JOB, "--out", tmp_path / "run", *options)
    inputs = json.loads((tmp_path / "run/provenance.json").read_text())["inputs"]
    assert inputs["evaluation"]["the nside of s0"] == "128"


def test_the_memory_is_estimated_without_pysm3_or_its_templates(tmp_path, monkeypatch):
    monkeypatch.setenv("PYSM_LOCAL_DATA", str(tmp_path))
    program = (
        "import sys; from hpcsim.bmode.sky.pysm import peak_bytes as peak;"
        "assert peak('d1s1', 64) < peak('d1s1', None) == peak('d1s1', 512) < 2e9;"
        "assert peak('d1s5', None) == peak('s5', 2048) > 12 * 2048**2 * 3 * (4 + 8);"
        "assert 'pysm3' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.usefixtures("data")
class TestPySM:
    def test_a_preset_is_pysm3_through_healpy(self, echo):
        alm, checksums = pysm_b("d1s1a2", echo, 47, nside=64, seed=0)
        for channel in (0, 8):
            expected = direct_pysm(["d1", "s1", "a2"], echo.frequency_ghz[channel])
            np.testing.assert_allclose(alm[0, channel], expected, atol=1e-4 * expected.std())
        assert len(checksums["pysm_2/dust_q_new.fits"]) == 64

    def test_a_band_is_pysm3s_top_hat(self):
        expected = direct_pysm(["d1"], np.linspace(280, 380, 101), np.ones(101))
        alm = pysm_b("d1", one_channel(330, 100), 47, nside=64, seed=0)[0][0, 0]
        np.testing.assert_allclose(alm, expected, atol=1e-3 * expected.std())

    def test_545_ghz_is_scaled_like_its_neighbours(self):
        at, beside = (pysm_b("d1", one_channel(ghz), 47, nside=64, seed=0)[0] for ghz in (545, 545.01))
        assert at.std() / beside.std() == pytest.approx(1, abs=0.001)

    def test_d6_follows_the_seed_and_differs_between_draws(self, tmp_path, monkeypatch):
        skies = []
        for attempt, seed in enumerate((1, 1, 2)):
            monkeypatch.setenv("HPCSIM_CACHE", str(tmp_path / str(attempt)))
            skies.append(pysm_b("d6", one_channel(100), 47, nside=64, seed=seed, draws=2)[0])
        np.testing.assert_array_equal(skies[0], skies[1])
        assert not np.allclose(skies[0], skies[2]) and not np.allclose(*skies[0])

    def test_d6_at_single_frequencies_is_pysm3s_own_draw(self):
        alm, sources = pysm_b("d6", channels([100, 100, 220]), 47, nside=64, seed=3, draws=2)
        for draw in range(2):
            np.random.seed(stream(3, "pysm", "d6", draw).integers(2**32))  # noqa: NPY002
            first, second = (direct_pysm(["d6"], ghz) for ghz in (100.0, 220.0))
            np.testing.assert_allclose(alm[draw], [first, first, second], atol=1e-4 * first.std())
        assert all(source.endswith(".fits") for source in sources)

    def test_d6_in_a_band_has_pysm3s_decorrelation(self):
        import pysm3
        import pysm3.units as u

        band = np.linspace(170, 230, 8) * u.GHz
        d1, d6 = (pysm3.Sky(nside=1, preset_strings=[name]) for name in ("d1", "d6"))
        plain = d1.get_emission(band)[1].value
        np.random.seed(0)  # noqa: NPY002
        expected = [amplitude(d6.get_emission(band)[1].value, plain) for _ in range(300)]
        alm, sources = pysm_b("d6", one_channel(200, 60), 16, nside=64, seed=0, draws=300)
        found = amplitude(alm[:, 0], pysm_b("d1", one_channel(200, 60), 16, nside=64, seed=0)[0][0, 0])
        assert np.std(found) == pytest.approx(np.std(expected), rel=0.15)
        assert np.mean(found) == pytest.approx(np.mean(expected), abs=0.03)
        assert "the band integration of d6" in sources

    @pytest.mark.parametrize(("bandwidth", "tolerance"), [(0, 1e-9), (100, 0.02)])
    def test_d6_is_d1_at_353_ghz(self, bandwidth, tolerance):
        d1, d6 = (pysm_b(name, one_channel(353, bandwidth), 20, nside=64, seed=0)[0] for name in ("d1", "d6"))
        assert np.std(d6 - d1) < tolerance * np.std(d1)

    def test_coarse_templates_are_used_at_their_own_nside(self):
        (fixed, before), (native, after) = (
            pysm_b("d1s1a2", one_channel(100, 20), 47, nside=nside, seed=0) for nside in (64, None)
        )
        np.testing.assert_array_equal(native, fixed)
        assert after == before | {f"the nside of {name}": "64" for name in ("d1", "s1", "a2")}

    @pytest.mark.parametrize("name", ["s1", "d6"])
    def test_memory_does_not_grow_with_the_channels(self, name):
        def peak(count):
            tracemalloc.start()
            try:
                pysm_b(name, channels(30.0 + 20 * np.arange(count), 10), 16, nside=128, seed=0)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

        pysm_b(name, one_channel(30), 16, nside=64, seed=0)  # so that numba has compiled
        assert peak(4) < 1.2 * peak(1)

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

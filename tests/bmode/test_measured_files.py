"""Bands, beams and hit maps: what they mean, and that stored runs keep the meaning that they were made with."""

import json
import tarfile
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from scipy.integrate import quad

from hpcsim.bmode.emission import cmb_spectrum, dust_spectrum
from hpcsim.bmode.instrument import read_instrument
from hpcsim.bmode.io.survey import read_hits
from hpcsim.engine.errors import UserError
from hpcsim.studies import existing_run, new_run

CORNERS = [(84.99, 0), (85, 1), (115, 1), (115.01, 0)]
ELL = np.arange(300)
HITS = 1 + 3 * hp.pix2vec(16, np.arange(3072))[2] ** 2  # the pole has four times the equator's


def table(folder, *, band=None, beam=None, header="", ghz=100, fwhm=30):
    names = []
    for name, rows in {"band": band, "beam": beam}.items():
        names.append("" if rows is None else f"{name}.txt")
        if rows is not None:
            np.savetxt(folder / names[-1], rows, header=header)
    (path := folder / "t.csv").write_text(
        "channel,frequency_ghz,fwhm_arcmin,depth_p_uk_arcmin,bandpass_file,beam_file\n"
        f"a,10,30,9,,\nb,{ghz},{fwhm},3,{','.join(names)}\nc,500,5,5,,\n"
    )
    return path


def top_hat_dust():
    dust, cmb = (
        quad(lambda ghz, law=law: ghz**2 * law(ghz), 85, 115)[0] for law in (dust_spectrum, cmb_spectrum)
    )
    return dust / cmb


def gaussian(fwhm_arcmin):
    return hp.gauss_beam(np.radians(fwhm_arcmin / 60), ELL[-1])


@pytest.mark.parametrize(
    "band",
    [CORNERS, CORNERS[1:3], [(85, 0), (85, 1), (115, 1), (115, 0)], [(200, 0), (115, 0), (115, 1), (85, 1)]],
)
def test_a_band_is_linear_between_its_samples(tmp_path, band):
    found = read_instrument(table(tmp_path, band=band)).observe(dust_spectrum, 1)
    assert found == pytest.approx(top_hat_dust(), rel=1e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("noise", [np.asarray, abs])
def test_tails_of_noise_are_refused_and_the_range_that_is_named_is_right(tmp_path, seed, noise):
    ghz = np.arange(20.5, 1000)
    band = np.c_[ghz, (abs(ghz - 100) < 15) + noise(np.random.default_rng(seed).normal(0, 0.003, len(ghz)))]
    with pytest.raises(UserError, match=r"noise outside 68\.\d+ to 143"):
        read_instrument(table(tmp_path, band=band))
    found = read_instrument(table(tmp_path, band=band[(ghz > 68) & (ghz < 143)])).observe(dust_spectrum, 1)
    assert found == pytest.approx(top_hat_dust(), rel=0.005)


def test_a_smooth_leak_is_part_of_the_band(tmp_path):
    band = [*CORNERS, (280, 0), (300, 0.01), (320, 0)]
    assert read_instrument(table(tmp_path, band=band)).observe(dust_spectrum, 1) > 1.1 * top_hat_dust()


def test_published_bands_and_beams_are_taken_as_they_are(data, tmp_path):
    for path in (data / "bandpasses").glob("*.txt"):
        band, ghz = np.loadtxt(path), int(path.stem.rpartition("_")[2].lstrip("PW"))
        found = read_instrument(table(tmp_path, band=band, ghz=ghz)).measured("band", 1)
        np.testing.assert_array_equal(found.T, band[band[:, 0] > 0], err_msg=path.name)
    for ghz, fwhm in {100: 9.66, 143: 7.22}.items():
        beam = np.loadtxt(data / f"beams/beam_likelihood_{ghz}hm1x{ghz}hm2.dat")
        found = read_instrument(table(tmp_path, beam=beam, fwhm=fwhm)).measured("beam", 1)
        np.testing.assert_allclose(found[2:], beam[2:, 1], atol=1e-12)


@pytest.mark.parametrize("name", ["gain [dB]", "S21_dB", "gain(DB)"])
def test_a_band_in_decibels_is_refused_whatever_its_offset(tmp_path, name):
    with pytest.raises(UserError, match="not dB"):
        read_instrument(table(tmp_path, band=[(80, 5), (90, 30), (110, 30), (120, 5)], header=f"GHz {name}"))


@pytest.mark.parametrize(
    "beam", [gaussian(70), gaussian(30) ** 2, gaussian(30)[:129] ** 2, gaussian(15), 0.5 ** ((ELL / 15) ** 2)]
)
def test_a_beam_must_have_its_rows_width(tmp_path, beam):
    with pytest.raises(UserError, match="fwhm_arcmin = 30 gives"):
        read_instrument(table(tmp_path, beam=np.c_[ELL[: len(beam)], beam]))
    found = read_instrument(table(tmp_path, beam=np.c_[ELL, gaussian(33)]))
    assert found.beams(128)[1, -1] == pytest.approx(gaussian(33)[128])


def hit_map(folder, values, name, unit=None):
    hp.write_map(folder / "hits.fits", values, column_names=[name], column_units=unit, overwrite=True)
    return folder / "hits.fits"


def pole_over_equator(path, is_variance=None):
    hits = read_hits(path, None, None, is_variance=is_variance, sky_fraction=None)[1]
    return hits[0] / hits[len(hits) // 2]


@pytest.mark.parametrize(
    ("name", "unit", "power"),
    [
        ("QQ", "K^2", -1),
        ("T", "uK^2", -1),
        ("QQ_COV", "(K_CMB)**2", -1),
        ("NOISE", "uK arcmin", -0.5),
        ("NOISE", "muK-arcmin", -0.5),
        ("ICOV", "uK^-2", 1),
        ("ICOV", "1/K_CMB^2", 1),
        ("COVERAGE", "s", 1),
        ("N_OBS", None, 1),
    ],
)
def test_a_hit_maps_unit_says_what_it_is(tmp_path, name, unit, power):
    assert pole_over_equator(hit_map(tmp_path, HITS**power, name, unit)) == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("name", ["COVERAGE", "ICOV", "QQ", "T", "NOISE"])
def test_a_hit_map_that_says_nothing_needs_the_key(tmp_path, name):
    with pytest.raises(UserError, match=r"noise\.is_variance"):
        pole_over_equator(path := hit_map(tmp_path, HITS, name))
    assert pole_over_equator(path, is_variance=False) == pytest.approx(4, rel=0.01)


def test_a_key_may_not_contradict_the_unit(tmp_path):
    with pytest.raises(UserError, match="which is a variance, but the job says hits"):
        pole_over_equator(hit_map(tmp_path, HITS, "QQ", "K^2"), is_variance=False)


def test_only_hits_fall_towards_a_surveys_edge(data, tmp_path):
    hits = hp.read_map(data / "so_sat/norm_nHits_SA_35FOV.fits")
    path = hit_map(tmp_path, hits, "COVERAGE")
    assert pole_over_equator(path) == pole_over_equator(path, is_variance=False)
    for values, unit in ((np.divide(1, hits, out=0 * hits, where=hits > 0), None), (hits, "K_CMB")):
        with pytest.raises(UserError, match=r"noise\.is_variance"):
            pole_over_equator(hit_map(tmp_path, values, "I", unit))


def forget(folder, name, key):
    """Leave the records as format 2 wrote them."""
    for path in folder.glob("records/*/*/settings.json"):
        record = json.loads(path.read_text())
        assert key in record or name not in str(path)
        path.write_text(json.dumps({own: value for own, value in record.items() if key not in own}))


def test_a_run_made_with_a_bands_bare_samples_keeps_them_and_is_not_carried_on_with_more(tmp_path):
    sets = [f"instrument.file={table(tmp_path, band=CORNERS)}", "training.estimators=[paper]"]
    new_run("bmode-quick", folder := tmp_path / "run", sets).adopt(redo=False)
    assert existing_run(folder).study.observatory.instrument.measured("band", 1).shape[1] > 100
    forget(folder, "sims/train", "interpolated bands")
    stored = existing_run(folder)
    np.testing.assert_array_equal(stored.study.observatory.instrument.measured("band", 1).T, CORNERS)
    assert not any(product.is_stale for product in stored.products.values())
    assert new_run("bmode-quick", folder, sets).products["sims.zarr/train"].is_stale


def test_a_run_made_with_a_variance_taken_for_hits_keeps_its_footprint_and_is_not_carried_on(tmp_path):
    sets = [f"noise.hits={hit_map(tmp_path, 1 / HITS, 'QQ', 'K^2')}", "sky.lmax=24", "sky.nside=16"]
    new_run("bmode-quick", folder := tmp_path / "run", sets).adopt(redo=False)

    def ratio(run):
        hits = run.study.observatory.coverage.footprint.hits[0]
        return hits[0] / hits[len(hits) // 2]

    assert ratio(existing_run(folder)) == pytest.approx(4, rel=0.02)
    forget(folder, "reduced/train", "power from the noise maps to hits")
    assert ratio(stored := existing_run(folder)) == pytest.approx(0.25, rel=0.02)
    assert not any(product.is_stale for product in stored.products.values())
    assert new_run("bmode-quick", folder, sets).products["reduced.zarr/train"].is_stale


def test_a_released_run_with_a_hit_map_is_still_its_jobs(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "frozen/format-2/bmode-cut.tar.xz") as archive:
        archive.extractall(tmp_path)
    folder = tmp_path / "bmode-cut"
    for run in (existing_run(folder), new_run(str(folder / "job.toml"), folder)):
        assert not run.products["reduced.zarr/train"].is_stale

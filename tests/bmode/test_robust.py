"""The blind estimator of the quick job, on skies that it never saw."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import ducc0
import healpy as hp
import numpy as np
import pytest
import sacc
import torch
from cobaya.model import get_model
from cobaya.theory import Theory as CobayaTheory
from response import responses
from scipy.interpolate import CubicSpline
from scipy.special import logsumexp

from hpcsim.api import UserError, open_run
from hpcsim.bmode.galaxy import galaxy_modes
from hpcsim.bmode.harmonics import Modes, count_modes, lmax_of, per_mode, spectrum, to_complex
from hpcsim.bmode.inference.cleaning.cleaner import with_known_noise
from hpcsim.bmode.inference.cleaning.grid import NODES, Grid
from hpcsim.bmode.inference.cleaning.network.neighbourhoods import inverse_cholesky
from hpcsim.bmode.inference.cleaning.separation import Separator
from hpcsim.bmode.inference.robust import Robust
from hpcsim.bmode.inference.spectra.weighted import WeightedSpectrum
from hpcsim.bmode.io.export import channel_files
from hpcsim.bmode.pipeline.apply import MapEstimator
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.sets import VALIDATION
from hpcsim.bmode.sky.survey.coverage import WholeSky
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.engine.files import shipped
from hpcsim.engine.streams import stream
from hpcsim.engine.training.model import read_model
from hpcsim.studies import new_run

pytestmark = pytest.mark.usefixtures("one_core")
ELL, LENSING = np.arange(2, 48), 1.95e-6


@pytest.fixture(scope="module")
def analyst(quick):
    return MapEstimator(read_model(quick / "models/robust.safetensors"))


@pytest.fixture(scope="module")
def galaxy(echo):
    return next(galaxy_modes([stream(0, "synthetic", "galaxy", 1)], echo, 47))


def gaussian(rng, cl, *shape):
    return per_mode(np.sqrt(cl)) * rng.standard_normal(
        (*shape, *np.shape(cl)[:-1], count_modes(np.shape(cl)[-1] + 1))
    )


def observed(rng, echo, galaxy, b, e, noise=1.0):
    """`b` and `e` are the CMB's harmonics (sky, mode), and `noise` a factor on the table's N_ell."""
    return Modes(
        *(
            own + cmb[:, None] + gaussian(rng, noise * echo.noise_spectra(lmax_of(b)), len(b))
            for own, cmb in zip(galaxy, (b, e), strict=True)
        )
    )


def estimates(analyst, sky):
    return list(analyst.robust(analyst.observatory.see(sky), analyst.priors()))


@pytest.mark.parametrize("lmax", [16, 47])
def test_the_grid_transforms_as_ducc_does(lmax):
    grid, alm = Grid(lmax), np.random.default_rng(0).standard_normal((2, count_modes(lmax)))
    maps = grid.synthesize(torch.tensor(alm[0] + 1j * alm[1], dtype=torch.complex64)[None, None])
    shape = {"ntheta": grid.rings, "nphi": 2 * grid.rings}
    q, u = ducc0.sht.synthesis_2d(alm=to_complex(alm), lmax=lmax, spin=2, geometry="GL", **shape)
    np.testing.assert_allclose(maps[0, :, 0], grid.in_patches(q + 1j * u), atol=1e-4)
    np.testing.assert_allclose(grid.analyze(maps, lmax)[0, 0], alm[0] + 1j * alm[1], atol=1e-4)


def test_many_small_matrices_are_whitened_as_lapack_would():
    samples = torch.randn(50, 6, 20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = torch.linalg.cholesky(samples @ samples.mT).inverse()
    torch.testing.assert_close(
        inverse_cholesky((samples @ samples.mT).permute(1, 2, 0)).permute(2, 0, 1), expected
    )


def test_the_weighted_spectrum_is_unbiased_and_knows_its_scatter():
    cl, whole = np.where(ELL < 9, 50, 1 + 4.0 * ((ELL > 19) & (ELL < 24))), WholeSky(Scales(2, 47))
    estimator, weights, found = WeightedSpectrum(whole), np.tile(np.linspace(0.5, 1.5, NODES), (20, 1)), []
    for b in gaussian(np.random.default_rng(0), cl, 20, 20):
        found += estimator(with_known_noise(whole, b, np.zeros((20, 46)), 0)._replace(weights=weights))
    spectra = np.array([sky.high for sky in found])
    assert abs((spectra.mean(axis=0) - cl[11:]) / spectra.std(axis=0)).max() < 4 / np.sqrt(400)
    assert (spectra.var(axis=0) / found[0].high_scatter.diagonal())[15:].mean() == pytest.approx(1, rel=0.1)


def test_undeclared_noise_and_angles_are_measured(echo, galaxy, theory):
    rng = np.random.default_rng(1)
    factor = rng.uniform(0.7, 1.3, (20, 1)) ** 2 * (1 + (rng.uniform(10, 30, (20, 1)) / ELL) ** 2)
    cmb = [gaussian(rng, cl, 10) for cl in (theory.spectrum(0), theory.e_spectrum(0))]
    turned = Calibration(common_angle_deg=1.0).apply(rng, echo, observed(rng, echo, galaxy, *cmb, noise=0))
    noise = observed(rng, echo, Modes(0, 0), 0 * cmb[0], 0 * cmb[1], factor)
    observatory = Observatory(instrument=echo, nside=16, lmax=47, beam_fwhm_deg=9)
    separator = Separator(observatory, Calibration(angle_rms_deg=0.1, common_angle_rms_deg=0.5))
    separated, found = separator(observatory.see(Modes.combine(np.add, turned, noise)))
    fitted = separated.noise * separated.noise_shape[:, None] * separator.depth[:, None] ** 2
    ratio = np.log(fitted / (factor * echo.noise_spectra(47))).mean(axis=0)[5:13]  # 95 to 275 GHz
    assert abs(ratio[:, 20:]).max() < 0.15 and abs(ratio[:, :4].mean()) < 0.2
    assert found["angle_deg"][:, 0].mean() == pytest.approx(1, abs=0.25)  # the prior of 0.5 pulls a little


@pytest.mark.parametrize("r", [0, 0.1])
def test_a_cmb_that_is_added_to_a_sky_is_added_to_the_cleaned_map(analyst, echo, galaxy, theory, r):
    """docs/robust.md states these bounds. The eleven fitted weights are all that the CMB reaches."""
    rng, none = np.random.default_rng(2), np.zeros((8, 2300))
    empty, cmb = (
        observed(rng, echo, galaxy, none, gaussian(rng, theory.e_spectrum(0), 8)),
        gaussian(rng, theory.spectrum(r), 8),
    )
    before, after = (
        np.array([found.b for found in estimates(analyst, sky)])
        for sky in (empty, Modes(empty.b + cmb[:, None], empty.e))
    )
    assert np.sum((after - before) * cmb) / np.sum(cmb**2) == pytest.approx(1, abs=0.015)
    assert spectrum(after - before - cmb)[:, 11:].mean() < 0.02 * spectrum(cmb)[:, 11:].mean()
    low = np.where(per_mode(ELL) <= 12, 30 * cmb, 0)
    changed = np.array([found.b for found in estimates(analyst, Modes(empty.b + low[:, None], empty.e))])
    assert np.std(changed - before - low) < 0.01 * np.std(low)


@pytest.mark.parametrize(("survey", "count"), [("whole", 60), ("GAL070", 60), ("highres", 10)])
def test_an_added_cmb_shows_in_every_band_within_a_percent(survey, count, quick, analyst, data, tmp_path):
    """The response follows from what the network may read, so the same weights serve for every survey."""
    mask = {"mask": {"file": data / "masks/planck_gal_binary_nside64.fits", "column": "GAL070"}}
    job = {"whole": ("bmode-quick", {}), "GAL070": ("bmode-quick", mask), "highres": ("bmode-highres", {})}[
        survey
    ]
    study = new_run(job[0], tmp_path, job[1]).study
    observatory, theory = study.observatory, study.assembly.theory
    robust = Robust(observatory, read_model(quick / "models/robust.safetensors"), Calibration())
    rng, instrument, reach = np.random.default_rng(6), observatory.instrument, observatory.reach
    galaxy = next(galaxy_modes([stream(0, "synthetic", "galaxy", 1)], instrument, reach))

    def batch():
        b, e = (gaussian(rng, cl, 10) for cl in (theory.spectrum(0.01), theory.e_spectrum(0.01)))
        return observatory.coverage.pure(b), observatory.see(observed(rng, instrument, galaxy, b, e))

    priors = replace(analyst.priors(), theory=theory.up_to(observatory.lmax))
    mean, error = responses(robust, observatory.coverage, priors, (batch() for _ in range(count // 10)))
    assert (abs(mean - 1) < 0.01 + 2 * error).all() and np.median(error) < 0.005
    assert np.average(mean, weights=(error + 1e-4) ** -2) == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("case", ["no CMB", "bump", "hole", "lensing 0.3", "red noise", "angles and gains"])
def test_the_answer_comes_from_the_data(analyst, echo, galaxy, theory, case):
    rng, inside = np.random.default_rng(3), (ELL >= 10) & (ELL <= 15)
    factor = {"no CMB": 0, "bump": 1 + 9 * inside, "hole": ~inside, "lensing 0.3": 0.3}.get(case, 1)
    b, e = (
        gaussian(rng, factor * theory.spectrum(0), 30),
        gaussian(rng, theory.e_spectrum(0) * (case != "no CMB"), 30),
    )
    sky = observed(rng, echo, galaxy, b, e, 1 + (25 / ELL) ** 2 * (case == "red noise"))
    if case == "angles and gains":
        sky = Calibration(gain_rms=0.005, angle_rms_deg=0.1, common_angle_deg=0.5).apply(rng, echo, sky)
    found = estimates(analyst, sky)
    bands, sigma = (
        np.mean([one.summary(one.theory)[name] for one in found], axis=0)
        for name in ("bandpowers", "bandpower_sigma")
    )
    assert np.mean(abs(bands - found[0].spectrum.band_windows @ spectrum(b).mean(axis=0)) / sigma) < 0.7
    assert not any(map(analyst.robust.is_refused, found))
    if case == "bump":
        assert (
            bands[3] > 6 * LENSING
            and np.mean([one.goodness_of_fit["p_value"] < 0.001 for one in found]) > 0.5
        )
    else:
        assert not any(one.fit.r.is_detected for one in found)
    if case in ("no CMB", "lensing 0.3"):
        assert np.median([one.fit.lensing.median for one in found]) == pytest.approx(factor, abs=0.35)


def test_the_error_map_is_the_cleaned_maps_error(analyst, echo, galaxy, theory):
    rng, observatory = np.random.default_rng(4), analyst.observatory
    b, window = gaussian(rng, theory.spectrum(0), 10), observatory.window
    found = estimates(analyst, observed(rng, echo, galaxy, b, gaussian(rng, theory.e_spectrum(0), 10)))
    cleaned, stated = np.swapaxes([analyst.robust.maps(one, window) for one in found], 0, 1)
    errors = cleaned - observatory.sphere.synthesize(b * per_mode(window[2:]))
    plane = abs(hp.pix2vec(16, np.arange(3072))[2]) < 0.2
    assert all(0.6 < np.std((errors / stated)[:, part]) < 1.5 for part in (plane, ~plane))
    assert stated[:, plane].mean() > 1.2 * stated[:, ~plane].mean()


@pytest.fixture(scope="module")
def result(hpcsim, quick, tmp_path_factory):
    """Of a test sky with r = 0.01."""
    folder = tmp_path_factory.mktemp("result")
    files = open_run(quick).export(folder / "maps", 3, group="evaluation")
    hpcsim("apply", quick / "models/robust.safetensors", *files, "--out", folder / "out")
    return folder / "out", json.loads((folder / "out/result.json").read_text()), files


def test_apply_finds_what_the_run_scored(quick, result):
    stored, found = open_run(quick).scored().isel(sky=3, model=0), result[1]
    np.testing.assert_allclose(found["cl"], stored.cl, atol=0.02 * LENSING, rtol=0.01)
    for name in ("r", "lensing", "r_fixed_lensing"):
        np.testing.assert_allclose(list(found[name].values()), stored[name], rtol=0.01)


def test_sacc_reads_the_band_powers(result, theory):
    data, bands = sacc.Sacc.load_fits(str(result[0] / "bandpowers.sacc")), result[1]["bandpowers"]
    ell, cl, covariance, rows = data.get_ell_cl("cl_bb", "cmb", "cmb", return_cov=True, return_ind=True)
    windows = data.get_bandpower_windows(rows)
    np.testing.assert_allclose(cl, np.array(result[1]["cl"]) @ windows.weight)
    np.testing.assert_allclose(
        [ell, cl, covariance.diagonal() ** 0.5], [bands[key] for key in ("ell", "cl", "sigma")]
    )
    assert json.loads(data.metadata["assumptions"]) == result[1]["assumptions"]
    noise, fiducial = (np.array(data.get_tag(name)) for name in ("noise", "fiducial"))
    knox = (noise + fiducial) * np.sqrt(2 / np.diff(np.square([*bands["ell_min"], 48])))
    assert (knox < 1.1 * np.array(bands["sigma"])).all() and (noise > 0).all()
    fitted = theory.spectrum(result[1]["r"]["median"], lensing=result[1]["lensing"]["median"])
    np.testing.assert_allclose(fiducial, fitted @ windows.weight, rtol=1e-3)


def test_a_gaussian_fit_to_the_band_powers_is_unbiased(analyst, echo, galaxy, theory):
    """With a covariance that follows the band powers it is a fifth low. The true covariance's fit takes out chance."""
    rng, truth = np.random.default_rng(7), theory.spectrum(0.01)
    sky = observed(rng, echo, galaxy, gaussian(rng, truth, 60), gaussian(rng, theory.e_spectrum(0.01), 60))
    shapes, found = np.array([theory.spectrum(0.01, lensing=0), theory.spectrum(0)]), []
    for one in estimates(analyst, sky):
        design = one.spectrum.band_windows @ shapes.T
        for covariance in (one.band_covariance, one.spectrum.band_covariance(truth)):
            weights = np.linalg.solve(covariance, design).T
            found.append(np.linalg.solve(weights @ design, weights @ one.spectrum.bandpowers)[0])
    assert np.mean(found[::2]) == pytest.approx(np.mean(found[1::2]), abs=0.05)


def test_cobaya_gives_the_same_posterior(analyst, result):
    priors = analyst.priors()

    class Spectra(CobayaTheory):
        params = {"r": None, "lensing": None, "step": None}

        def calculate(self, state, want_derived=True, *, r, lensing, step):
            tensors = priors.theory.spectrum(r, lensing=0) * np.exp(
                step * priors.tau_sigma * priors.tau_slope
            )
            state["Cl"] = {"bb": np.r_[0, 0, tensors + lensing * priors.theory.spectrum(0)]}

        def get_Cl(self, **_):
            return self.current_state["Cl"]

    ranges = {
        "r": {"min": 0, "max": 0.1},
        "lensing": {"min": -3, "max": 5},
        "step": {"dist": "norm", "loc": 0, "scale": 1},
    }
    model = get_model(
        {
            "theory": {"spectra": Spectra},
            "likelihood": {
                "hpcsim.bmode.pipeline.cobaya.BModes": {"file": str(result[0] / "likelihood.safetensors")}
            },
            "params": {name: {"prior": prior} for name, prior in ranges.items()},
        }
    )
    r, lensing = result[1]["r"], result[1]["lensing"]
    grid = np.linspace(r["lo95"] / 3, 1.7 * r["hi95"], 20)
    amplitudes = lensing["median"] + np.linspace(-1.6, 1.6, 7) * (lensing["hi68"] - lensing["lo68"])
    logs = np.array(
        [[model.logpost([x, a, step]) for a in amplitudes for step in np.linspace(-3, 3, 5)] for x in grid]
    )
    fine = np.linspace(grid[0], grid[-1], 1000)
    cumulative = np.cumsum(np.exp(CubicSpline(grid, logsumexp(logs - logs.max(), axis=1))(fine)))
    found = np.interp([0.15866, 0.5, 0.84134], cumulative / cumulative[-1], fine)
    np.testing.assert_allclose(
        found, [r["lo68"], r["median"], r["hi68"]], atol=0.1 * (r["hi68"] - r["lo68"]) / 2
    )


def test_the_prior_on_r_widens_without_training(quick, result, echo, galaxy, theory):
    rng, run = np.random.default_rng(5), open_run(quick)
    sky = observed(
        rng, echo, galaxy, *(gaussian(rng, cl, 1) for cl in (theory.spectrum(0.3), theory.e_spectrum(0.3)))
    )
    for name, content in channel_files(sky.map(lambda field: field[0]), echo, 32, {}):
        (result[0].parent / name).write_bytes(content)
    narrow, wide = (
        run.apply_files(list(result[0].parent.glob("*.fits")), r_max=limit) for limit in (None, 1.0)
    )
    assert narrow.r_hi95 <= 0.1 and "--r-max widens it" in " ".join(narrow.cautions)
    assert wide.r_lo95 < 0.3 < wide.r_hi95 < 0.45
    np.testing.assert_array_equal(narrow.cl, wide.cl)
    with pytest.raises(UserError, match="r_max = 5"):
        run.apply_files(result[2], r_max=5)


def test_scoring_resumes_and_a_new_prior_keeps_the_network(hpcsim, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "run")
    command, before = (
        ["run", folder / "job.toml", "--out", folder, "--ranks", 1],
        open_run(folder).scored().load(),
    )
    (folder / "scored.zarr/evaluation/cl/c.0.0.0").unlink()
    assert "1 of 2 chunks to score" in hpcsim(*command).stdout
    assert open_run(folder).scored().equals(before)
    assert (
        "This affects scored.zarr/evaluation, scored.zarr/needlet-evaluation."
        in hpcsim(*command, "--set", "priors.r_max=0.5", check=False).stderr
    )
    assert hpcsim(*command, "--set", "priors.r_max=0.5", "--redo").stdout.count("already done") == 3
    assert (open_run(folder).scored().r > before.r).any()
    affected = hpcsim(*command, "--set", "errors.gain=0.01", check=False).stderr
    assert "This affects reduced.zarr/robust, models/robust, scored.zarr/evaluation." in affected


@pytest.mark.parametrize(
    ("size", "each", "skies"), [(40_000, 2, 1000), (200_000, 10, 2000), (5_000_000, 25, 20_000)]
)
def test_a_part_of_the_training_set_has_its_share_of_validation_skies(size, each, skies):
    sets = [
        f"simulation={{realizations={size}, realizations_per_galaxy={each}}}",
        f"training.robust.skies={skies}",
    ]
    study = new_run("bmode-quick", Path(), sets).study
    split = np.concatenate([study.sets["train"].split(block) for block in study._robust._blocks])
    assert len(split) == skies and 0.04 < np.mean(split == VALIDATION) < 0.16


def test_a_prior_that_ends_below_a_tested_r_is_refused():
    with pytest.raises(UserError, match=r"lies beyond priors\.r_max"):
        new_run("bmode-quick", Path(), ["priors.r_max=0.005"])


def test_a_tables_knee_reddens_the_noise_with_either_sign_of_its_slope(echo, tmp_path):
    header, *rows = (shipped("bmode") / "missions/echo.csv").read_text().splitlines()[1:]
    lines = [f"{header},ell_knee,alpha_knee", *(f"{row},20,{(-1) ** n * 2}" for n, row in enumerate(rows))]
    (tmp_path / "red.csv").write_text("\n".join(lines))
    red, white = (
        new_run("bmode-quick", Path(), [f"instrument.file={tmp_path}/red.csv", *more]).study.observatory.noise
        for more in ([], ["instrument.ignore=[ell_knee]"])
    )
    np.testing.assert_allclose(red, echo.noise_spectra(47) * (1 + (20 / ELL) ** 2))
    np.testing.assert_array_equal(white, echo.noise_spectra(47))

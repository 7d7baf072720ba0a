import gc
import weakref
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from kills import JOB, checksums
from peers import qu_noise_alm

from hpcsim.bmode.harmonics import spectrum
from hpcsim.bmode.sky.observe import blocks
from hpcsim.studies import existing_run, new_run

MODES = 2 * np.arange(2, 48) + 1


def simulator(*assignments):
    study = new_run("bmode-paper", Path(), assignments).study
    return study.assembly.forward_model(
        study.sets["train"], study.assembly.theory, study.observatory.window, with_e=False
    )


def noise_spectra(simulator, count):
    return (
        np.concatenate([spectrum(simulator.draw_noise(b).b) for b in blocks(range(count))])
        / simulator.window[2:] ** 2
    )


def test_noise_has_the_analytic_spectrum(echo):
    beams = [hp.gauss_beam(np.radians(fwhm / 60), 47, pol=True)[2:, 2] for fwhm in echo.fwhm_arcmin]
    expected = (echo.depth_uk_arcmin[:, None] * np.pi / 10800 / beams) ** 2
    sigmas = (noise_spectra(simulator(), 500).mean(axis=0) / expected - 1) / np.sqrt(2 / MODES / 500)
    assert abs(sigmas).max() < 4.5 and abs(sigmas.mean()) < 4 / np.sqrt(sigmas.size)


def test_noise_is_that_of_white_q_and_u_pixels_in_healpy():
    rng, beam = np.random.default_rng(0), hp.gauss_beam(np.radians(39.9 / 60), 47, pol=True)[2:, 2]
    recipe = (
        np.mean([hp.alm2cl(qu_noise_alm(rng, 16.5, 64, 47, 0))[2:] for _ in range(200)], axis=0) / beam**2
    )
    ratio = noise_spectra(simulator(), 200)[:, 0].mean(axis=0) / recipe
    assert np.average(ratio, weights=MODES) == pytest.approx(1, abs=0.012)
    assert (abs(ratio - 1) < 4 * np.sqrt(4 / MODES / 200)).all()


def test_each_channels_noise_varies_by_up_to_its_scatter():
    ratio = np.sqrt(
        noise_spectra(simulator("simulation.noise_scatter=0.1"), 50) / noise_spectra(simulator(), 50)
    )
    assert ratio.min() == pytest.approx(0.9, abs=0.003) and ratio.max() == pytest.approx(1.1, abs=0.003)
    assert ratio[0, :, 0].std() > 0.03 and ratio[:, 0, 0].std() > 0.03


def test_the_cmb_has_the_theorys_spectrum_with_the_jobs_lensing(theory):
    drawn = simulator("sky.lensing=0.5")
    cl = (
        np.concatenate([spectrum(drawn.draw_cmb(b, np.full(10, 0.01)).b) for b in blocks(range(1000))])
        / drawn.window[2:] ** 2
    )
    expected = theory.spectrum(0.01) - theory.spectrum(0) / 2
    assert (abs(cl.mean(axis=0) / expected - 1) < 4 * np.sqrt(2 / MODES / 1000)).all()


def test_the_skies_of_format_1_are_pinned():
    """Stored seeds runs are drawn again from these numbers."""
    drawn, block = simulator("simulation.noise_scatter=0.1"), range(20, 30)
    np.testing.assert_allclose(
        drawn.draw_noise(block).b[7, [0, 19], [0, 2299]], [0.00236097, -0.0070848], rtol=1e-4
    )
    unit = drawn.draw_cmb(block, np.zeros(10)).b[7, [0, 2299]] / np.sqrt(drawn.theory.spectrum(0)[[0, -1]])
    np.testing.assert_allclose(unit, [1.05513, -0.00521017], rtol=1e-4)


@pytest.mark.parametrize("ranks", [1, 3])
def test_stored_maps_do_not_depend_on_the_ranks(hpcsim, unbroken, tmp_path, ranks):
    hpcsim("simulate", JOB, "--out", tmp_path, "--ranks", ranks)
    assert checksums(tmp_path, ["sims.zarr"]) == checksums(unbroken, ["sims.zarr"])


def test_seeds_give_the_spectra_that_maps_give(hpcsim, unbroken, tmp_path):
    for stage in ("simulate", "reduce"):
        hpcsim(stage, JOB, "--out", tmp_path, "--set", "simulation.storage=seeds")
    assert "noise" not in xr.open_zarr(tmp_path / "sims.zarr", group="train")
    for group in ("train", "evaluation"):
        seeds, maps = (xr.open_zarr(run / "reduced.zarr", group=group) for run in (tmp_path, unbroken))
        np.testing.assert_allclose(seeds.cl_true, maps.cl_true, rtol=1e-3)
        scale = maps.cl_ilc.values.copy()
        # A quadrupole has five modes, and can be near zero by chance.
        scale[..., 0] = scale[..., 0].clip(np.median(scale[..., 0]))
        assert (abs(seeds.cl_ilc.values - maps.cl_ilc.values) < 0.005 * scale).all()


def test_a_tasks_galaxies_are_freed_without_the_garbage_collector(unbroken):
    run = existing_run(unbroken)
    gc.disable()
    try:
        galaxy = weakref.ref(next(run.study.skies("train", run.sims).batches(range(10))).views[0][0].b)
        assert galaxy() is None
    finally:
        gc.enable()


def test_the_stored_parts_add_up_to_what_was_reduced(unbroken):
    sims, reduced = (
        xr.open_zarr(unbroken / store, group="train").isel(realization=1234)
        for store in ("sims.zarr", "reduced.zarr")
    )
    maps = (
        sims.noise.values.astype(float) + sims.cmb.values + sims.foreground.values[int(sims.foreground_index)]
    )
    np.testing.assert_allclose(reduced.covariance, maps @ maps.T / 3072, rtol=1e-9)
    weights = np.linalg.solve(np.corrcoef(np.hstack([maps, -maps])), 1 / np.linalg.norm(maps, axis=1))
    weights /= np.linalg.norm(maps, axis=1)
    np.testing.assert_allclose(reduced.weights, weights / weights.sum(), atol=1e-4)
    for name, sky in (("cl_ilc", reduced.weights.values @ maps), ("cl_true", sims.cmb.values.astype(float))):
        alm = hp.map2alm_lsq(sky, 47, 47, pol=False, tol=1e-12, maxiter=500)[0]
        np.testing.assert_allclose(reduced[name], hp.alm2cl(alm)[2:] / sims.window.values[2:] ** 2, rtol=1e-3)

import healpy as hp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from hpcsim.bmode.harmonics import count_modes, from_complex, per_mode, spectrum
from hpcsim.bmode.io.fits import read_mask
from hpcsim.bmode.sky.footprint import Mask, apodise, latitude_cut
from hpcsim.engine.arrays import load_arrays
from hpcsim.engine.errors import UserError

KEPT = latitude_cut(0.7, 16)


def test_a_latitude_cut_keeps_its_fraction_and_apodising_adds_nothing():
    weights = apodise(KEPT)
    assert KEPT.mean() == pytest.approx(0.7, abs=0.02) and not KEPT[hp.ang2pix(16, np.pi / 2, 1)]
    assert not weights[~KEPT].any() and weights.max() == pytest.approx(1) and 0.55 < weights.mean() < 0.7


def test_the_coupling_is_masters_for_a_smooth_mask():
    """The mask 1 + a cos(theta) couples ell to its neighbours alone, with Wigner's closed form (Hivon et al. 2002)."""
    a, ell = 0.8, np.arange(2, 25)
    coupling = Mask(1 + a * hp.pix2vec(64, np.arange(12 * 64**2))[2], 24).coupling
    taper = 3.0 ** (-2 * (ell / 24) ** 2)
    expected = np.eye(23) + a**2 / 3 * (np.eye(23, k=1) * ell + np.eye(23, k=-1) * (ell + 1)) / (2 * ell + 1)
    np.testing.assert_allclose(coupling, expected * taper[:, None] / taper / (1 + a**2 / 3), atol=1e-3)


def test_corrected_spectra_are_unbiased(theory):
    cl, mask = theory.spectrum(0.01), Mask(apodise(KEPT), 47)
    alm = np.random.default_rng(0).standard_normal((2000, count_modes(47))) * per_mode(np.sqrt(cl))
    pseudo = spectrum(mask.apply(alm))
    corrected = mask.correct(pseudo)
    assert (abs(corrected.mean(axis=0) - cl) < 4 * corrected.std(axis=0) / np.sqrt(2000)).all()
    assert abs(pseudo.mean(axis=0) / cl - 1).max() > 0.2


def test_the_plane_hardly_leaks_through():
    plane = np.random.default_rng(0).standard_normal(12 * 64**2) * ~latitude_cut(0.93, 64)
    alm = from_complex(hp.map2alm(plane, lmax=47, iter=0), 47)
    assert np.sum(Mask(apodise(KEPT), 47).apply(alm) ** 2) < 0.02 * np.sum(alm**2)


def test_a_mask_file_is_read_in_any_ordering_and_frame(tmp_path):
    fine = (abs(hp.pix2vec(64, np.arange(12 * 64**2))[2]) > 0.3).astype(float)
    hp.write_map(tmp_path / "nested.fits", hp.reorder(fine, r2n=True), nest=True)
    hp.write_map(tmp_path / "celestial.fits", hp.Rotator(coord="GC").rotate_map_pixel(fine), coord="C")
    for name in ("nested.fits", "celestial.fits"):
        assert np.mean(read_mask(tmp_path / name, 16) == (hp.ud_grade(fine, 16) > 0.5)) > 0.98


@pytest.mark.parametrize("filler", [hp.UNSEEN, np.nan])
def test_a_mask_may_mark_its_cut_as_unseen(tmp_path, filler):
    hp.write_map(tmp_path / "m.fits", np.where(KEPT, 1.0, filler))
    np.testing.assert_array_equal(read_mask(tmp_path / "m.fits", 16), KEPT)


def test_a_file_of_several_masks_needs_a_column(tmp_path):
    masks = np.array([latitude_cut(0.4, 16), KEPT], np.uint8)
    hp.write_map(tmp_path / "m.fits", masks, column_names=["GAL040", "GAL070"], dtype=np.uint8)
    with pytest.raises(UserError, match=r"mask\.column to one of GAL040, GAL070"):
        read_mask(tmp_path / "m.fits", 16)
    np.testing.assert_array_equal(read_mask(tmp_path / "m.fits", 16, "gal070"), KEPT)


def test_the_wmap_mask_works_through_every_stage_with_every_ilc(hpcsim, data, tmp_path):
    sets = [
        f"mask.file={next(data.glob('wmap7/*mask*'))}",
        "simulation.realizations=200",
        "training.max_epochs=2",
    ]
    sets += [
        "evaluation={realizations=30, r=[0.05], calibration=10, stress=[{foreground='synthetic', lensing=2}]}"
    ]
    sets += [
        "simulation.storage=seeds",
        "ilc.methods=[harmonic, constrained, needlet]",
        "instrument.name=litebird",
    ]
    hpcsim("run", "bmode-quick", "--out", tmp_path, *(word for s in sets for word in ("--set", s)))
    mask = load_arrays(tmp_path / "models/robust.safetensors")[0]["context/mask"]
    assert 0.3 < mask.mean() < 0.65 and mask[hp.ang2pix(16, np.pi / 2, 0)] == 0
    metrics = pd.read_csv(tmp_path / "report/metrics.csv")
    assert set(metrics.foreground) == {"synthetic", "synthetic (lensing x2)", "random"}
    mean = xr.open_zarr(tmp_path / "reduced.zarr", group="evaluation").sel(ell=slice(25, 47)).mean()
    assert {"ilc-harmonic", "ilc-constrained", "ilc-needlet"} < set(metrics.estimator)
    # More local weights leave less, and nulling moments costs noise.
    assert mean.cl_true < mean.cl_needlet < mean.cl_harmonic < mean.cl_ilc < mean.cl_constrained
    assert mean.noise_constrained / mean.cl_constrained == pytest.approx(0.9, abs=0.1)

import healpy as hp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcsim.bmode.harmonics import count_modes, cross_spectra, from_complex, spectrum, to_complex
from hpcsim.bmode.instrument.windows import gaussian_beam, pixel_window
from hpcsim.bmode.transforms import b_modes, rough_transform, stokes_maps, transform

GRIDS = [(8, 23), (16, 47), (16, 30), (32, 80), (64, 128)]


def random_alm(lmax, *shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, count_modes(lmax)))


@pytest.mark.parametrize(("nside", "lmax"), GRIDS)
def test_synthesis_is_healpys(nside, lmax):
    alm = random_alm(lmax, 2, 2)
    expected = np.reshape([hp.alm2map(row, nside) for row in to_complex(alm).reshape(4, -1)], (2, 2, -1))
    np.testing.assert_allclose(transform(nside, lmax).synthesize(alm), expected, atol=1e-9)
    single = transform(nside, lmax).synthesize(alm.astype(np.float32))
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, expected, atol=2e-5 * expected.std())


@pytest.mark.parametrize(("nside", "lmax"), GRIDS)
def test_a_round_trip_is_exact_up_to_lmax(nside, lmax):
    alm, sphere = random_alm(lmax, 2), transform(nside, lmax)
    np.testing.assert_allclose(sphere.analyze(sphere.synthesize(alm)), alm, atol=1e-8)


@pytest.mark.parametrize(("nside", "lmax"), GRIDS)
def test_the_plain_sum_is_healpys_without_iterations(nside, lmax):
    sky = np.random.default_rng(0).standard_normal(12 * nside**2)
    expected = from_complex(hp.map2alm(sky, lmax=lmax, iter=0), lmax)
    np.testing.assert_allclose(transform(nside, lmax).integrate(sky), expected, atol=1e-12)


@given(st.integers(2, 40), st.integers(0, 1000))
def test_spectra_are_healpys(lmax, seed):
    alm = random_alm(lmax, 2, seed=seed)
    first, second = to_complex(alm)
    np.testing.assert_allclose(from_complex(first, lmax), alm[0])
    np.testing.assert_allclose(spectrum(alm)[0], hp.alm2cl(first)[2:])
    np.testing.assert_allclose(cross_spectra(alm)[:, 0, 1], hp.alm2cl(first, second)[2:], atol=1e-12)


def test_polarization_follows_healpys_signs():
    alm = random_alm(47, 2)
    e, b = to_complex(alm)
    stokes = hp.alm2map([0 * e, e, b], 32)[1:]
    np.testing.assert_allclose(stokes_maps(alm, 32), stokes, atol=1e-9)
    np.testing.assert_allclose(b_modes(stokes, 47), alm[1], atol=1e-7)


@pytest.mark.parametrize(("nside", "lmax"), [(4, 8), (32, 47), (64, 70)])
def test_batches_of_spin_two_are_healpys(nside, lmax):
    alm, sphere = random_alm(lmax, 2, 2), rough_transform(nside, lmax, 2)
    stokes = np.array([hp.alm2map_spin(list(to_complex(one)), nside, 2, lmax) for one in alm])
    np.testing.assert_allclose(sphere.synthesize(alm.reshape(2, -1)), stokes.reshape(2, -1), atol=1e-9)
    summed = from_complex(np.array([hp.map2alm_spin(list(one), 2, lmax) for one in stokes]), lmax)
    np.testing.assert_allclose(sphere.integrate(stokes.reshape(2, -1)), summed.reshape(2, -1), atol=1e-9)


def test_one_sum_over_fine_pixels_keeps_e_out_of_b():
    alm = random_alm(128, 2) * [[100], [1]]
    assert np.std(b_modes(stokes_maps(alm, 512), 128) - alm[1]) < 1e-3


def test_the_beam_is_healpys_polarized_one():
    np.testing.assert_allclose(gaussian_beam(540, 47), hp.gauss_beam(np.radians(9), 47, pol=True)[:, 2])


def test_the_pixel_window_has_its_published_value():
    assert pixel_window(16, 47)[47] == pytest.approx(0.653165, rel=0.002)


@pytest.mark.parametrize(("nside", "lmax"), [(16, 47), (32, 80), (64, 160), (256, 160)])
def test_the_pixel_window_is_healpixs(data, nside, lmax):
    expected = hp.pixwin(nside, pol=True, lmax=lmax, datapath=str(data / "pixwin"))[1]
    np.testing.assert_allclose(pixel_window(nside, lmax), expected, rtol=0.002)

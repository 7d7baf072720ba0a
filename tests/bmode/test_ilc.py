from itertools import pairwise

import healpy as hp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from peers import broom_ilc, broom_needlets

from hpcsim.bmode.harmonics import degrees_and_orders, from_complex, spectrum, to_complex
from hpcsim.bmode.ilc import (
    bin_edges,
    constrained_ilc,
    covariance,
    harmonic_ilc,
    ilc_weights,
    moment_spectra,
    pixel_ilc,
)
from hpcsim.bmode.needlets import cosine_bands, needlet_ilc
from hpcsim.bmode.transforms import transform

SPHERE = transform(16, 32)


def difference(ours, theirs):
    return np.std(ours - theirs) / np.std(theirs)


@given(st.integers(0, 1000), st.integers(4, 12), st.integers(0, 2))
def test_weights_sum_to_one_null_their_spectra_and_have_the_least_variance(seed, channels, count):
    rng = np.random.default_rng(seed)
    matrix = covariance(rng.standard_normal((channels, 50)) * 10 ** rng.uniform(-2, 2, (channels, 1)))
    constraints = np.vstack([np.ones(channels), rng.standard_normal((count, channels))])
    weights = ilc_weights(matrix, constraints[1:] if count else None)
    np.testing.assert_allclose(constraints @ weights, np.eye(count + 1)[0], atol=1e-7)
    for step in 0.01 * np.linalg.svd(constraints)[2][count + 1 :]:
        assert min((weights + s) @ matrix @ (weights + s) for s in (step, -step)) > weights @ matrix @ weights


def test_pixel_ilc_weights_are_brooms(echo, sky):
    maps = SPHERE.synthesize(sky[0])
    theirs = broom_ilc(echo.frequency_ghz, 16, 32)(to_complex(sky[0]))
    cleaned, weights = pixel_ilc(maps)
    assert difference(cleaned, theirs) < 1e-5
    np.testing.assert_allclose(weights, np.linalg.lstsq(maps.T, theirs)[0], atol=1e-5)


def test_harmonic_ilc_is_least_squares_in_each_bin(sky):
    alm, edges, expected = sky[0], bin_edges(32, 20), []
    for low, high in pairwise(edges):
        modes = alm[:, low**2 - 4 : high**2 - 4]
        differences = (modes[:-1] - modes[-1]).T  # free of the CMB
        expected.append(modes[-1] - differences @ np.linalg.lstsq(differences, modes[-1])[0])
    assert len(edges) > 3 and difference(harmonic_ilc(alm)[0], np.concatenate(expected)) < 1e-4


def test_constrained_ilc_in_one_bin_is_brooms(echo, sky):
    constraints = {"components": ["0d", "0s", "1bd", "1Td", "1bs"], "T_d": 19.6}
    theirs = broom_ilc(echo.frequency_ghz, 64, 32, method="cilc", constraints=constraints)(to_complex(sky[0]))
    ours = constrained_ilc(sky[0], echo, [2, 33])[0]
    assert difference(ours, from_complex(hp.map2alm(theirs, lmax=32), 32)) < 2e-3


def test_constrained_ilc_is_blind_to_the_moments_in_every_bin(echo, sky):
    weights, spectra = constrained_ilc(sky[0], echo)[1], moment_spectra(echo)
    assert (abs(weights @ spectra.T) < 1e-6 * (abs(weights) @ abs(spectra.T))).all()


@given(st.integers(16, 160))
def test_needlet_bands_cover_every_multipole_once(lmax):
    np.testing.assert_allclose((cosine_bands([lmax // 5, lmax // 2, lmax], lmax) ** 2).sum(axis=0), 1)


@pytest.mark.parametrize(("bias", "tolerance"), [(1e-6, 0.002), (0.05, 0.05)], ids=["global", "local"])
def test_needlet_ilc_is_brooms(echo, sky, bias, tolerance):
    peaks = [8, 20, 32]
    clean = broom_ilc(
        echo.frequency_ghz, 16, 32, adapt_nside=False, **broom_needlets(peaks, bias * (bias > 1e-3))
    )
    theirs, ours = SPHERE.analyze(clean(to_complex(sky[0]))), needlet_ilc(sky[0], 16, peaks, bias=bias)
    assert difference(ours, theirs) < tolerance
    if bias > 1e-3:  # the tolerance is small against what locality does
        assert difference(ours, needlet_ilc(sky[0], 16, peaks, bias=1e-6)) > 3 * difference(ours, theirs)


@pytest.mark.parametrize("method", ["harmonic", "constrained", "needlet"])
def test_a_batch_is_cleaned_as_its_skies_are_and_keeps_a_bright_cmb(echo, sky, method):
    clean = {
        "harmonic": lambda alm: harmonic_ilc(alm)[0],
        "constrained": lambda alm: constrained_ilc(alm, echo)[0],
        "needlet": lambda alm: needlet_ilc(alm, 16),
    }[method]
    alm, cmb = sky
    batch, high = clean(np.stack([alm, alm + 99 * cmb])), degrees_and_orders(32)[0] >= 24
    assert difference(batch[0], clean(alm)) < 1e-6
    assert np.corrcoef(batch[1][high], cmb[high])[0, 1] > 0.96
    assert spectrum(batch[1])[-8:].mean() == pytest.approx(1e4 * spectrum(cmb)[-8:].mean(), rel=0.1)


def test_bins_and_peaks_may_be_arrays(sky):
    edges, peaks = [2, 12, 33], [8, 32]
    np.testing.assert_array_equal(harmonic_ilc(sky[0], np.array(edges))[0], harmonic_ilc(sky[0], edges)[0])
    np.testing.assert_array_equal(needlet_ilc(sky[0], 16, np.array(peaks)), needlet_ilc(sky[0], 16, peaks))

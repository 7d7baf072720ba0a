"""Cut skies: from maps in any frame to pure harmonics and band powers."""

import healpy as hp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from known_noise import KnownNoise, cut_sky
from outside_sky import camb_spectra

from hpcsim.bmode.harmonics import Modes, count_modes, per_mode, spectrum, to_complex
from hpcsim.bmode.inference.spectra.cleaned import Spectrum
from hpcsim.bmode.io import survey, windowing
from hpcsim.bmode.sky.survey.coverage import reach_of
from hpcsim.bmode.sky.survey.footprint import NSIDE, disc, latitude_cut
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.engine.errors import UserError

pytestmark = pytest.mark.usefixtures("one_core")
LMAX = 500


@pytest.fixture(scope="module")
def spectra():
    """EE and BB from ell = 2."""
    return camb_spectra(0.0, LMAX)[1:3, 2:]


@pytest.fixture(scope="module", params=["GAL070", "SO"])
def case(request, data):
    """The coverage, and the frame and the pixels of its own file."""
    if request.param == "GAL070":
        path = data / "masks/planck_gal_binary_nside64.fits"
        return cut_sky(survey.kept_by_mask(path, "GAL070", None)), "G", hp.read_map(path, 1) > 0
    path = data / "so_sat/norm_nHits_SA_35FOV.fits"
    kept, hits = survey.read_hits(path, None, None, is_variance=None, sky_fraction=0.1)
    return cut_sky(kept, hits, lmin=30, lmax=127), "C", hp.read_map(path) > 0


def drawn(rng, cl):
    return per_mode(np.sqrt(cl)) * rng.standard_normal(
        (*np.shape(cl)[:-1], count_modes(np.shape(cl)[-1] + 1))
    )


def maps(e_and_b, frame="G", nside=256):
    alm = to_complex(e_and_b)
    alm = list(alm) if frame == "G" else [hp.Rotator(coord=["G", frame]).rotate_alm(part) for part in alm]
    return np.array(hp.alm2map_spin(alm, nside, 2, hp.Alm.getlmax(len(alm[0]))))


def leak(coverage, frame, spectra, count):
    """Of E into each band, over lensing."""
    rng, lensing = np.random.default_rng(0), spectra[1, : coverage.scales.lmax - 1]
    estimator = KnownNoise(coverage, 1e-6 * lensing)
    skies = (maps(drawn(rng, spectra * [[1], [0]])) for _ in range(count))  # isotropic, so in any frame
    found = [
        Spectrum(estimator(windowing.harmonics(sky, coverage, frame, 0)[1, 1]), lensing) for sky in skies
    ]
    return np.mean([one.bandpowers for one in found], axis=0) / (found[0].band_windows @ lensing)


def test_e_does_not_pass_for_b(case, spectra):
    assert abs(leak(*case[:2], spectra, 6)).max() < 0.05


def test_nor_does_it_through_holes_for_point_sources(spectra):
    kept, rng = latitude_cut(0.7, NSIDE), np.random.default_rng(1)
    for centre in [[0, 0, 1], *rng.standard_normal((300, 3))]:
        kept[hp.query_disc(NSIDE, centre / np.linalg.norm(centre), np.radians(0.6))] = False
    coverage = cut_sky(kept)
    assert coverage.share > 0.5 and coverage.footprint.filled.mean() - kept.mean() > 0.004
    assert abs(leak(coverage, "G", spectra, 4)).max() < 0.05
    b = drawn(rng, spectra[:, :63] * [[0], [1]])
    found, whole = windowing.harmonics(maps(b), coverage, "G", 0)[1, 1], coverage.pure(b[1])
    assert np.std(found - whole) < 0.05 * np.std(whole)


def test_maps_and_simulations_take_the_same_harmonics_and_nothing_from_outside(case):
    (coverage, frame, observed), rng = case, np.random.default_rng(2)
    sky = drawn(rng, np.ones((2, reach_of(coverage.scales.lmax) - 1)))
    stokes, seen = (
        maps(sky, frame),
        coverage.see(Modes(sky[1:], sky[:1]), np.ones((1, reach_of(coverage.scales.lmax) - 1))),
    )
    found = windowing.harmonics(stokes, coverage, frame, 0)
    used = slice(count_modes(coverage.scales.last_low), None)
    for own, simulated in zip(found, seen[:2], strict=True):
        assert np.std((own - [simulated.e[0], simulated.b[0]])[:, used]) < 0.02
    stokes[:, ~hp.ud_grade(observed, 256)] = rng.choice([np.nan, np.inf, hp.UNSEEN, 1e20], (2, 1))
    np.testing.assert_array_equal(windowing.harmonics(stokes, coverage, frame, 0), found)


def test_band_powers_are_unbiased_and_their_errors_are_their_scatter(case):
    coverage, rng, ell = case[0], np.random.default_rng(3), np.arange(2, reach_of(case[0].scales.lmax) + 1)
    cl, count = 2e-6 * (1 + 30 / ell**2 + np.exp(-(((ell - 40) / 10) ** 2))), 150
    theory = cl[: coverage.scales.lmax - 1]
    estimator = KnownNoise(coverage, 1e-6 * theory)
    found = [Spectrum(estimator(coverage.pure(drawn(rng, cl))), theory) for _ in range(count)]
    bands, sigma = (
        np.array([one.bandpowers for one in found]),
        np.sqrt(found[0].band_covariance(theory).diagonal()),
    )
    assert abs((bands.mean(axis=0) - found[0].band_windows @ theory) / sigma).max() < 4 / np.sqrt(count)
    np.testing.assert_allclose(bands.std(axis=0), sigma, rtol=0.3)


@pytest.mark.parametrize("case", ["SO"], indirect=True)
def test_noise_follows_the_hits(case, data):
    """White noise over the root of the hits, which has the table's depth where they are 1."""
    coverage, rng, scales = case[0], np.random.default_rng(4), case[0].scales
    hits = hp.ud_grade(hp.read_map(data / "so_sat/norm_nHits_SA_35FOV.fits"), 128).clip(1e-6)
    sigma = np.sqrt(len(hits) / (4 * np.pi) * hits.mean() / 0.1 / hits)
    pixels = [
        windowing.harmonics(sigma * rng.standard_normal((2, len(hits))), coverage, "C", 0)[1]
        for _ in range(15)
    ]
    even, none = (
        drawn(rng, np.ones((2, 15, 1, reach_of(scales.lmax) - 1))),
        np.ones((1, reach_of(scales.lmax) - 1)),
    )
    simulated = coverage.pure(np.array(coverage.with_hits(Modes(*even), none)))
    for alm in (np.array(pixels), simulated):
        ratio = spectrum(alm.reshape(30, -1)).mean(axis=0) / coverage.noise_factors[0]
        np.testing.assert_allclose(scales.step_averages @ ratio, 1, atol=0.07)
        assert ratio[scales.high].mean() == pytest.approx(1, abs=0.02)


def test_a_small_footprint_raises_lmin_and_widens_the_bands_or_says_what_it_needs():
    scales = cut_sky(disc(0, -57, 0.01), lmax=200).scales
    assert scales.lmin >= 30 and min(np.diff(scales.edges)) >= 20 and not scales.has_low
    with pytest.raises(UserError, match=r"fewer than three bands .* Raise that to 1\d\d"):
        cut_sky(disc(0, -57, 0.01))
    with pytest.raises(UserError, match=r"sky.lmin = 5 .* Raise it to 13"):
        cut_sky(disc(0, -57, 0.1), lmin=5)
    with pytest.raises(UserError, match=r"keeps 0\.50% of the sky"):
        cut_sky(disc(0, -57, 0.005), lmax=200)


def test_the_low_modes_leave_out_what_lies_below_lmin():
    low = cut_sky(latitude_cut(0.8, NSIDE), lmin=5).low
    assert abs(low.on_sky[:, : count_modes(4)]).max() < 1e-8 and len(low.on_sky) > 60


@given(st.integers(2, 60), st.integers(16, 256), st.sampled_from([1, 6, 13, 40]))
def test_steps_and_bands_cover_every_multipole_once(lmin, span, width):
    scales = Scales(lmin, lmin + span, width)
    assert (scales.edges[0], scales.edges[-1]) == (lmin, lmin + span + 1) and set(scales.edges) <= set(
        scales.steps
    )
    modes = (2 * np.arange(2, scales.lmax + 1) + 1) * (np.arange(2, scales.lmax + 1) >= lmin)
    np.testing.assert_allclose(
        np.diff(np.square(scales.edges)) @ scales.band_averages @ scales.step_averages, modes
    )


@pytest.mark.parametrize("frame", "GC")
def test_a_mask_keeps_nothing_that_its_file_cuts(tmp_path, frame):
    cut = abs(hp.pix2vec(64, np.arange(12 * 64**2))[2]) < 0.3
    hp.write_map(
        tmp_path / "m.fits", hp.reorder(np.where(cut, hp.UNSEEN, 1), r2n=True), nest=True, coord=frame
    )
    kept = survey.kept_by_mask(tmp_path / "m.fits", None, None)
    vectors = hp.Rotator(coord=["G", frame]).mat @ hp.pix2vec(NSIDE, np.flatnonzero(kept))
    assert not cut[hp.vec2pix(64, *vectors)].any() and kept.mean() == pytest.approx(1 - cut.mean(), abs=0.01)
    with pytest.raises(UserError, match=r"mask\.coordsys is E"):
        survey.kept_by_mask(tmp_path / "m.fits", None, "E")


def test_a_file_of_several_masks_needs_a_column(data):
    path = data / "masks/planck_gal_binary_nside64.fits"
    with pytest.raises(UserError, match=r"mask\.column to one of GAL060, GAL070"):
        survey.kept_by_mask(path, None, None)
    assert survey.kept_by_mask(path, "gal080", None).mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("name", "power", "stated"),
    [("QQ_COV", -1, None), ("rms", -0.5, None), ("T", -1, True), ("IVAR", 1, None)],
)
def test_variances_give_what_hits_do(tmp_path, name, power, stated):
    hits = 2 + hp.pix2vec(64, np.arange(12 * 64**2))[0]
    hp.write_map(tmp_path / "v.fits", 1e-9 * hits**power, column_names=[name])
    kept, found = survey.read_hits(tmp_path / "v.fits", None, None, is_variance=stated, sky_fraction=None)
    assert kept.all()
    np.testing.assert_allclose(found, hits / 2, rtol=1e-5)

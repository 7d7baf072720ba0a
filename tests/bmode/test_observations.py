"""The reader of users' maps, on three small band-limited files."""

import gzip
import re
from itertools import product

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from outside_sky import write

from hpcsim.bmode.harmonics import count_modes, from_complex, per_mode, to_complex
from hpcsim.bmode.instrument import Instrument, mission
from hpcsim.bmode.instrument.windows import pixel_window
from hpcsim.bmode.io.observations import read_channels
from hpcsim.bmode.sky.survey.coverage import WholeSky
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.engine.errors import UserError

THREE = mission("echo").select([0, 8, 13])
WHOLE = WholeSky(Scales(2, 47))
E, B = np.random.default_rng(0).standard_normal((2, 3, count_modes(47)))


def stokes(channel, rotate=lambda alm: alm):
    beam = hp.gauss_beam(np.radians(THREE.fwhm_arcmin[channel] / 60), 47, pol=True)[:, 2]
    alm = [rotate(hp.almxfl(to_complex(x[channel]), beam * pixel_window(32, 47))) for x in (0 * E, E, B)]
    return hp.alm2map(alm, 32)[1:]


@pytest.fixture
def files(tmp_path):
    return [write(tmp_path / f"{c}.fits", stokes(c), THREE.frequency_ghz[c], BANDLIM=47) for c in range(3)]


def assert_reads(files, manifest=None):
    np.testing.assert_allclose(
        read_channels(files, THREE, WHOLE, manifest).pure, np.stack([E, B], 1), atol=1e-5
    )


def test_files_are_matched_in_any_order(files):
    assert_reads(files[::-1])


@pytest.mark.parametrize(("frame", "name"), [("C", "CELESTIAL"), ("E", "e")])
def test_other_frames_are_rotated_to_galactic(files, frame, name):
    write(
        files[1], stokes(1, hp.Rotator(coord=["G", frame]).rotate_alm), "145 GHz", BANDLIM=47, COORDSYS=name
    )
    assert_reads(files)


def test_a_file_of_q_and_u_alone_is_read(files):
    cards = [("FREQ", 145), ("BANDLIM", 64)]
    hp.write_map(files[1], stokes(1) / 1e3, column_units="mK_CMB", extra_header=cards, overwrite=True)
    assert_reads(files)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_manifest_gives_what_headers_lack(tmp_path, separator):
    rows = ["My maps", "", "File,Frequency (GHz),Unit,POLCCONV,lmax,Remarks"]
    for channel, ghz in enumerate(THREE.frequency_ghz):
        hp.write_map(tmp_path / f"map {channel}.fits", stokes(channel) * [[1e-6], [-1e-6]])
        rows.append(f"map {channel}.fits,{ghz},K_CMB,iau,47,second try")
    (tmp_path / "maps.csv").write_text("\r\n".join(rows).replace(",", separator))
    assert_reads([], tmp_path / "maps.csv")


def cut(path, compress=lambda content: content):
    content = compress(path.read_bytes())
    path.write_bytes(content[: len(content) // 2])


def write_explicit(path, pixels, first=0):
    q, u = stokes(1)[:, pixels]
    columns = {"PIXEL": ("K", pixels + first), "Q_RMS": ("D", q**2), "Q": ("D", q), "U": ("D", u)}
    table = fits.BinTableHDU.from_columns(
        [fits.Column(n, f, "uK_CMB", array=a) for n, (f, a) in columns.items()]
    )
    table.header.update(INDXSCHM="EXPLICIT", NSIDE=32, ORDERING="RING", FREQ=145, BANDLIM=47, FIRSTPIX=first)
    table.writeto(path, overwrite=True)


def spoil(value):
    maps = stokes(1)
    maps[1, 7] = value
    return maps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: write(p, stokes(1), 145, unit=None, BANDLIM=47), "has no unit"),
        (lambda p: write(p, stokes(1), 145, unit="mK", BANDLIM=47), "could be CMB or RJ"),
        (lambda p: write(p, stokes(1), 143, BANDLIM=47), "has the frequency 143"),
        (lambda p: write(p, stokes(1), 28, BANDLIM=47), "both the channel 28"),
        (lambda p: write(p, stokes(1), 145), "E modes alias into B"),
        (lambda p: write(p, stokes(1), 145, BANDLIM=95), "resolves them up to 80"),
        (lambda p: write(p, stokes(1), 145, BANDLIM=47, FWHM=60), "own beam of 7.7 arcmin"),
        (lambda p: write(p, stokes(1), 145, BANDLIM=47, FWHM="7.7 deg"), "own beam of 7.7 arcmin"),
        (lambda p: write(p, stokes(1), 145, BANDLIM=47.5), "no multipole"),
        (lambda p: write(p, stokes(1), 145, BANDLIM=47, POLCCONV="mine"), "POLCCONV = 'mine' is unknown"),
        (lambda p: write(p, 0 * stokes(1), 145, BANDLIM=47), "zero everywhere"),
        (lambda p: write(p, spoil(np.nan), 145, BANDLIM=47), "1 UNSEEN or NaN"),
        (lambda p: write(p, spoil(hp.UNSEEN), 145, BANDLIM=47), "1 UNSEEN or NaN"),
        (lambda p: hp.write_map(p, stokes(1)[0], overwrite=True), "has no Q and U"),
        (
            lambda p: hp.write_map(p, [stokes(1)[0]] * 3, column_names=["I", "HITS", "II"], overwrite=True),
            "no Q and U",
        ),
        (lambda p: write_explicit(p, np.arange(9000)), "unobserved sky"),
        (lambda p: write_explicit(p, np.arange(12288) // 2), "PIXEL that repeats"),
        (lambda p: write(p, spoil(-999), 145, BANDLIM=47, BAD_DATA=-999), "BAD_DATA"),
        (lambda p: write(p, spoil(np.inf), 145, BANDLIM=47), "unobserved sky"),
        (
            lambda p: write(p, stokes(1), 145, BANDLIM=47, POLCCONV="COSMO", POLCONV="IAU"),
            "has both POLCCONV",
        ),
        (lambda p: fits.setval(p, "ORDERING", value="NESTED", ext=0), "has both ORDERING"),
        (lambda p: fits.setval(p, "BUNIT", value="K_CMB", ext=0), "has the units"),
        (lambda p: fits.setval(p, "NSIDE", value="64", ext=1), "the pixels of nside 32"),
        (lambda p: fits.setval(p, "TTYPE1", value="Q_STOKES", ext=1), "has both Q_STOKES and Q_POL"),
        (lambda p: fits.delval(p, "FREQ", ext=1), "has no FREQ"),
        (lambda p: fits.delval(p, "ORDERING", ext=1), "has no ORDERING"),
        (cut, "is truncated"),
        (lambda p: cut(p, gzip.compress), "is truncated"),
        (lambda p: p.write_text("not FITS"), "no HEALPix FITS file"),
        (lambda p: p.unlink(), "There is no file"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(files, change, message):
    change(files[1])
    with pytest.raises(UserError, match=message) as refusal:
        assert_reads(files)
    assert str(files[1]) in str(refusal.value)


def test_a_header_may_give_its_numbers_as_floats_or_text(files):
    write(files[1], stokes(1), 145, BANDLIM=47.0, FWHM="7.7 arcmin")
    assert_reads(files)


@pytest.mark.parametrize(
    "cards",
    [
        {"INDXSCHM": "EXPLICIT"},
        {"NSIDE": "32"},
        {"TUNIT2": "uK, thermodynamic", "TUNIT3": "uK, thermodynamic", "FIRSTPIX": 1}
        | {"TTYPE2": "Stokes Q", "TTYPE3": "Stokes U"},
    ],
)
def test_headers_in_public_use_are_read(files, cards):
    for key, value in cards.items():
        fits.setval(files[1], key, value=value, ext=1)
    assert_reads(files)


@pytest.mark.parametrize("first", [0, 1])
def test_a_whole_sky_with_a_column_of_pixels_is_read(files, first):
    write_explicit(files[1], np.random.default_rng(0).permutation(12288), first)
    assert_reads(files)


@pytest.mark.parametrize("card", ["POLCONV", "POL_CONV"])
def test_a_misspelt_card_is_read(files, card):
    write(files[1], stokes(1) * [[1], [-1]], 145, BANDLIM=47, **{card: "IAU"})
    assert_reads(files)


@pytest.mark.parametrize("name", ["Ka band", "030"])
def test_a_bands_name_needs_a_manifest_and_is_mentioned(files, tmp_path, name):
    write(files[0], stokes(0), name, BANDLIM=47)
    with pytest.raises(UserError, match="give its channel in a manifest"):
        assert_reads(files)
    (tmp_path / "maps.csv").write_text("file,channel\n0.fits,28")
    assert_reads(files, tmp_path / "maps.csv")
    assert re.search(
        "FREQ is .*channels: 28", read_channels(files, THREE, WHOLE, tmp_path / "maps.csv").assumptions[0]
    )


@pytest.mark.parametrize(
    ("dropped", "message"), [(["L4-140"], "L4-140, which the run drops"), ([], "is none of")]
)
def test_a_channel_that_the_run_lacks_does_not_stand_in_for_another(tmp_path, dropped, message):
    litebird = mission("litebird")
    others = litebird.select([c for c, label in enumerate(litebird.labels) if label != "L4-140"])
    file = write(tmp_path / "a.fits", stokes(0), 140, BANDLIM=47, CHANNEL="L4-140")
    with pytest.raises(UserError, match=message):
        read_channels([file], others, WHOLE, dropped=dropped)


def test_a_manifest_of_other_files_is_not_ignored(files, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/1.fits").touch()
    (tmp_path / "old/maps.csv").write_text("file,polcconv\n1.fits,IAU")
    with pytest.raises(UserError, match="which was not given"):
        read_channels(files, THREE, WHOLE, tmp_path / "old/maps.csv")


def test_a_missing_channel_is_named(files):
    with pytest.raises(UserError, match="channels 340"):
        read_channels(files[:2], THREE, WHOLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,unit\n1.fits,K_CMB", "is stated for it"),
        ("file,ordering\n1.fits,nested", "but the manifest says"),
        ("file,lmax\n1.fits,64", "BANDLIM = 47, but the manifest says 64"),
        ("file,channel\n1.fits,28", "could be the channel 28 or 145"),
        ("file,polconv\n1.fits,IAU", "unknown column 'polconv'"),
        ("file,unit\n9.fits,K_CMB", "line 2"),
    ],
)
def test_a_manifest_may_not_contradict_a_header_or_hide_a_typo(files, tmp_path, text, message):
    (tmp_path / "maps.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_channels(files, THREE, WHOLE, tmp_path / "maps.csv")


def test_a_repeated_frequency_needs_its_label(tmp_path):
    with pytest.raises(UserError, match="could be the channel L2-068 or L3-068"):
        read_channels([write(tmp_path / "a.fits", stokes(0), 68, BANDLIM=47)], mission("litebird"), WHOLE)


def test_wmap_is_refused_for_its_unit_and_read_with_a_manifest(data, tmp_path):
    files = sorted(data.glob("wmap7/*iqumap*"))
    wmap = Instrument.from_rows({"V": [61.0, 0, 1, 0], "W": [94.0, 0, 1, 0]})
    with pytest.raises(UserError, match="has no unit"):
        read_channels(files, wmap, WHOLE)
    (tmp_path / "maps.csv").write_text(
        f"file,channel,unit,lmax\n{files[0]},V,mK_CMB,64\n{files[1]},W,mK_CMB,64\n"
    )
    window = per_mode(hp.pixwin(32, pol=True, lmax=47, datapath=str(data / "pixwin"))[1][2:])
    for file, alm in zip(
        files, read_channels(files, wmap, WHOLE, tmp_path / "maps.csv").pure[:, 1], strict=True
    ):
        expected = hp.map2alm(1e3 * hp.read_map(file, None, dtype=float), lmax=64, iter=10)[2]
        expected = from_complex(expected, 64)[: len(alm)] / window
        np.testing.assert_allclose(alm, expected, atol=1e-3 * expected.std())


def test_wmaps_two_maps_are_too_few_channels(data, tmp_path):
    wmap = Instrument.from_rows(
        {name: [ghz, 0, 1, 0] for name, ghz in {"K": 23, "Q": 41, "V": 61, "W": 94}.items()}
    )
    rows = [
        f"{file},{name},mK_CMB" for file, name in zip(sorted(data.glob("wmap7/*iqumap*")), "VW", strict=True)
    ]
    (tmp_path / "maps.csv").write_text("\n".join(["file,channel,unit", *rows]))
    with pytest.raises(UserError, match="too few channels: no map is given for the channels K, Q"):
        read_channels([], wmap, WHOLE, tmp_path / "maps.csv")


def test_splits_give_their_mean_and_nulls_with_the_noise_of_that_mean(tmp_path):
    rows = ["File;Split"]
    for channel, (split, factor) in product(range(3), {"First": 0.7, "second": 1.0, "third": 1.3}.items()):
        path = write(
            tmp_path / f"{channel}{split}.fits",
            factor * stokes(channel),
            THREE.frequency_ghz[channel],
            BANDLIM=47,
        )
        rows.append(f"{path.name};{split.upper() if channel else split}")
    (tmp_path / "maps.csv").write_text("\n".join(rows))
    seen = read_channels([], THREE, WHOLE, tmp_path / "maps.csv").seen
    np.testing.assert_allclose(seen.pure.b[0], B, atol=1e-5)
    np.testing.assert_allclose(np.mean(seen.nulls.b[0] ** 2, axis=0), B**2 * 0.3**2 / 3, atol=1e-4)

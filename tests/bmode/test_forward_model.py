"""E modes, effects, and users' noise and maps, through the real stages."""

from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from outside_sky import camb_spectra, write

from hpcsim.api import UserError, export, load_job, run_stages
from hpcsim.bmode.galaxy import FAMILY
from hpcsim.bmode.harmonics import Modes, count_modes, per_mode, spectrum, to_complex
from hpcsim.bmode.io.observations import read_channels
from hpcsim.bmode.io.templates import MapFolder
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.foregrounds import RandomGalaxy
from hpcsim.bmode.sky.observe import blocks
from hpcsim.bmode.sky.survey.coverage import WholeSky
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.studies import new_run, run_of

SMALL = {
    "simulation": {"realizations": 20, "storage": "seeds"},
    "evaluation": {"realizations": 40, "r": [0.0]},
    "training.estimators": ["paper"],
}
RED = """
import numpy as np
from hpcsim.bmode.harmonics import Modes, multipoles, per_mode

class Red:
    def draw(self, rng, instrument, lmax, count, *, with_e):
        sigma = per_mode(np.sqrt(instrument.noise_spectra(lmax) * (1 + (20 / multipoles(lmax)) ** 2)))
        return Modes(*(sigma * rng.standard_normal((2, count, *sigma.shape))))
"""


def small_job(**changes):
    return load_job("bmode-quick", SMALL | {key.replace("__", "."): value for key, value in changes.items()})


def reduced(folder, **changes):
    run_stages(small_job(**changes), folder, ["simulate", "reduce"], ranks=1)
    return xr.open_zarr(folder / "reduced.zarr", group="evaluation").isel(model=0).load()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return reduced(tmp_path_factory.mktemp("plain") / "run")


def test_e_has_cambs_spectrum_and_changes_no_b():
    study = new_run("bmode-quick", Path()).study
    window = study.observatory.window
    both, alone = (
        study.assembly.forward_model(study.sets["train"], study.assembly.theory, window, with_e=e)
        for e in (True, False)
    )
    cl = np.concatenate([spectrum(both.draw_cmb(block, np.full(10, 0.05)).e) for block in blocks(range(500))])
    errors = cl.mean(axis=0) / window[2:] ** 2 / camb_spectra(0.05, 47)[1, 2:] - 1
    assert (abs(errors) < 4 * np.sqrt(2 / (2 * np.arange(2, 48) + 1) / 500)).all()
    with_e, without = both.draw_noise(range(10)), alone.draw_noise(range(10))
    np.testing.assert_array_equal(with_e.b, without.b)
    assert without.e is None and with_e.e.std() == pytest.approx(with_e.b.std(), rel=0.1)
    assert abs(np.corrcoef(with_e.e[:, 0].ravel(), with_e.b[:, 0].ravel())[0, 1]) < 0.05


def test_an_angle_error_is_a_rotation_of_q_and_u_in_healpy(echo):
    e, b = np.random.default_rng(0).standard_normal((2, 1, 20, count_modes(16)))
    turned = Calibration(common_angle_rms_deg=10).apply(np.random.default_rng(1), echo, Modes(b, e))
    before, after = (
        hp.alm2map(to_complex(np.array([0 * sky.e[0, 3], sky.e[0, 3], sky.b[0, 3]])), 16)
        for sky in (Modes(b, e), turned)
    )
    ratio = (after[1] + 1j * after[2]) / (before[1] + 1j * before[2])
    assert abs(np.angle(ratio[0])) > 0.01
    np.testing.assert_allclose(ratio, np.exp(1j * np.angle(ratio[0])))


def test_an_angle_error_leaks_its_share_of_the_cmbs_e():
    part = {"code": "calibration", "options": {"common_angle_rms_deg": 2.0}}
    changes = SMALL | {"parts.angle": part, "simulation.effects": ["angle"], "instrument.name": "pico"}
    study = new_run("bmode-quick", Path(), changes).study
    model = study.assembly.forward_model(study.sets["train"], study.assembly.theory, np.ones(48), with_e=True)
    nothing, added = Modes(*np.zeros((2, 10, 21, count_modes(47)))), []
    for block in blocks(range(1000)):
        cmb = model.draw_cmb(block, np.zeros(10))
        observed = model.observe(block, cmb, [nothing.map(lambda field: field[0])] * 10, nothing)
        added.append(spectrum(observed.b[:, 0]) - spectrum(cmb.b))
    share = np.mean(np.concatenate(added) / camb_spectra(0, 47)[1, 2:])
    assert share == pytest.approx(np.radians(2 * 2.0) ** 2, rel=0.15)


def test_an_effect_reaches_the_reduction_and_an_export_holds_the_sky_that_was_reduced(plain, echo, tmp_path):
    part = {"code": "calibration", "options": {"common_angle_rms_deg": 2.0}}
    effect = {"parts__angle": part, "simulation__effects": ["angle"]}
    with pytest.raises(UserError, match="e_modes = true"):
        reduced(tmp_path / "refused", **effect)
    found = reduced(tmp_path / "run", simulation__e_modes=True, **effect)
    np.testing.assert_array_equal(found.cl_true, plain.cl_true)
    assert found.cl_ilc[:, :5].mean() > 3 * plain.cl_ilc[:, :5].mean()
    sky = read_channels(
        export(tmp_path / "run", tmp_path / "maps", 13, group="evaluation"), echo, WholeSky(Scales(2, 47))
    ).pure
    e, b = spectrum(np.tensordot(found.weights[13].values, sky, 1))
    np.testing.assert_allclose(b, found.cl_ilc[13], rtol=1e-4)
    assert np.mean(e[8:] / camb_spectra(0, 47)[1, 10:]) == pytest.approx(1, abs=0.15)


def test_a_users_noise_is_the_noise(plain, echo, tmp_path):
    (tmp_path / "red.py").write_text(RED)
    found = reduced(tmp_path / "run", parts__red={"code": f"{tmp_path}/red.py:Red"}, simulation__noise="red")
    extra = (found.weights.values**2 @ echo.noise_spectra(47)).mean(axis=0) * (20 / np.arange(2, 48)) ** 2
    assert (found.cl_ilc - plain.cl_ilc)[:, 3:12].mean() == pytest.approx(extra[3:12].mean(), rel=0.35)


def test_a_folder_of_maps_is_a_foreground_whose_files_are_watched(echo, tmp_path):
    alm = np.random.default_rng(0).standard_normal((20, 2, count_modes(47)))

    def save(channel, factor=1e-6):
        stokes = hp.alm2map(to_complex(np.vstack([0 * alm[0, :1], alm[channel]])), 32)[1:]
        write(tmp_path / f"maps/{channel}.fits", factor * stokes, echo.frequency_ghz[channel], unit="K_CMB")

    (tmp_path / "maps").mkdir()
    for channel in range(20):
        save(channel)
    use = {
        "parts__mine": {"folder": tmp_path / "maps"},
        "simulation__foreground": "mine",
        "evaluation__foregrounds": ["mine"],
    }
    reduced(tmp_path / "run", **use)
    stored = xr.open_zarr(tmp_path / "run/sims.zarr", group="train")
    np.testing.assert_allclose(
        stored.foreground_alm[0] / per_mode(stored.window.values[2:]), alm[:, 1], atol=1e-5
    )
    (tmp_path / "maps").rename(tmp_path / "moved")
    reduced(tmp_path / "run", **use | {"parts__mine": {"folder": tmp_path / "moved"}})
    (tmp_path / "moved").rename(tmp_path / "maps")
    save(7, 2e-6)
    with pytest.raises(UserError, match="mine/channel 130 differs"):
        run_stages(small_job(**use), tmp_path / "run", ["reduce"])
    with pytest.raises(UserError, match="no FITS files"):
        reduced(tmp_path / "run", **use | {"parts__mine": {"folder": tmp_path / "mistyped"}})
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved/cut.fits").write_bytes(b"SIMPLE")
    with pytest.raises(UserError, match=r"cut\.fits"):
        reduced(tmp_path / "run", **use | {"parts__mine": {"folder": tmp_path / "moved"}})


def test_a_manifests_files_are_watched_wherever_they_lie_and_may_be_flat(echo, tmp_path):
    def save(channel, value):
        (tmp_path / str(channel)).mkdir(exist_ok=True)
        write(tmp_path / f"{channel}/map.fits", np.full((2, 12 * 16**2), value), echo.frequency_ghz[channel])

    for channel in range(20):
        save(channel, 0.0)
    (tmp_path / "maps").mkdir()
    (tmp_path / "maps/manifest.csv").write_text("file\n" + "".join(f"../{c}/map.fits\n" for c in range(20)))
    before = MapFolder(tmp_path / "maps").checksums(echo, 32)
    save(3, 1.0)
    after = MapFolder(tmp_path / "maps").checksums(echo, 32)
    assert len(after) == 21 and [name for name in after if after[name] != before[name]] == ["channel 65"]


def test_a_model_that_the_job_left_out_is_stale_once_its_maps_have_changed(tmp_path, monkeypatch):
    def adopt(estimators, checksum, redo):
        run = run_of(small_job(training__estimators=estimators), tmp_path)
        monkeypatch.setattr(run.study, "prepare", lambda group: {"map": checksum})
        with run.claimed():
            run.adopt(redo=redo, fetch=True)
        return run

    (path := adopt(["paper", "robust"], "old", False).model_path("paper")).parent.mkdir()
    path.write_bytes(b"weights")
    adopt(["robust"], "new", True)
    with pytest.raises(UserError, match=r"outside data was older.*affects models/paper"):
        adopt(["paper", "robust"], "new", False)


def test_a_range_of_the_family_can_be_replaced(echo):
    usual, bright = (
        RandomGalaxy(dust_amplitude=(a, a)).draw(np.random.default_rng(0), echo, 16, with_e=True)
        for a in (1, 3)
    )
    np.testing.assert_allclose(bright.e[-1], 3 * usual.e[-1], atol=1e-3 * usual.e[-1].std())


def test_the_docs_show_the_family_as_it_is():
    page = (Path(__file__).parents[2] / "docs/galaxies.md").read_text()
    for name, one in FAMILY.items():
        assert f"| `{name}` | {one.low:g} | {one.high:g} | {one.law} | {one.meaning} |" in page

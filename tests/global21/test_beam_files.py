"""One tilted, turned dipole, in every format of beam."""

import numpy as np
import pytest
import yaml
from pyuvdata import UVBeam

from hpcsim.api import load_job
from hpcsim.engine.errors import UserError
from hpcsim.engine.runs.jobfile import write_job
from hpcsim.global21.io.beams import read_beam
from hpcsim.global21.pipeline.drift import DriftStudy

MHZ = np.linspace(45, 105, 7)
THETA, PHI = np.meshgrid(np.arange(0, 91.0, 3), np.arange(0, 360.0, 5))  # from east through north


def gain(theta_deg, phi_deg):
    theta, phi = np.radians(theta_deg), np.radians(phi_deg)
    along = np.sin(theta) * np.cos(phi - 0.5)
    return 6 * (1 - along**2) * (1 + 0.3 * along) * np.cos(theta) ** 2 + 1e-4


def assert_is_the_dipole(beam):
    azimuth, elevation = np.random.default_rng(0).uniform([0, 0], [360, 90], (200, 2)).T
    power = beam.power(np.radians(azimuth), np.radians(elevation))
    np.testing.assert_allclose(power[:, 3], gain(90 - elevation, 90 - azimuth), atol=0.05)


def feko_text(folder, change):
    azimuth = PHI[:, 0]
    values = change(gain(90 - THETA[0], 90 - azimuth[:, None]))
    rows = "".join(f"az {az} {' '.join(map(str, row))}\n" for az, row in zip(azimuth, values, strict=True))
    (path := folder / "beam.txt").write_text("".join(f"#FREQUENCY {mhz} MHz\n{rows}" for mhz in MHZ))
    return path


def decibels(power):
    return 10 * np.log10(power)


@pytest.fixture
def cst(tmp_path):
    """As pyuvdata reads CST's far fields: the power is the square of Abs(V)."""
    header = "Theta [deg.]  Phi [deg.]  Abs(V   )[V     ]\n---"
    rows = np.c_[THETA.ravel(), PHI.ravel(), np.sqrt(gain(THETA, PHI)).ravel()]
    np.savetxt(tmp_path / "field.txt", rows, header=header, comments="")
    words = ("telescope_name", "feed_name", "feed_version", "model_name", "model_version", "history")
    settings = {"frequencies": (MHZ * 1e6).tolist(), "filenames": ["field.txt"] * 7, "feed_pol": "x"}
    mount = {"feed_array": ["x", "y"], "feed_angle": [np.pi / 2, 0], "mount_type": "fixed"}
    (path := tmp_path / "beam.yaml").write_text(yaml.safe_dump(dict.fromkeys(words, "a") | settings | mount))
    return path


def test_fekos_text(tmp_path):
    assert_is_the_dipole(read_beam(feko_text(tmp_path, decibels), MHZ))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda power: power, "not a linear gain"),
        (lambda power: decibels(power)[:, ::-1], "from the horizon to the zenith"),
        (lambda power: decibels(power / power.max())[:, ::-1], "from the horizon to the zenith"),
        (lambda power: np.where(power == power.max(), np.nan, decibels(power)), "NaN.*45 MHz"),
    ],
)
def test_fekos_text_in_another_sense_is_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        read_beam(feko_text(tmp_path, change), MHZ)


def test_a_monopole_may_be_strongest_at_the_horizon(tmp_path):
    path = feko_text(tmp_path, lambda _: decibels(3 * np.cos(np.radians(THETA)) ** 2 + 1e-6))
    assert read_beam(path, MHZ).power(np.zeros(1), np.zeros(1))[0, 0] == pytest.approx(3)


def test_fekos_far_field(tmp_path):
    rows = np.c_[THETA.ravel(), PHI.ravel(), 0 * PHI.ravel(), decibels(gain(THETA, PHI)).ravel()]
    with (path := tmp_path / "beam.ffe").open("w") as file:
        file.write("##File Type: Far field\n##File Format: 8\n** File exported by FEKO\n")
        for mhz in MHZ:
            file.write(
                f"\n#Request Name: FarField1\n#Frequency:   {mhz * 1e6:.8E}\n#No. of Header Lines: 1\n"
            )
            np.savetxt(file, rows, header='  "Theta"  "Phi"  "Gain(Theta)"  "Gain(Total)"')
    assert_is_the_dipole(read_beam(path, MHZ))


def test_cst_with_its_fields_beside_it_or_elsewhere(cst):
    assert_is_the_dipole(read_beam(cst, MHZ))
    moved = cst.with_name("field.txt").rename(cst.with_name("copy.txt"))
    assert_is_the_dipole(read_beam(cst, MHZ, {"field.txt": moved}))
    with pytest.raises(UserError, match=r"field\.txt"):
        read_beam(cst, MHZ)


def test_a_run_keeps_the_far_fields_that_a_cst_beam_names(cst, tmp_path):
    original, folder = cst.with_name("field.txt"), tmp_path / "run"
    job = load_job("global21-drift", {"beam.file": cst, "site.bins": 1})
    write_job(folder / "job.toml", job)
    field = original.read_text()
    original.unlink()
    with pytest.raises(UserError, match=r"names the far field .*field\.txt"):
        load_job("global21-drift", {"beam.file": cst})
    stored = load_job(folder / "job.toml")
    assert stored.beam.copies["field.txt"].path.is_relative_to(folder)
    assert np.isfinite(DriftStudy(stored).telescope.weights).all()
    original.write_text(field + "\n")  # the same name, with other content
    assert load_job(folder / "job.toml", {"beam.file": cst}).beam.copies["field.txt"].path == original


def test_healpix_down_to_the_horizon(cst):
    beam = UVBeam.from_file(str(cst))
    beam.select(polarizations=["xx"])
    beam.to_healpix(nside=32)
    beam.write_beamfits(path := cst.with_name("beam.beamfits"))
    assert_is_the_dipole(read_beam(path, MHZ))

"""Arrays and jobs that are not what they seem."""

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import Longitude
from astropy.table import MaskedColumn

from hpcsim.api import UserError, load_job
from hpcsim.global21.io.arrays import in_unit, spectra_of_arrays
from hpcsim.global21.pipeline.drift import DriftStudy
from hpcsim.global21.pipeline.study import Global21Study

MHZ = np.linspace(50, 100, 30)
SKY = np.tile(1700 * (MHZ / 75) ** -2.5, (2, 1))


@pytest.mark.parametrize("lst", [[15, 45] * units.deg, Longitude([1, 3], "hourangle"), [60, 180] * units.min])
def test_arrays_with_units_are_converted(lst):
    found = spectra_of_arrays(1e6 * MHZ * units.Hz, 1000 * SKY * units.mK, np.ones(SKY.shape) * units.s, lst)
    np.testing.assert_allclose([one.lst_hours for one in found], [1, 3])
    np.testing.assert_allclose([found[0].frequency_mhz, found[0].temperature_k], [MHZ, SKY[0]])


def test_a_tables_column_keeps_its_unit_and_its_mask():
    (found,) = spectra_of_arrays(MHZ, MaskedColumn(1000 * SKY[0], mask=MHZ > 90, unit="mK"), None, None)
    np.testing.assert_allclose(found.temperature_k[found.weights > 0], SKY[0, MHZ <= 90])
    assert in_unit("band", (0.06 * units.GHz, 99), "MHz").tolist() == [60, 99]
    with pytest.raises(UserError, match="temperature_k is in Jy"):
        spectra_of_arrays(MHZ, SKY * units.Jy, None, None)


def test_sidereal_times_in_degrees_are_refused():
    with pytest.raises(UserError, match="holds 45, which is not from 0 to 24 h"):
        spectra_of_arrays(MHZ, SKY, None, [15, 45])


@pytest.mark.parametrize(
    ("name", "study"), [("global21-edges", Global21Study), ("global21-drift", DriftStudy)]
)
def test_a_signal_outside_the_band_is_refused_but_its_run_could_be_opened(name, study):
    high = {"channels": {"first_mhz": 90, "last_mhz": 190, "count": 100}, "signal": {"model": "gaussian"}}
    opened = study(load_job(name, high))
    with pytest.raises(UserError, match="outside the channels, 90 to 190 MHz"):
        opened.check_files()


@pytest.mark.parametrize("signal", [{"model": "tanh"}, {"model": "gaussian", "ranges": {"nu0": [80, 150]}}])
def test_a_high_band_takes_a_signal_that_reaches_it(signal):
    high = {"channels": {"first_mhz": 100, "last_mhz": 190, "count": 100}, "signal": signal}
    assert Global21Study(load_job("global21-edges", high)).check_files() is None


def test_a_part_that_is_nan_in_a_corner_of_its_prior_is_named(tmp_path):
    (tmp_path / "dip.py").write_text(
        "import numpy as np\n"
        "class Dip:\n"
        "    ranges = {'power': (-0.001, 1)}\n"
        "    def evaluate(self, mhz, p):\n"
        "        return -np.sqrt(p['power']) * np.exp(-((mhz - 75) ** 2) / 50)\n"
    )
    job = load_job("global21-edges", {"parts.dip.code": f"{tmp_path}/dip.py:Dip", "signal": {"model": "dip"}})
    with pytest.raises(
        UserError, match=r"signal is not finite in 0\.\d+% of the prior, as at power = -0\.000"
    ):
        Global21Study(job).check_files()

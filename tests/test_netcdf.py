"""A result goes through netCDF, and draws the same page afterwards."""

import cross_skies
import pytest
import xarray as xr

from hpcsim.api import fit
from hpcsim.bmode.io.bandpowers import encode_cross_spectra


def assert_survives(result, path):
    for cautions in ([], ["One, in µK."], ["One.", "Two."]):
        (result := result.assign_attrs(cautions=cautions)).to_netcdf(path)
        xr.testing.assert_equal(loaded := xr.load_dataset(path), result)
    result.assign_attrs(cautions=["One, in µK."]).to_netcdf(path)
    page = xr.load_dataset(path).hpcsim.page
    assert page.cautions == ["One, in µK."] and page.assumptions == result.assumptions
    assert page.headline == result.hpcsim.page.headline and loaded.cautions == cautions


@pytest.mark.slow
def test_a_fit(tmp_path):
    (path := tmp_path / "sky.sacc").write_bytes(
        encode_cross_spectra(cross_skies.spectra(cross_skies.signal()))
    )
    assert_survives(fit(path, {"samples": 100}), tmp_path / "result.nc")

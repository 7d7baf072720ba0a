"""Band powers as a SACC file."""

import tempfile
from pathlib import Path

import numpy as np


def encode_sacc(ell: np.ndarray, values: np.ndarray, covariance: np.ndarray, windows: np.ndarray) -> bytes:
    """BB as C_ell in µK_CMB², of one tracer `cmb` with no beam. `windows` is (band, ell)."""
    import sacc

    data = sacc.Sacc()
    data.add_tracer(
        "Map", "cmb", quantity="cmb_polarization", spin=2, ell=ell, beam=np.ones(len(ell)), map_unit="uK_CMB"
    )
    data.add_ell_cl("cl_bb", "cmb", "cmb", windows @ ell, values, window=sacc.BandpowerWindow(ell, windows.T))
    data.add_covariance(covariance)
    with tempfile.TemporaryDirectory() as folder:
        data.save_fits(str(path := Path(folder, "bandpowers.fits")))
        return path.read_bytes()

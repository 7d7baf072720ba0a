"""Band powers as a SACC file."""

import io
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from astropy.io import fits
from astropy.table import Table

from hpcsim.bmode.sky.cross import CrossSpectra, pairs

if TYPE_CHECKING:
    import sacc

_MAP = {"quantity": "cmb_polarization", "spin": 2, "map_unit": "uK_CMB"}


def _repeatable(hdu: fits.BinTableHDU, numbers: Mapping[str, str]) -> fits.BinTableHDU:
    """sacc names a window by its address in memory, and orders columns by their hashes. The bytes must not vary."""
    if hdu.header.get("SACCTYPE") not in ("window", "data"):
        return hdu
    table = Table.read(hdu)
    if address := next((one for one in numbers if one in str(table.meta["SACCNAME"])), None):
        for key, value in table.meta.items():
            if address in str(value):
                table.meta[key] = type(value)(str(value).replace(address, numbers[address]))
    if "window" in table.colnames:
        table["window"] = [int(numbers[str(address)]) for address in table["window"]]
        tags = table.colnames.index("value") + 1  # those before are known by their place
        table = table[table.colnames[:tags] + sorted(table.colnames[tags:])]
    return fits.table_to_hdu(table)


def _encode(data: sacc.Sacc) -> bytes:
    addresses = dict.fromkeys(str(id(point["window"])) for point in data.data)
    numbers = {address: str(number) for number, address in enumerate(addresses, 1)}
    with tempfile.TemporaryDirectory() as folder:
        data.save_fits(str(path := Path(folder, "bandpowers.fits")))
        with fits.open(path) as hdus:
            content = io.BytesIO()
            fits.HDUList([hdus[0], *(_repeatable(hdu, numbers) for hdu in hdus[1:])]).writeto(content)
    return content.getvalue()


def encode_sacc(
    ell: np.ndarray,
    values: np.ndarray,
    covariance: np.ndarray,
    windows: np.ndarray,
    *,
    tags: Mapping[str, np.ndarray] = {},
    notes: Mapping[str, Sequence[str]] = {},
) -> bytes:
    """BB as C_ell in µK_CMB², of one tracer `cmb` with no beam. `windows` is (band, ell).

    `tags` have a number for each band. Each list of `notes` is in the metadata, as JSON.
    """
    import sacc

    data, window = sacc.Sacc(), sacc.BandpowerWindow(ell, windows.T)
    data.add_tracer("Map", "cmb", ell=ell, beam=np.ones(len(ell)), **_MAP)
    for index, (centre, value) in enumerate(zip(windows @ ell, values, strict=True)):
        more = {name: float(own[index]) for name, own in tags.items()}
        data.add_data_point(
            "cl_bb", ("cmb", "cmb"), value, ell=centre, window=window, window_ind=index, **more
        )
    data.add_covariance(covariance)
    data.metadata |= {name: json.dumps(list(lines)) for name, lines in notes.items()}
    return _encode(data)


def encode_cross_spectra(spectra: CrossSpectra) -> bytes:
    """With a NuMap tracer for each channel. Any noise and fiducial spectra are tags of the data points."""
    import sacc
    from scipy.linalg import block_diag

    data, ell, centres = sacc.Sacc(), spectra.multipoles, spectra.ell
    for label, (ghz, response) in zip(spectra.labels, spectra.bands, strict=True):
        band = {"nu": ghz, "bandpass": response, "nu_unit": "GHz"}
        data.add_tracer("NuMap", label, ell=ell, beam=np.ones(len(ell)), **band, **_MAP)
    windows = [sacc.BandpowerWindow(ell, own) for own in spectra.windows.transpose(1, 2, 0)]
    tags = {name: own for name in ("noise", "fiducial") if (own := getattr(spectra, name)) is not None}
    for pair, channels in enumerate(zip(*pairs(len(spectra.labels)), strict=True)):
        tracers, window = tuple(spectra.labels[one] for one in channels), windows[pair % len(windows)]
        for index, (centre, value) in enumerate(zip(centres, spectra.bandpowers[:, pair], strict=True)):
            more = {name: float(values[index, pair]) for name, values in tags.items()}
            data.add_data_point("cl_bb", tracers, value, ell=centre, window=window, window_ind=index, **more)
    covariance = block_diag(*spectra.covariance) if spectra.covariance.ndim == 3 else spectra.covariance
    by_pair = np.arange(len(covariance)).reshape(spectra.bandpowers.shape).T.ravel()
    data.add_covariance(covariance[np.ix_(by_pair, by_pair)])
    return _encode(data)

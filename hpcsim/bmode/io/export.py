"""A simulated sky as the files that an experiment would release."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hpcsim.bmode.harmonics import LMIN, Modes, lmax_of, per_mode
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.io.fits import MAX_NSIDE, encode_maps
from hpcsim.bmode.transforms import highest_multipole, stokes_maps
from hpcsim.bmode.windows import gaussian_beam, pixel_window
from hpcsim.engine.errors import UserError


def channel_files(
    sky: Modes, instrument: Instrument, nside: int, cards: Mapping[str, Any]
) -> Iterator[tuple[str, bytes]]:
    """From harmonics (channel, mode) with no window: an IQU file for each channel, at its own beam. I is zero."""
    lmax = lmax_of(sky.b)
    if nside < 1 or nside.bit_count() != 1 or nside > MAX_NSIDE or highest_multipole(nside) < lmax:
        raise UserError(
            f"nside = {nside} must be a power of 2 up to {MAX_NSIDE} that resolves lmax = {lmax}."
        )
    windows = per_mode((gaussian_beam(instrument.fwhm_arcmin, lmax) * pixel_window(nside, lmax))[:, LMIN:])
    e_and_b = np.stack([np.zeros_like(sky.b) if sky.e is None else sky.e, sky.b], axis=1) * windows[:, None]
    for channel, label in enumerate(instrument.labels):
        q, u = stokes_maps(e_and_b[channel], nside)
        own = {
            "POLCCONV": "COSMO",
            "CHANNEL": label,
            "FREQ": (instrument.frequency_ghz[channel], "GHz"),
            "BNDWID": (instrument.bandwidth_ghz[channel], "GHz, top hat"),
            "FWHM": (instrument.fwhm_arcmin[channel], "arcmin, Gaussian; pixel window applied"),
            "BANDLIM": (lmax, f"no multipole above this; {'I and E are' if sky.e is None else 'I is'} zero"),
        }
        name = f"{channel:02d}_{re.sub(r'[^A-Za-z0-9.-]', '_', label)}.fits"
        yield (
            name,
            encode_maps({"I_STOKES": np.zeros_like(q), "Q_STOKES": q, "U_STOKES": u}, own | dict(cards)),
        )

"""A simulated sky as the files that an experiment would release."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
from scipy.linalg import helmert

from hpcsim.bmode.harmonics import LMIN, Modes, lmax_of, per_mode
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.instrument.windows import pixel_window
from hpcsim.bmode.io.fits import MAX_NSIDE, encode_maps
from hpcsim.bmode.sky.survey.footprint import at_nside
from hpcsim.bmode.transforms import highest_multipole, stokes_maps
from hpcsim.engine.errors import UserError


def _splits(sky: Modes, nulls: Modes | None) -> np.ndarray:
    """(split, channel, E and B, mode)."""
    mean, *rest = (
        np.stack([0 * m.b if m.e is None else m.e, m.b], axis=-2) for m in filter(None, (sky, nulls))
    )
    if not rest:
        return mean[None]
    count = len(rest[0]) + 1
    return mean + np.tensordot(helmert(count).T * count**0.5, rest[0], 1)


def channel_files(
    sky: Modes,
    instrument: Instrument,
    nside: int,
    cards: Mapping[str, Any],
    *,
    nulls: Modes | None = None,
    kept: np.ndarray | None = None,
) -> Iterator[tuple[str, bytes]]:
    """From harmonics (channel, mode) with no window: an IQU file for each channel and split, at its own beam.

    I is zero, and pixels that are not `kept` are UNSEEN.
    """
    lmax = lmax_of(sky.b)
    if nside < 1 or nside.bit_count() != 1 or nside > MAX_NSIDE or highest_multipole(nside) < lmax:
        raise UserError(
            f"nside = {nside} must be a power of 2 up to {MAX_NSIDE} that resolves lmax = {lmax}."
        )
    splits = (
        _splits(sky, nulls) * per_mode(instrument.beams(lmax) * pixel_window(nside, lmax)[LMIN:])[:, None]
    )
    seen = 1 if kept is None else np.where(at_nside(kept, nside), 1, np.nan)
    for (channel, label), split in product(enumerate(instrument.labels), range(len(splits))):
        q, u = stokes_maps(splits[split, channel], nside) * seen
        own = {
            "POLCCONV": "COSMO",
            "CHANNEL": label,
            "FREQ": (instrument.frequency_ghz[channel], "GHz"),
            "BNDWID": (instrument.bandwidth_ghz[channel], "GHz, top hat"),
            "FWHM": (instrument.fwhm_arcmin[channel], "arcmin; pixel window applied"),
            "BANDLIM": (lmax, f"no multipole above this; {'I and E are' if sky.e is None else 'I is'} zero"),
        } | ({"SPLIT": str(split + 1)} if nulls else {})
        name = (
            f"{channel:02d}_{re.sub(r'[^A-Za-z0-9.-]', '_', label)}{f'_split{split + 1}' * bool(nulls)}.fits"
        )
        yield name, encode_maps({"I_STOKES": abs(0 * q), "Q_STOKES": q, "U_STOKES": u}, own | dict(cards))

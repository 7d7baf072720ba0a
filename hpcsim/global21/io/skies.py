"""A user's HEALPix map of the radio sky."""

from pathlib import Path

import healpy as hp
import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.global21.io.columns import TO_KELVIN, typical_sky_k
from hpcsim.global21.sky.drift import NSIDE


def read_sky(path: Path, mhz: float) -> np.ndarray:
    """The first column, in K, as a Galactic RING map at NSIDE. Its frame and its level are tested on the data."""
    try:
        values, cards = hp.read_map(path, dtype=float, h=True)
    except (OSError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise UserError(f"{path} is truncated, or is no HEALPix FITS file ({error}).") from None
    header = {key: str(value).strip() for key, value in cards}
    if "ORDERING" not in header:
        raise UserError(f"{path} has no ORDERING. Add RING or NESTED to its header.")
    if bad := np.count_nonzero(~((values > 0) & (values < 1e20))):
        raise UserError(f"{path} has {bad} pixels that are UNSEEN or not positive. Give the whole sky.")
    values = hp.ud_grade(values, 4 * NSIDE) * TO_KELVIN.get(header.get("TUNIT1", "K").partition("_")[0], 1.0)
    if (
        frame := {"Q": "C", "EQ": "C", "C": "C", "E": "E"}.get(_frame(header.get("COORDSYS", "G")))
    ) is not None:
        values = hp.Rotator(coord=[frame, "G"]).rotate_map_pixel(values)
    values, height = hp.ud_grade(values, NSIDE), abs(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))[2])
    if not 0.3 < np.median(values) / (expected := typical_sky_k(mhz)) < 3 or values.min() < 3:
        raise UserError(
            f"{path} has a median of {np.median(values):.4g}, where the sky at {mhz:g} MHz has about {expected:.0f} K. "
            "Give it in K, with its monopole, under its frequency in MHz."
        )
    if np.log(values[height < 0.17]).mean() < np.log(values[height > 0.5]).mean() + 0.4:
        raise UserError(
            f"{path} is not brighter in the Galactic plane. Give its frame as COORDSYS = G, C or E."
        )
    return values


def _frame(card: str) -> str:
    return "EQ" if card.upper().startswith("EQ") else card.upper()[:1]

"""A user's spectra as arrays, with or without astropy's units."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.global21.io.spectrum import Spectrum, spectrum_of


def in_unit(name: str, values: Any, unit: str | None) -> np.ndarray:
    """Plain numbers are taken to be in `unit`, and None takes any. Masked values become NaN."""
    from astropy import units

    if isinstance(values, list | tuple):
        return np.array([in_unit(name, one, unit) for one in values])
    mask = getattr(values, "mask", False)
    if (own := getattr(values, "unit", None)) is not None:
        if unit == "h" and own.is_equivalent("deg"):
            unit = "hourangle"
        try:
            values = np.asarray(values, float) * own.to(unit or own)
        except units.UnitsError:
            raise UserError(f"{name} is in {own}, which cannot be converted to {unit}.") from None
    return np.where(mask, np.nan, np.asarray(values, float))


def spectra_of_arrays(frequency_mhz: Any, temperature_k: Any, weights: Any, lst_hours: Any) -> list[Spectrum]:
    """With a row for each spectrum, if there are several."""
    frequency, given = (
        in_unit("frequency_mhz", frequency_mhz, "MHz"),
        [in_unit("temperature_k", temperature_k, "K")],
    )
    given += [] if weights is None else [in_unit("weights", weights, None)]
    rows = [np.atleast_2d(array) for array in given]
    times = (
        np.full(len(rows[0]), np.nan) if lst_hours is None else in_unit("lst_hours", lst_hours, "h").ravel()
    )
    if frequency.ndim != 1 or any(array.shape != (len(times), len(frequency)) for array in rows):
        raise UserError(
            f"The arrays have the shapes {[a.shape for a in (frequency, *given)]}. Give each one value a channel, "
            "or for several spectra a row for each, and as many sidereal times."
        )
    if len(strays := times[(times < 0) | (times > 24)]):
        raise UserError(f"lst_hours holds {strays[0]:g}, which is not from 0 to 24 h. Divide degrees by 15.")
    lines = np.arange(1, len(frequency) + 1)
    return [
        replace(spectrum_of(Path("the arrays"), lines, frequency, *own), lst_hours=float(time))
        for time, *own in zip(times, *rows, strict=True)
    ]

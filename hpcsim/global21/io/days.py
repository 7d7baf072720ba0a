"""A user's spectra, side by side on a model's channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.global21.io.spectrum import Grid, Spectrum, on_grid

LEAST_CHANNELS = 24
_LEAST_IN_A_PIECE = 8  # channels of one spectrum, for its smooth part and its noise
_SAME_FREQUENCY = 2e-8  # relative: six decimals of a MHz
_SMOOTH_DEGREE = 6  # of the sky about which a spectrum is rough


@dataclass(frozen=True)
class Days:
    """Arrays are (spectrum, channel), and a weight of 0 is no data. Spectra of one `bin` see the same sky."""

    source: str
    frequency_mhz: np.ndarray
    spectra_k: np.ndarray
    weights: np.ndarray
    lst_hours: np.ndarray  # (spectrum), NaN where none is given
    bins: np.ndarray

    def only(self, chosen: np.ndarray) -> Days:
        names = ("spectra_k", "weights", "lst_hours", "bins")
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})

    def within(self, band_mhz: Sequence[float] | np.ndarray) -> Days:
        """Without the spectra that have too few channels there."""
        inside = (band_mhz[0] - 1e-6 <= self.frequency_mhz) & (self.frequency_mhz <= band_mhz[1] + 1e-6)
        weights = self.weights * inside
        return replace(self, weights=weights).only(np.count_nonzero(weights, axis=1) >= _LEAST_IN_A_PIECE)

    @property
    def has_enough(self) -> bool:
        return any(
            self.weights[self.bins == own].any(axis=0).sum() >= LEAST_CHANNELS for own in set(self.bins)
        )

    @property
    def turns(self) -> np.ndarray:
        """How many spectra of its bin came before each."""
        return np.array([np.sum(self.bins[:row] == own) for row, own in enumerate(self.bins)])


def _rows(spectrum: Spectrum, centres_mhz: np.ndarray) -> np.ndarray:
    stated = spectrum.frequency_mhz
    return np.searchsorted((stated[1:] + stated[:-1]) / 2, centres_mhz)


def _at_centres(spectrum: Spectrum, centres_mhz: np.ndarray, temperature_k: np.ndarray) -> np.ndarray:
    """Frequencies may lie off the grid because flagging moved them, or only because they were rounded in print.

    The sky is so steep that a few kHz tell which: the smoother spectrum is the right one.
    """
    from scipy.interpolate import CubicSpline

    stated, logs = np.log(spectrum.frequency_mhz[_rows(spectrum, centres_mhz)]), np.log(temperature_k)
    centres = np.log(centres_mhz)
    if len(logs) < LEAST_CHANNELS or np.allclose(stated, centres, rtol=0, atol=_SAME_FREQUENCY):
        return temperature_k
    moved = CubicSpline(stated, logs)(centres)
    jumps = [
        abs(np.diff(own - np.polynomial.Legendre.fit(centres, own, _SMOOTH_DEGREE)(centres))).mean()
        for own in (moved, logs)
    ]
    return np.exp(moved) if jumps[0] < jumps[1] else temperature_k


def days_on_grid(spectra: Sequence[Spectrum], grid: Grid, band_mhz: Sequence[float] | None) -> Days:
    source = spectra[0].path.name + " and others" * (len({one.path for one in spectra}) > 1)
    frequency = grid.frequency_mhz[grid.used]
    values, weights = np.zeros((2, len(spectra), len(frequency)))
    for row, spectrum in enumerate(spectra):
        if spectrum.weights.any():
            channels, temperature, _ = on_grid(spectrum, grid)
            values[row, channels] = _at_centres(spectrum, frequency[channels], temperature)
            # As given, so that the pieces of one spectrum keep their relative weights.
            weights[row, channels] = (
                spectrum.weights[_rows(spectrum, frequency[channels])]
                if spectrum.has_weights
                else grid.weights[grid.used][channels]
            )
    times = np.array([one.lst_hours for one in spectra])
    band = frequency[[0, -1]] if band_mhz is None else np.ravel(band_mhz)
    if len(band) != 2 or not band[0] < band[1]:
        raise UserError(f"band = {band_mhz} is no range. Give its low and its high end, in MHz.")
    days = Days(source, frequency, values, weights, times, np.zeros(len(times), int)).within(band)
    if not days.has_enough:
        raise UserError(
            f"{source} has no spectrum with data in {LEAST_CHANNELS} of the model's channels from {band[0]:g} "
            f"to {band[1]:g} MHz."
        )
    return days

"""One experiment: its channels, sky, antenna and noise, and the spectra that it records."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpcsim.global21.antenna import Antenna
from hpcsim.global21.foreground import Foreground
from hpcsim.global21.signal import SignalModel

Ranges = dict[str, tuple[float, float]]
NOISE_LEVEL = "noise_mK"


@dataclass(frozen=True)
class RadiometerNoise:
    """Eq. 26, with the width of one channel as the bandwidth."""

    hours: float
    channel_width_mhz: float

    @property
    def ranges(self) -> Ranges:
        return {}

    def lowest_k(self, foreground_k: np.ndarray) -> np.ndarray:
        return np.abs(foreground_k) / np.sqrt(self.channel_width_mhz * 1e6 * 3600 * self.hours)

    def scale(self, parameters: np.ndarray) -> np.ndarray:
        return np.ones(parameters.shape[:-1], parameters.dtype)


@dataclass(frozen=True)
class UniformNoise:
    """White noise with the same level in every channel. The level is a free parameter."""

    level_mk: tuple[float, float]

    @property
    def ranges(self) -> Ranges:
        return {NOISE_LEVEL: self.level_mk}

    def lowest_k(self, foreground_k: np.ndarray) -> np.ndarray:
        return np.full_like(foreground_k, self.level_mk[0] / 1000)

    def scale(self, parameters: np.ndarray) -> np.ndarray:
        """The level over `lowest_k`, from parameters that end with the level."""
        return parameters[..., -1] / self.level_mk[0]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """T = (T21 + T_fg) G + n (eq. 24), on the channels in use. `weights` divide the noise variance.

    A parameter vector holds the signal, the noise level if it is free, the foreground and the antenna.
    The first two are the `targets`, which are sampled; the others are `nuisances`, which are integrated out.
    """

    frequency_mhz: np.ndarray
    weights: np.ndarray
    signal: SignalModel
    foreground: Foreground
    foreground_ranges: Ranges
    antenna: Antenna
    noise: RadiometerNoise | UniformNoise

    @cached_property
    def ranges(self) -> Ranges:
        return self.signal.ranges | self.noise.ranges | self.foreground_ranges | self.antenna.ranges

    @property
    def names(self) -> list[str]:
        return list(self.ranges)

    @cached_property
    def bounds(self) -> np.ndarray:
        """(2, parameter): the low ends, then the high ends."""
        return np.array(list(self.ranges.values()), float).T

    @property
    def signal_count(self) -> int:
        return len(self.signal.ranges)

    @property
    def target_count(self) -> int:
        return self.signal_count + len(self.noise.ranges)

    @property
    def target_bounds(self) -> np.ndarray:
        return self.bounds[:, : self.target_count]

    @property
    def nuisance_bounds(self) -> np.ndarray:
        return self.bounds[:, self.target_count :]

    def on_channels(self, channels: np.ndarray, weights: np.ndarray | None = None) -> "Experiment":
        weights = self.weights[channels] if weights is None else weights
        return replace(self, frequency_mhz=self.frequency_mhz[channels], weights=weights)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """The first parameters, from their places in their ranges, 0 to 1."""
        low, high = self.bounds[:, : unit.shape[-1]].astype(unit.dtype)
        return low + (high - low) * unit

    def to_unit(self, parameters: np.ndarray) -> np.ndarray:
        low, high = self.bounds[:, : parameters.shape[-1]]
        return (parameters - low) / (high - low)

    def signal_k(self, parameters: np.ndarray, *, dtype: type = np.float32) -> np.ndarray:
        return self.signal.evaluate(self.frequency_mhz, parameters[..., : self.signal_count], dtype=dtype)

    def foreground_k(self, nuisances: np.ndarray) -> np.ndarray:
        return self.foreground.evaluate(self.frequency_mhz, nuisances[..., : len(self.foreground_ranges)])

    def gain(self, nuisances: np.ndarray) -> np.ndarray:
        return self.antenna.gain(self.frequency_mhz, nuisances[..., len(self.foreground_ranges) :])

    def lowest_noise_k(self, foreground_k: np.ndarray) -> np.ndarray:
        return self.noise.lowest_k(foreground_k) / np.sqrt(self.weights)

    def noise_k(self, parameters: np.ndarray) -> np.ndarray:
        """The standard deviation of each channel."""
        lowest = self.lowest_noise_k(self.foreground_k(parameters[..., self.target_count :]))
        return lowest * self.noise.scale(parameters[..., : self.target_count])[..., None]

    def spectrum_k(self, parameters: np.ndarray, *, with_signal: bool = True) -> np.ndarray:
        """Without noise: (..., channel)."""
        nuisances = parameters[..., self.target_count :]
        sky = self.foreground_k(nuisances) + (self.signal_k(parameters) if with_signal else 0)
        return sky * self.gain(nuisances)

    def nuisance_derivatives(self, nuisances: np.ndarray, sky_k: np.ndarray, gain: np.ndarray) -> np.ndarray:
        """Of the spectrum, where the sky and the gain are as given: (..., nuisance, channel)."""
        foreground, antenna = np.split(nuisances, [len(self.foreground_ranges)], axis=-1)
        return np.concatenate(
            [
                self.foreground.derivatives(self.frequency_mhz, foreground) * gain[..., None, :],
                self.antenna.derivatives(self.frequency_mhz, antenna) * sky_k[..., None, :],
            ],
            axis=-2,
        )

"""The forward model: an experiment's channels and its four parts, and the spectra that it records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpcsim.global21.parameters import Named, named
from hpcsim.global21.sky.parts import Foreground, Instrument, Noise, Ranges, Signal

_STEP = 1e-4  # of a range, for central differences
_FIT_STEPS = 12


def _differences(model: Callable[[Named], np.ndarray], parameters: Named, ranges: Ranges) -> np.ndarray:
    """(..., parameter, channel)"""

    def slope(name: str, step: float) -> np.ndarray:
        above, below = (model({**parameters, name: parameters[name] + shift}) for shift in (step, -step))
        return (above - below) / (2 * step)

    return np.stack([slope(name, _STEP * (high - low)) for name, (low, high) in ranges.items()], axis=-2)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """T = (T21 + T_fg) G + n (eq. 24), on the channels in use. `weights` divide the noise variance.

    The parts take parameters by name. Samplers and stores take vectors, which this class alone unpacks: the
    signal, the noise level if it is free, the foreground and the antenna. The first two are the `targets`,
    which are sampled; the others are `nuisances`, which are integrated out.
    """

    frequency_mhz: np.ndarray
    weights: np.ndarray
    signal: Signal
    signal_ranges: Ranges
    foreground: Foreground
    foreground_ranges: Ranges
    antenna: Instrument
    noise: Noise
    is_free: bool = False  # whether the foreground may lie outside its ranges, as a real one may

    @cached_property
    def ranges(self) -> Ranges:
        return {**self.signal_ranges, **self.noise.ranges, **self.foreground_ranges, **self.antenna.ranges}

    @property
    def names(self) -> list[str]:
        return list(self.ranges)

    @cached_property
    def bounds(self) -> np.ndarray:
        """(2, parameter): the low ends, then the high ends."""
        return np.array(list(self.ranges.values()), float).T

    @property
    def signal_count(self) -> int:
        return len(self.signal_ranges)

    @property
    def target_count(self) -> int:
        return self.signal_count + len(self.noise.ranges)

    @property
    def target_bounds(self) -> np.ndarray:
        return self.bounds[:, : self.target_count]

    @property
    def nuisance_bounds(self) -> np.ndarray:
        return self.bounds[:, self.target_count :]

    @property
    def is_foreground_bounded(self) -> bool:
        return getattr(self.foreground, "bounded", True) and not self.is_free

    def on_channels(self, channels: np.ndarray, weights: np.ndarray | None = None) -> Experiment:
        weights = self.weights[channels] if weights is None else weights
        return replace(self, frequency_mhz=self.frequency_mhz[channels], weights=weights)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """The first parameters, from their places in their ranges, 0 to 1."""
        low, high = self.bounds[:, : unit.shape[-1]].astype(unit.dtype)
        return low + (high - low) * unit

    def to_unit(self, parameters: np.ndarray) -> np.ndarray:
        low, high = self.bounds[:, : parameters.shape[-1]]
        return (parameters - low) / (high - low)

    def _of_foreground(self, nuisances: np.ndarray) -> Named:
        return named(self.foreground_ranges, nuisances)

    def _of_antenna(self, nuisances: np.ndarray) -> Named:
        return named(self.antenna.ranges, nuisances[..., len(self.foreground_ranges) :])

    def signal_k(
        self, parameters: np.ndarray, *, dtype: type = np.float32, at_mhz: np.ndarray | None = None
    ) -> np.ndarray:
        frequency = self.frequency_mhz if at_mhz is None else at_mhz
        return self.signal.evaluate(frequency, named(self.signal_ranges, parameters, dtype))

    def foreground_k(self, nuisances: np.ndarray) -> np.ndarray:
        return self.foreground.evaluate(self.frequency_mhz, self._of_foreground(nuisances))

    def gain(self, nuisances: np.ndarray) -> np.ndarray:
        return self.antenna.gain(self.frequency_mhz, self._of_antenna(nuisances))

    def lowest_noise_k(self, foreground_k: np.ndarray) -> np.ndarray:
        sigma = np.broadcast_to(self.noise.sigma_k(self.frequency_mhz, foreground_k), foreground_k.shape)
        return sigma / np.sqrt(self.weights)

    def noise_scale(self, targets: np.ndarray) -> np.ndarray:
        """The noise over its lowest level: (...)."""
        for low, _ in self.noise.ranges.values():
            return targets[..., self.signal_count] / low
        return np.ones(targets.shape[:-1], targets.dtype)

    def noise_k(self, parameters: np.ndarray) -> np.ndarray:
        """The standard deviation of each channel."""
        lowest = self.lowest_noise_k(self.foreground_k(parameters[..., self.target_count :]))
        return lowest * self.noise_scale(parameters)[..., None]

    def spectrum_k(self, parameters: np.ndarray, *, with_signal: bool = True) -> np.ndarray:
        """Without noise: (..., channel)."""
        nuisances = parameters[..., self.target_count :]
        sky = self.foreground_k(nuisances) + (self.signal_k(parameters) if with_signal else 0)
        return sky * self.gain(nuisances)

    def observe(
        self, parameters: np.ndarray, normals: np.ndarray | float, *, with_signal: bool = True
    ) -> np.ndarray:
        """With the noise that these standard normals (..., channel) stand for."""
        return self.spectrum_k(parameters, with_signal=with_signal) + self.noise_k(parameters) * normals

    def _derivatives(
        self, part: Foreground | Instrument, method: str, parameters: Named, ranges: Ranges
    ) -> np.ndarray:
        if own := getattr(part, "derivatives", None):
            return own(self.frequency_mhz, parameters)
        return _differences(
            lambda values: getattr(part, method)(self.frequency_mhz, values), parameters, ranges
        )

    def _foreground_derivatives(self, nuisances: np.ndarray) -> np.ndarray:
        return self._derivatives(
            self.foreground, "evaluate", self._of_foreground(nuisances), self.foreground_ranges
        )

    def nuisance_derivatives(self, nuisances: np.ndarray, sky_k: np.ndarray, gain: np.ndarray) -> np.ndarray:
        """Of the spectrum, where the sky and the gain are as given: (..., nuisance, channel)."""
        parts = [self._foreground_derivatives(nuisances) * gain[..., None, :]]
        if ranges := self.antenna.ranges:
            parts.append(
                self._derivatives(self.antenna, "gain", self._of_antenna(nuisances), ranges)
                * sky_k[..., None, :]
            )
        return np.concatenate(parts, axis=-2)

    def fit_foreground(self, sky_k: np.ndarray) -> np.ndarray:
        """(spectrum, parameter), by the part's own fit or else by Gauss-Newton from the middle of its ranges."""
        if own := getattr(self.foreground, "fit", None):
            found = own(self.frequency_mhz, sky_k)
            return np.concatenate([found[name] for name in self.foreground_ranges], axis=-1)
        low, high = self.nuisance_bounds[:, : len(self.foreground_ranges)]
        values, weight = np.tile((low + high) / 2, (len(sky_k), 1)), 1 / np.maximum(abs(sky_k), 1e-3)
        for _ in range(_FIT_STEPS):
            design = self._foreground_derivatives(values) * weight[:, None] * (high - low)[:, None]
            step = np.linalg.pinv(design.mT, 1e-9) @ ((sky_k - self.foreground_k(values)) * weight)[..., None]
            values = (values + step[..., 0] * (high - low)).clip(
                1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low
            )
        return values

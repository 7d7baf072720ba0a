"""The built-in noise."""

from dataclasses import dataclass

import numpy as np

from hpcsim.global21.sky.parts import Ranges


@dataclass(frozen=True)
class RadiometerNoise:
    """Eq. 26, with the width of one channel as the bandwidth."""

    hours: float
    channel_width_mhz: float

    @property
    def ranges(self) -> Ranges:
        return {}

    def sigma_k(self, frequency_mhz: np.ndarray, foreground_k: np.ndarray) -> np.ndarray:
        return np.abs(foreground_k) / np.sqrt(self.channel_width_mhz * 1e6 * 3600 * self.hours)


@dataclass(frozen=True)
class UniformNoise:
    """White noise with the same level in every channel. The level is a free parameter."""

    level_mk: tuple[float, float]

    @property
    def ranges(self) -> Ranges:
        return {"noise_mK": self.level_mk}

    def sigma_k(self, frequency_mhz: np.ndarray, foreground_k: np.ndarray) -> np.ndarray:
        return np.full_like(foreground_k, self.level_mk[0] / 1000)

"""The built-in effect of an instrument."""

from dataclasses import dataclass

import numpy as np

from hpcsim.bmode.harmonics import Modes
from hpcsim.bmode.instrument import Instrument


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Gaussian errors of gain and polarization angle, drawn for each realization."""

    gain_rms: float = 0.0  # of each channel, as a share
    angle_rms_deg: float = 0.0  # of each channel
    common_angle_rms_deg: float = 0.0
    common_gain_rms: float = 0.0
    common_angle_deg: float = 0.0  # the same in every realization

    @property
    def needs_e(self) -> bool:
        return bool(self.angle_rms_deg or self.common_angle_rms_deg or self.common_angle_deg)

    def apply(self, rng: np.random.Generator, instrument: Instrument, sky: Modes) -> Modes:
        each, common = (len(sky.b), len(instrument), 1), (len(sky.b), 1, 1)
        gain = rng.normal(1, self.gain_rms, each) * rng.normal(1, self.common_gain_rms, common)
        if sky.e is None:
            return Modes(gain * sky.b)
        degrees = rng.normal(self.common_angle_deg, self.angle_rms_deg, each)
        degrees += rng.normal(0, self.common_angle_rms_deg, common)
        cosine, sine = gain * np.cos(2 * np.radians(degrees)), gain * np.sin(2 * np.radians(degrees))
        return Modes(b=cosine * sky.b + sine * sky.e, e=cosine * sky.e - sine * sky.b)

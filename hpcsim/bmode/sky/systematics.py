"""How a real instrument differs from its table, drawn anew for each realization."""

from dataclasses import dataclass

import numpy as np

from hpcsim.bmode.harmonics import multipoles
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.sky.effects import Calibration

_LOWEST_KNEE = 0.05  # of the highest


@dataclass(frozen=True, kw_only=True)
class Systematics:
    """In a family, each is anything from absent to its full size. Otherwise it has just that size."""

    is_family: bool = False
    depth: float = 1.0  # the noise over the table's, in amplitude
    depth_error: float = 0.0  # the most by which a channel differs from that, as a share
    ell_knee: float = 0.0  # the highest of any channel, of 1/f noise beyond the table's
    alpha_knee: tuple[float, float] = (1.0, 3.0)
    calibration: Calibration | None = None

    def noise_factors(
        self, rng: np.random.Generator, instrument: Instrument, lmax: int, count: int
    ) -> np.ndarray:
        """On the noise's amplitude, (realization, channel, ell). Channels range from alike to independent."""

        def between(low: float, high: float, *, common: float | None = None) -> np.ndarray:
            shared, spread = rng.uniform(low, high, (count, 1, 1)), rng.uniform(-0.25, 1.25, (count, 1, 1))
            shared = shared if common is None else np.full_like(shared, common)
            return shared + spread.clip(0, 1) * (rng.uniform(low, high, (count, len(instrument), 1)) - shared)

        depth = self.depth * (1 + self.depth_error * between(-1.1, 1.1).clip(-1, 1))
        knee, slope = self.ell_knee * between(0, 1, common=1), between(*self.alpha_knee)
        if self.is_family:
            draw = rng.uniform(-0.2, 2.2, (count, 1, 1))
            knee *= _LOWEST_KNEE ** draw.clip(0) * (draw < 1)
        return depth * np.sqrt(1 + (knee / multipoles(lmax)) ** slope / instrument.noise_shape(lmax))

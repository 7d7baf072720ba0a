"""The built-in noise."""

from functools import lru_cache

import numpy as np

from hpcsim.bmode.harmonics import Modes, per_mode
from hpcsim.bmode.instrument import Instrument
from hpcsim.engine.streams import normals


@lru_cache(maxsize=1)
def _deviations(instrument: Instrument, lmax: int) -> np.ndarray:
    return per_mode(np.sqrt(instrument.noise_spectra(lmax))).astype(np.float32)


class WhiteNoise:
    """Even over the sky, at the depths of the instrument's table, in float32."""

    def draw(
        self, rng: np.random.Generator, instrument: Instrument, lmax: int, count: int, *, with_e: bool
    ) -> Modes:
        sigma = _deviations(instrument, lmax)

        def field() -> np.ndarray:
            noise = normals(rng, count, sigma.size).reshape(count, *sigma.shape)
            noise *= sigma
            return noise

        return Modes(field(), field() if with_e else None)

"""The needlet ILC as a `Cleaner`. It takes the table's noise as known, and allows for no residual."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hpcsim.bmode.inference.cleaning.cleaner import CleanedMaps, with_known_noise
from hpcsim.bmode.needlets import needlet_ilc, needlet_noise
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.survey.coverage import ObservedAlm


@dataclass(frozen=True)
class NeedletCleaner:
    """`bias` is the share of the modes that the weights take, and so about the error of the noise's level."""

    observatory: Observatory
    bias: float

    def noise(self, b: np.ndarray) -> np.ndarray:
        """N_ell that is left of one sky (channel, mode)."""
        own = self.observatory
        pattern = own.mask_weights**2 * own.coverage.unevenness(own.nside)
        return needlet_noise(b, own.nside, own.noise, bias=self.bias, pattern=pattern)

    def __call__(self, skies: ObservedAlm, /) -> Iterator[CleanedMaps]:
        cleaned = needlet_ilc(skies.pure.b, self.observatory.nside, bias=self.bias)
        noise = np.array(list(map(self.noise, skies.pure.b)))
        yield with_known_noise(self.observatory.coverage, cleaned, noise, self.bias)

"""What a sky is observed with: an instrument, a resolution and a mask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcsim.bmode.harmonics import multipoles
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.transforms import Transform, transform
from hpcsim.bmode.windows import gaussian_beam, pixel_window


@dataclass(frozen=True, kw_only=True)
class Observatory:
    """`footprint` gives the apodised mask, which may mean reading a file. None is the full sky."""

    instrument: Instrument
    nside: int
    lmax: int
    beam_fwhm_deg: float
    footprint: Callable[[], np.ndarray] | None = None

    @property
    def ell(self) -> np.ndarray:
        return multipoles(self.lmax)

    @property
    def sphere(self) -> Transform:
        return transform(self.nside, self.lmax)

    @cached_property
    def noise(self) -> np.ndarray:
        """The table's N_ell (channel, ell)."""
        return self.instrument.noise_spectra(self.lmax)

    @cached_property
    def window(self) -> np.ndarray:
        """Beam times pixel window, from ell = 0."""
        return gaussian_beam(60 * self.beam_fwhm_deg, self.lmax) * pixel_window(self.nside, self.lmax)

    @property
    def is_masked(self) -> bool:
        return self.footprint is not None

    @cached_property
    def mask_weights(self) -> np.ndarray:
        return self.footprint() if self.footprint else np.ones(12 * self.nside**2)

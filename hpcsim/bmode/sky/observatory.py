"""What a sky is observed with: an instrument, a resolution and a footprint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcsim.bmode.harmonics import LMIN, Modes, multipoles
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.instrument.windows import gaussian_beam, pixel_window
from hpcsim.bmode.sky.survey.coverage import CutSky, ObservedAlm, WholeSky, reach_of
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.bmode.transforms import Transform, transform


@dataclass(frozen=True, kw_only=True)
class Observatory:
    """`cut` may mean reading files, so it is called when first needed. None is the whole sky, with even noise."""

    instrument: Instrument
    nside: int
    lmax: int
    beam_fwhm_deg: float
    lmin: int | None = None
    splits: int = 1
    cut: Callable[[], CutSky] | None = None

    @property
    def ell(self) -> np.ndarray:
        return multipoles(self.lmax)

    @property
    def reach(self) -> int:
        """The highest multipole that is simulated."""
        return reach_of(self.lmax) if self.cut else self.lmax

    @property
    def sphere(self) -> Transform:
        return transform(self.nside, self.lmax)

    @cached_property
    def coverage(self) -> WholeSky:
        return self.cut() if self.cut else WholeSky(Scales(self.lmin or LMIN, self.lmax))

    @property
    def scales(self) -> Scales:
        return self.coverage.scales

    @cached_property
    def beams(self) -> np.ndarray:
        """(channel, ell), as far as the reach."""
        return self.instrument.beams(self.reach)

    @cached_property
    def noise(self) -> np.ndarray:
        """N_ell (channel, ell) of the table and the hits."""
        return self.instrument.noise_spectra(self.lmax) * self.coverage.noise_factors

    @cached_property
    def window(self) -> np.ndarray:
        """The common beam times the pixel window, from ell = 0 to the reach."""
        return gaussian_beam(60 * self.beam_fwhm_deg, self.reach) * pixel_window(self.nside, self.reach)

    def see(self, sky: Modes) -> ObservedAlm:
        """A simulated sky (sky, channel, mode) with no beam or window."""
        return self.coverage.see(sky, self.beams)

    @cached_property
    def mask_weights(self) -> np.ndarray:
        return self.coverage.weights(self.nside)

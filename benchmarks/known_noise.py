"""hpcsim's spectrum and likelihood for a map that needs no cleaning, and whose noise is known."""

import numpy as np

from hpcsim.bmode.inference.cleaning.cleaner import with_known_noise
from hpcsim.bmode.inference.spectra.weighted import WeightedSpectrum
from hpcsim.bmode.sky.survey.coverage import CutSky
from hpcsim.bmode.sky.survey.footprint import HITS_NSIDE, Footprint, Survey


def cut_sky(kept, hits=None, *, lmin=None, lmax=47):
    hits = np.ones(12 * HITS_NSIDE**2, np.float32) if hits is None else hits
    return CutSky(Footprint.of(Survey(kept, hits[None]), lmin, lmax))


class KnownNoise:
    """`noise` (ell) is on the sky, and `spread` is the uncertainty of its level."""

    def __init__(self, coverage, noise, spread=1e-3):
        self.coverage, self.noise, self.spread, self.spectrum = (
            coverage,
            noise,
            spread,
            WeightedSpectrum(coverage),
        )

    def __call__(self, b):
        """From pure harmonics (mode)."""
        return self.spectrum(with_known_noise(self.coverage, b[None], self.noise[None], self.spread))[0]

"""hpcsim's spectrum and likelihood for a map that needs no cleaning, and whose noise is known."""

import numpy as np
import torch

from hpcsim.bmode.grid import NODES, Grid
from hpcsim.bmode.inference.cleaning.weighted import WeightedSpectrum
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky
from hpcsim.bmode.sky.coverage import CutSky
from hpcsim.bmode.sky.footprint import HITS_NSIDE, Footprint, Survey


def cut_sky(kept, hits=None, *, lmin=None, lmax=47):
    hits = np.ones(12 * HITS_NSIDE**2, np.float32) if hits is None else hits
    return CutSky(Footprint.of(Survey(kept, hits[None]), lmin, lmax))


class KnownNoise:
    """`noise` (ell) is on the sky, and `spread` is the uncertainty of its level."""

    def __init__(self, coverage, noise, spread=1e-3):
        scales, low, grid = coverage.scales, coverage.low, Grid(coverage.scales.lmax)
        self.coverage, self.spectrum = (
            coverage,
            WeightedSpectrum(grid, scales, coverage.patterns(grid.theta, len(grid.phi))),
        )
        self.decoupling, white = (
            coverage.decoupling(scales.low_steps),
            low.response * (low.spread @ noise) @ low.response.T,
        )
        windows = self.decoupling @ coverage.coupling
        self.known = {
            "multipoles": np.array([scales.lmin, scales.lmax, scales.width]),
            "response": low.response,
            "spread": low.spread,
            "uncertain": np.array([0 * white, white]),
            "certain": 0 * white,
            "low_spreads": np.full(2, spread),
            "high_windows": windows,
            "high_parts": np.array([windows @ noise, 0 * windows @ noise]),
            "high_spreads": np.full(3, spread),
            "gain_rms": np.zeros(()),
        }

    def __call__(self, b):
        """From pure harmonics (mode)."""
        weights, decoupling = self.coverage.low.weights, self.decoupling[:, self.coverage.scales.high]
        filtered, even = self.spectrum.filtered(torch.tensor(1e3 * b[None]).float()), torch.ones(1, NODES)
        power, scatter = (tensor[0].double().numpy() for tensor in self.spectrum(filtered, even, even))
        return CleanedSky(
            low=weights @ b[: weights.shape[1]],
            high=decoupling @ power / 1e6 - self.known["high_parts"][0],
            high_scatter=decoupling @ scatter @ decoupling.T,
            **self.known,
        )

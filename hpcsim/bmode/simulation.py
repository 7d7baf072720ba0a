"""Drawing skies: the CMB, the noise and the foregrounds of a set, as B harmonics under the common window."""

from functools import cached_property

import numpy as np

from hpcsim.bmode.galaxy import random_galaxy
from hpcsim.bmode.harmonics import LMIN, per_mode
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.pysm import pysm_sky
from hpcsim.bmode.sets import SkySet
from hpcsim.bmode.theory import Theory
from hpcsim.engine.streams import normals, stream

BLOCK = 10  # realizations that share a random stream; part of the stored format


def blocks(rows: range) -> list[range]:
    """Rows that start at a multiple of BLOCK, a stream's worth at a time."""
    assert rows.start % BLOCK == 0
    return [range(start, min(start + BLOCK, rows.stop)) for start in range(rows.start, rows.stop, BLOCK)]


class Simulator:
    """`window` is from ell = 0. The CMB and the noise come in float32, for one block at a time."""

    def __init__(self, observatory: Observatory, sky_set: SkySet, theory: Theory, window: np.ndarray) -> None:
        self.observatory, self.set, self.theory, self.window = observatory, sky_set, theory, window[LMIN:]

    def _stream(self, component: str, block: range) -> np.random.Generator:
        return stream(self.set.seed, self.set.name, component, block.start // BLOCK)

    def cmb(self, block: range, r: np.ndarray) -> np.ndarray:
        """(realization, mode)"""
        sigma = np.sqrt(self.theory.spectrum(r, lensing=self.set.lensing)) * self.window
        sigma = per_mode(sigma.astype(np.float32))
        return normals(self._stream("cmb", block), *sigma.shape) * sigma

    @cached_property
    def _noise_sigma(self) -> np.ndarray:
        return per_mode(np.sqrt(self.observatory.noise) * self.window).astype(np.float32)

    def noise(self, block: range) -> np.ndarray:
        """(realization, channel, mode)"""
        sigma = self._noise_sigma
        noise = normals(self._stream("noise", block), len(block), sigma.size).reshape(-1, *sigma.shape)
        noise *= sigma
        if scatter := self.set.noise_scatter:
            depth = self._stream("depth", block).uniform(1 - scatter, 1 + scatter, (*noise.shape[:2], 1))
            noise *= depth.astype(np.float32)
        return noise


def foreground(observatory: Observatory, sky_set: SkySet, model: int) -> np.ndarray:
    """(channel, mode) in float64."""
    instrument, lmax = observatory.instrument, observatory.lmax
    name, draw = sky_set.foregrounds[model // sky_set.draws], model % sky_set.draws
    if name == "random":
        alm = random_galaxy(stream(sky_set.seed, sky_set.name, "galaxy", draw), instrument, lmax)
    elif name == "synthetic":  # a member of about median difficulty, the same for every seed
        alm = random_galaxy(stream(0, "synthetic", "galaxy", 1 + draw), instrument, lmax)
    else:
        nside = observatory.job.sky.pysm_nside
        alm = pysm_sky(name, instrument, lmax, nside=nside, seed=sky_set.seed, draws=sky_set.draws)[0][draw]
    return alm * observatory.mode_window

"""The network of `robust`: from the channel differences to a cleaned map and that map's error."""

from typing import NamedTuple

import healpy as hp
import numpy as np
import torch
from torch import Tensor, nn

from hpcsim.bmode.grid import Grid
from hpcsim.bmode.harmonics import count_modes
from hpcsim.bmode.inference.cleaning.judge import Errors, Judge
from hpcsim.bmode.inference.cleaning.neighbourhoods import Neighbourhoods
from hpcsim.bmode.inference.cleaning.separation import Separated, count_components
from hpcsim.bmode.inference.cleaning.weigher import Weigher
from hpcsim.bmode.inference.cleaning.weighted import WeightedSpectrum
from hpcsim.bmode.inference.spectra import last_low_multipole

_INSIDE = 0.8  # of a low mode's power, for it to count under a mask


class Cleaned(NamedTuple):
    b: Tensor  # (sky, mode), in the units of `Separated`
    filtered: Tensor  # its map at the high multipoles
    errors: Errors


def _kept_modes(probes: Tensor, area: np.ndarray) -> np.ndarray:
    """(mode, kept): the combinations of low modes that lie mostly in an area, and at least a quarter of all."""
    maps = probes.numpy().swapaxes(0, 1).reshape(probes.shape[1], -1)
    inside, vectors = np.linalg.eigh((4 * np.pi * (maps.conj() * area.ravel()) @ maps.T).real.astype(float))
    kept = inside >= min(_INSIDE, np.quantile(inside, 0.75))
    return np.eye(len(kept)) if kept.all() else vectors[:, kept]


class Cleaner(nn.Module):
    """`mask` is a RING map. The whole sky is cleaned, and the mask says where the result counts."""

    def __init__(self, ghz: np.ndarray, lmax: int, width: int, mask: np.ndarray | None = None) -> None:
        super().__init__()
        self.grid = grid = Grid(lmax)
        self.last_low, components = last_low_multipole(lmax), count_components(len(ghz))
        angles = np.meshgrid(grid.theta, grid.phi, indexing="ij")
        kept = np.ones(angles[0].shape) if mask is None else hp.get_interp_val(mask, *angles)
        probes = grid.synthesize(1j * torch.eye(count_modes(self.last_low), count_modes(lmax))[None])[0]
        self.basis = _kept_modes(probes, grid.in_patches(kept**2) * grid.area.numpy())
        self.spectrum = WeightedSpectrum(grid, self.last_low, kept)
        self.neighbourhoods = Neighbourhoods(grid, ghz)
        self.weigher, self.judge = Weigher(components, width), Judge(self.spectrum, probes, components, width)

    def forward(self, sky: Separated) -> Cleaned:
        view, grid = self.neighbourhoods(sky), self.grid
        weights, *state = self.weigher(sky, view, grid.node_area)
        corners = grid.at_corners(weights.flatten(2)) @ torch.view_as_real(view.fields).flatten(3)
        correction = (corners.unflatten(3, (-1, 2)) * grid.blend[..., None]).sum(2, keepdim=True)
        b = sky.rest + grid.analyze(torch.view_as_complex(correction), grid.lmax)[:, 0].imag
        filtered = self.spectrum.filtered(b.detach())
        return Cleaned(b, filtered, self.judge(sky, view, weights, filtered, *state))

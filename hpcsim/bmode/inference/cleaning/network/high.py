"""The map above the low multipoles, and how its power is shared among the nodes."""

import numpy as np
import torch
from torch import Tensor

from hpcsim.bmode.harmonics import LMIN, multipoles, per_mode
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.grid import Grid, Tables
from hpcsim.bmode.inference.cleaning.network.neighbourhoods import rising
from hpcsim.bmode.sky.survey.coverage import Patterns
from hpcsim.bmode.sky.survey.scales import Scales


class HighBlock(Tables):
    """Of the pure harmonics. `passing` (ell) is its filter."""

    _filter: Tensor
    extension: Tensor  # (node, node): fills in those outside the footprint
    shares: Tensor  # (ell): of the filtered map's power, for a white sky
    pattern: Tensor  # (patch, pixel): the power of signal and noise together, with a mean of 1
    area: Tensor  # (node): the shares of the signal's power
    noise_area: Tensor  # (node, 1 or channel): the same for the noise

    def __init__(self, grid: Grid, scales: Scales, patterns: Patterns) -> None:
        super().__init__()
        self.grid, ell, last_low = grid, multipoles(grid.lmax), scales.last_low
        self.passing = rising(grid.lmax, max(last_low - tuning.RAMP, scales.lmin - 1, LMIN), last_low + 1)
        self.passing *= np.minimum(tuning.EVEN_LMAX / ell, 1)
        powers = self.passing**2 * (2 * ell + 1) / (4 * np.pi)
        self._unit_power = float(powers.sum())
        self.keep(
            _filter=per_mode(self.passing),
            extension=grid.extension(patterns.signal),
            shares=powers / powers.sum(),
            pattern=grid.in_patches(patterns.total),
            area=grid.node_shares(patterns.signal),
            noise_area=np.transpose([grid.node_shares(noise) for noise in patterns.noise]),
        )

    def filtered(self, b: Tensor) -> Tensor:
        """Q + iU (sky, patch, 1, pixel) of B harmonics without their low multipoles."""
        return self.grid.synthesize((1j * b * self._filter)[:, None])

    def stokes(self, b: Tensor) -> Tensor:
        """The same as (sky, patch, pixel, Q and U), scaled so that the mean of Q² + U² is a white sky's C_ell."""
        return torch.view_as_real(self.filtered(b)[:, :, 0]) / self._unit_power**0.5

    def mean(self, values: Tensor, weights: Tensor) -> Tensor:
        """(sky, 1) from (sky, node), as a spectrum under these weights sees them."""
        shares = weights**2 * self.area
        return (shares * values).sum(1, keepdim=True) / shares.sum(1, keepdim=True)

"""The network of `robust`: from the channel differences to a cleaned map and that map's error."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpcsim.bmode.harmonics import per_mode
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.grid import Grid, Tables
from hpcsim.bmode.inference.cleaning.network.high import HighBlock
from hpcsim.bmode.inference.cleaning.network.low import LowBlock
from hpcsim.bmode.inference.cleaning.network.neighbourhoods import Neighbourhoods, needlet_bands
from hpcsim.bmode.inference.cleaning.network.residual import Errors, ResidualModel
from hpcsim.bmode.inference.cleaning.network.weights import WeightNetwork
from hpcsim.bmode.inference.cleaning.separation import Separated, count_components, map_unit
from hpcsim.bmode.sky.observatory import Observatory


class Cleaned(NamedTuple):
    b: Tensor  # (sky, mode): pure, in the units of `Separated`
    low: Tensor  # (sky, low mode)
    errors: Errors


class Network(Tables):
    _ratios: Tensor  # (patch, pure map and sky, pixel): from the plain map to these
    _bands: Tensor
    _edge_loss: Tensor

    def __init__(self, observatory: Observatory, width: int) -> None:
        super().__init__()
        coverage, ghz = observatory.coverage, observatory.instrument.frequency_ghz
        self.grid, self.scales = grid, scales = Grid(observatory.lmax), coverage.scales
        patterns, components = coverage.patterns(grid.theta, len(grid.phi)), count_components(len(ghz))
        self.high = HighBlock(grid, scales, patterns)
        self.low = LowBlock(grid, coverage) if scales.has_low else None
        self.neighbourhoods = Neighbourhoods(grid, scales, patterns.plain_noise, ghz)
        self.weights = WeightNetwork(self.neighbourhoods, components, width)
        lensing = tuning.LENSING_LEVEL / map_unit(observatory) ** 2
        self.residual = ResidualModel(self.high, self.low, scales, components, width, lensing)
        self.keep(
            _ratios=grid.in_patches(patterns.ratios[: 1 + scales.has_low].transpose(1, 2, 0)),
            _bands=per_mode(needlet_bands(scales)),
            _edge_loss=per_mode(coverage.edge_loss),
        )

    def forward(self, sky: Separated) -> Cleaned:
        """The weights' mean acts on the pure harmonics, and only what varies over the sky on the plain maps."""
        view, grid, area = self.neighbourhoods(sky), self.grid, self.high.area
        found = self.weights(sky, view, area)
        mean = torch.einsum("n,snbc->sbc", area, found.weights)
        even = sky.ilc_alm + (mean @ sky.pure_b * self._bands).sum(1)
        corners = grid.at_corners((found.weights - mean[:, None]).flatten(2))
        corners = corners @ torch.view_as_real(view.fields).flatten(3)
        varying = (corners.unflatten(3, (-1, 2)) * grid.blend[..., None]).sum(2, keepdim=True)
        alm = grid.analyze(torch.view_as_complex(varying * self._ratios[..., None]), grid.lmax).imag
        b, low = even + alm[:, 0] * self._edge_loss, even[:, :0]
        if self.low:
            low = (
                self.low.of_pure(even[:, None], sky.noise_shape)
                + self.low.of_sky(alm[:, -1:], sky.noise_shape)
            )[:, 0]
        return Cleaned(b, low, self.residual(sky, view, found))

"""The network's first half: weights that vary over the sky. It sees no map that holds the CMB.

Around a node where the differences have the covariance C, the best weights are C^-1 n - slopes, where -n is their
noise's covariance with the map that has no foreground. But C is measured on few modes, and the slopes of faint
differences are uncertain, so the network gates each term.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.grid import NODES
from hpcsim.bmode.inference.cleaning.network.layers import Layers, quiet_linear
from hpcsim.bmode.inference.cleaning.network.neighbourhoods import BANDS, Neighbourhoods, View
from hpcsim.bmode.inference.cleaning.separation import SLOPES, Separated


class Weights(NamedTuple):
    weights: Tensor  # (sky, node, band, component), to add to the ILC's
    state: Tensor  # (sky, node, width)


class WeightNetwork(nn.Module):
    def __init__(self, neighbourhoods: Neighbourhoods, components: int, width: int) -> None:
        super().__init__()
        places, self._used, _ = neighbourhoods.layout
        uses, (local, overall) = sum(map(len, self._used)), neighbourhoods.count_features(components)
        self._sizes = [uses * components, uses * components, BANDS * components]
        self.overall_in = nn.Sequential(nn.Linear(overall, width), nn.SiLU(), nn.Linear(width, width))
        self.slopes = quiet_linear(width, (SLOPES - 1) * components)
        self.local_in = nn.Linear(local + len(places) * components, width)
        self.layers, self.gates = Layers(width, 3), quiet_linear(width, sum(self._sizes))

    def _change(self, sky: Separated, overall: Tensor) -> Tensor:
        """From the fitted slopes to the true ones, (sky, component). The brighter a difference, the less it may be."""
        fitted, best, typical = sky.slopes.tensor_split([1, 2], dim=1)
        ways = torch.cat([best - fitted, (typical - best) / sky.power[:, None]], dim=1)
        return ways[:, 0] + (self.slopes(silu(overall)).view_as(ways) * ways).sum(1)

    def forward(self, sky: Separated, view: View, area: Tensor) -> Weights:
        overall = self.overall_in(view.overall)
        change = self._change(sky, overall)
        unbiased = sky.weights[:, :1] - change[:, None] @ sky.weights[:, 1:]
        noise = -(sky.weights[:, 1:] @ (view.local_noise * unbiased).mT).permute(1, 2, 0)
        whitened = (view.whitening * noise.repeat_interleave(NODES, dim=2)).sum(
            1
        )  # (component, neighbourhood, place)
        changes = change.T.repeat_interleave(NODES, dim=1)
        features = torch.cat([view.local, whitened.detach().asinh().flatten(0, 1)])
        hidden, active = self.layers(
            self.local_in(features.T).unflatten(0, (-1, NODES)) + overall[:, None], area
        )
        gates = torch.addmm(self.gates.bias[:, None], self.gates.weight, active.flatten(0, 1).T)
        wiener, free, direct = (iter(part.split(len(changes))) for part in gates.split(self._sizes))
        bands = []
        for used in self._used:
            weights = -(1 + next(direct)) * changes
            for index in used:
                gated = (1 / len(used) + tuning.WIENER_GATE * next(wiener)) * whitened[:, index]
                gated = gated + tuning.FREE_GATE * next(free)
                weights = weights + (gated[:, None] * view.whitening[:, :, index]).sum(0)
            bands.append(weights)
        return Weights(torch.stack(bands).permute(2, 0, 1).unflatten(0, (-1, NODES)), hidden)

"""The network's second half: the cleaned map's error.

The noise's part follows from the weights, and the network only corrects it. For the foregrounds' part it also sees
how the cleaned power varies over the sky, but not its level: that is the CMB's.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpcsim.bmode.grid import NODES, Tables
from hpcsim.bmode.harmonics import degrees_and_orders, multipoles, per_mode
from hpcsim.bmode.inference.cleaning.layers import Layers, quiet_linear
from hpcsim.bmode.inference.cleaning.neighbourhoods import BANDS, View, needlet_bands
from hpcsim.bmode.inference.cleaning.separation import Separated
from hpcsim.bmode.inference.cleaning.weighted import WeightedSpectrum
from hpcsim.bmode.inference.spectra import last_low_multipole

_PATTERN_DEG = (18, 45)  # FWHM


class Errors(NamedTuple):
    """Of a batch, in the units of `Separated`. Three covariances add up to that of the low modes."""

    lowest: Tensor  # (sky, low mode, low mode): what falls steeply with ell, as tensor modes do
    upper: Tensor  # what is nearly white, as lensing is
    fitted: Tensor  # from the error of the ILC's weights
    low_spreads: Tensor  # (sky, 2): how uncertain the levels of `lowest` and `upper` are, as shares
    variance: Tensor  # (sky, node): the error's power at the high multipoles
    weights: Tensor  # (sky, node): for the spectrum there
    high: Tensor  # (sky, noise and foreground, high ell): the error's spectrum, under `weights`
    high_spreads: Tensor  # (sky, 3): see `level_covariance`


class _Local(NamedTuple):
    """The network's output at the nodes, (sky, node, value)."""

    templates: Tensor
    noise: Tensor  # in each band
    residual: Tensor  # of the foregrounds in each band, and then a steep part


class _Overall(NamedTuple):
    """Its output for the whole sky, (sky, value)."""

    templates: Tensor
    steepness: Tensor
    shape: Tensor  # of the foregrounds' spectrum at high ell: a polynomial in log ell
    ringing: Tensor  # its height and its reach
    noise: Tensor
    low_spreads: Tensor
    high_spreads: Tensor


class Judge(Tables):
    """`probes` are the maps (patch, low mode, pixel) of the low B modes."""

    _gram: Tensor  # (node, low mode x low mode): the covariance of white noise around each node
    _low_bands: Tensor
    _low_ell: Tensor
    _low_index: Tensor
    _powers: Tensor
    _to_end: Tensor
    _kernels: Tensor

    def __init__(self, spectrum: WeightedSpectrum, probes: Tensor, components: int, width: int) -> None:
        super().__init__()
        self.spectrum, self.grid = spectrum, (grid := spectrum.grid)
        self._last_low = last_low = last_low_multipole(grid.lmax)
        self._local_sizes = [components, BANDS, BANDS + 1]
        self._overall_sizes = [components + 1, 1, 3, 2, 1, 2, 3]
        self.pattern_in, self.layers = nn.Linear(BANDS + len(_PATTERN_DEG), width), Layers(width, 2)
        self.local_out = quiet_linear(width, sum(self._local_sizes))
        self.overall_out = nn.Sequential(
            nn.Linear(2 * width, width), nn.SiLU(), quiet_linear(width, sum(self._overall_sizes))
        )
        shares = (4 * np.pi * grid.blend * grid.area[:, None]).to(probes.dtype)
        gram = torch.einsum("pcx,pax,pbx->pcab", shares, probes.conj(), probes).real
        low_ell, high_ell = degrees_and_orders(last_low)[0], multipoles(grid.lmax)[last_low - 1 :]
        first_band = per_mode(needlet_bands(grid.lmax)[0, : last_low - 1])
        self.keep(
            _gram=grid.to_nodes(gram.flatten(2)).numpy(),
            _low_bands=np.array([first_band, 1 - first_band]),
            _low_ell=np.log(low_ell / 5),
            _low_index=low_ell - 2,
            _powers=np.log(high_ell / np.sqrt(high_ell[0] * grid.lmax)) ** np.arange(3)[:, None],
            _to_end=grid.lmax - high_ell.astype(float),
            _kernels=np.array([grid.smoothing(fwhm) for fwhm in _PATTERN_DEG]),
        )

    def _outputs(
        self, hidden: Tensor, overall: Tensor, noise: Tensor, filtered: Tensor
    ) -> tuple[_Local, _Overall]:
        power, area = (self.spectrum.power(filtered) * self.grid.area).sum(2), self.grid.node_area
        excess = (self._kernels @ power.T).permute(2, 1, 0) - noise[..., -1:]
        pattern = (excess - excess.quantile(0.3, dim=1, keepdim=True)).asinh()
        active = self.layers(hidden + self.pattern_in(torch.cat([pattern, noise.log()], dim=2)), area)[1]
        whole = self.overall_out(torch.cat([area @ active, overall], dim=1)).split(self._overall_sizes, 1)
        return _Local(*self.local_out(active).split(self._local_sizes, 2)), _Overall(*whole)

    def _templates(self, sky: Separated, view: View, local: _Local, overall: _Overall) -> Tensor:
        """Parts of each difference, and of E, that may be left in the map, (sky, template, low mode)."""
        first, second, _ = torch.view_as_real(view.fields).chunk(BANDS, dim=2)
        parts = first.add(second, alpha=0.5) * self.grid.interpolate(local.templates.sigmoid())[..., None]
        modes = self.grid.analyze(torch.view_as_complex(parts), self._last_low).imag
        modes = torch.cat([modes * view.band_power[:, 1, :, None].rsqrt(), 5 * sky.templates[:, -1:]], dim=1)
        return modes * (2 * overall.templates[..., None] - 2).clamp(max=5).exp()

    def _low(self, maps: Tensor, shapes: Tensor, overall: _Overall) -> tuple[Tensor, Tensor]:
        """From maps (sky, node, 3) of the power in the first band, in the second, and in a steep part."""
        blocks = (maps.mT.contiguous() @ self._gram).unflatten(2, (len(self._low_ell), -1))
        steep = torch.exp(self._low_ell * (0.5 * overall.steepness.tanh() - 1.25))
        profiles = *(shapes[:, :2, self._low_index] * self._low_bands).sqrt().unbind(1), steep
        first, second, red = (
            block * profile[:, None] * profile[..., None]
            for block, profile in zip(blocks.unbind(1), profiles, strict=True)
        )
        return first + red, second

    def _high(self, maps: Tensor, weights: Tensor, noise_shape: Tensor, overall: _Overall) -> Tensor:
        """The spectra that the weights leave of the maps (sky, node, noise and foreground) of the error's power."""
        noise, residual = self.spectrum.mean(maps, weights).split(1, dim=1)
        # The last multipoles cannot be kept to a part of the sky, so there the plane's error rings through.
        unseen = (self.grid.node_area @ maps).sum(1, keepdim=True) - noise - residual
        height, reach = (2 * overall.ringing.tanh()).exp().split(1, dim=1)
        ringing = 0.3 * unseen.clamp(min=0) * height * torch.exp(-self._to_end / (2 * reach))
        shape = (overall.shape @ self._powers - self._powers[1]).clamp(max=8).exp()
        noise = noise * noise_shape[:, self._last_low - 1 :] * (overall.noise / 4).exp()
        return torch.stack([noise, residual * shape + ringing], dim=1)

    def forward(
        self, sky: Separated, view: View, weights: Tensor, filtered: Tensor, *state: Tensor
    ) -> Errors:
        """`weights` and `state` are what the first half gave, and `filtered` is the cleaned map at high ell."""
        on_channels = sky.weights[:, :1] + weights.flatten(1, 2) @ sky.weights[:, 1:]
        squares = on_channels.unflatten(1, (NODES, BANDS)) ** 2
        noise = (squares * view.noise[:, None]).sum(3)
        mean_squares = torch.einsum("n,snbc->sbc", self.grid.node_area, squares.detach())
        shapes = (
            mean_squares @ sky.noise / (mean_squares * view.noise).sum(2, keepdim=True)
        )  # of each band's noise
        local, overall = self._outputs(state[0], state[1], noise.detach(), filtered)
        noise = noise * (local.noise / 2).clamp(-3, 3).exp()
        residual, steep = (1.5 * local.residual - 1.5).clamp(-10, 12).exp().split(BANDS, dim=2)
        lowest, upper = self._low(torch.cat([(noise + residual)[..., :2], steep], dim=2), shapes, overall)
        templates = self._templates(sky, view, local, overall)
        lowest = torch.baddbmm(lowest, templates.mT, templates)
        parts = torch.stack([noise[..., -1], residual[..., -1]], dim=2)
        # The foregrounds count twice, since their level is less certain.
        pixel_weights = 1 / (1 + parts.detach() @ parts.new_tensor([1, 2]))
        return Errors(
            lowest=lowest,
            upper=upper + 1e-5 * lowest.diagonal(dim1=1, dim2=2).diag_embed(),  # positive in float32 too
            fitted=sky.templates.mT @ sky.templates,
            low_spreads=(overall.low_spreads - 1).sigmoid(),
            variance=parts.sum(2),
            weights=pixel_weights,
            high=self._high(parts.detach(), pixel_weights, shapes[:, -1], overall),
            high_spreads=(1.5 * overall.high_spreads.tanh() + parts.new_tensor([-3, -1.2, -2])).exp(),
        )

"""The error of the cleaned map: noise, which follows from the weights, and the foreground's residual.

A perceptron predicts the residual from the state of the weights' network, so it sees no map that holds the CMB.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpcsim.bmode.harmonics import multipoles
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.cleaner import LowErrors
from hpcsim.bmode.inference.cleaning.grid import NODES, Tables
from hpcsim.bmode.inference.cleaning.network.high import HighBlock
from hpcsim.bmode.inference.cleaning.network.layers import Layers, quiet_linear
from hpcsim.bmode.inference.cleaning.network.low import LowBlock
from hpcsim.bmode.inference.cleaning.network.neighbourhoods import BANDS, View, needlet_bands
from hpcsim.bmode.inference.cleaning.network.weights import Weights
from hpcsim.bmode.inference.cleaning.separation import Separated
from hpcsim.bmode.sky.survey.scales import Scales

_LARGEST_LOG = 12  # of a power, which keeps float32 finite while the network is untrained


class Errors(NamedTuple):
    """Of a batch, in the units of `Separated`."""

    variance: Tensor  # (sky, node): at the high multipoles, apart from the window and the hits
    weights: Tensor  # (sky, node): for the spectrum there
    high: Tensor  # (sky, noise and residual, high ell): the error's spectrum, under `weights`
    low: LowErrors


class ResidualModel(Tables):
    """`lensing` is a C_ell in the units of the cleaned map."""

    _pairs: Tensor  # (2, pair) of bands that overlap at the high multipoles
    _overlaps: Tensor  # (pair, ell)
    _shape: Tensor  # (high ell): the residual's spectrum, for unit power in the filtered map
    _unevenness: Tensor  # (node, 1 or channel): the noise's power on the sky, over that in the pure map

    def __init__(
        self,
        high: HighBlock,
        low: LowBlock | None,
        scales: Scales,
        components: int,
        width: int,
        lensing: float,
    ) -> None:
        super().__init__()
        self.high, self.low, self.grid, self._lensing = high, low, high.grid, lensing
        self._high_ell, self._sizes = scales.high, [components, 3, 1]
        self.noise_in, self.layers = nn.Linear(BANDS, width), Layers(width, 2)
        self.out = quiet_linear(width, sum(self._sizes))
        bands, shape = needlet_bands(scales), multipoles(scales.lmax) ** tuning.RESIDUAL_SLOPE
        first, second = np.nonzero(np.triu(bands[:, scales.high] @ bands[:, scales.high].T > 1e-9))
        unevenness = high.extension @ (high.noise_area / (high.area[:, None] + 1e-12))
        self.keep(
            _pairs=np.array([first, second]),
            _overlaps=bands[first] * bands[second] * np.where(first == second, 1, 2)[:, None],
            _shape=shape[scales.high] / (shape @ high.shares.numpy()),
            _unevenness=unevenness.numpy(),
        )

    def _templates(self, low: LowBlock, sky: Separated, view: View, amplitudes: Tensor) -> Tensor:
        """(sky, component, low mode): each difference, times the rms amplitude (sky, node, component) that is left."""
        first, second, _ = torch.view_as_real(view.fields).chunk(BANDS, dim=2)
        parts = first.add(second, alpha=tuning.TEMPLATE_TILT) * self.grid.interpolate(amplitudes)[..., None]
        modes = self.grid.analyze(torch.view_as_complex(parts), low.last_low).imag
        return low.of_sky(modes * view.band_power[:, 1, :, None].rsqrt(), sky.noise_shape)

    def _low(
        self, low: LowBlock, sky: Separated, view: View, squares: Tensor, residual: Tensor, amplitudes: Tensor
    ) -> LowErrors:
        """`squares` are those of the channels' weights (sky, node, band, channel)."""
        mean = torch.einsum("n,snbc->sbc", self.high.area, squares.detach())
        shapes = mean @ sky.noise / (mean * view.noise).sum(2, keepdim=True)  # of each band's noise
        noise = (squares * view.noise[:, None] * self._unevenness[:, None]).sum(3)[..., :2]
        diffuse = low.covariances(noise, residual, shapes, self.high.area, sky.noise_shape)
        templates = self._templates(low, sky, view, amplitudes), low.of_pure(sky.templates, sky.noise_shape)
        return LowErrors(*diffuse, *(modes.mT @ modes for modes in templates))

    @torch.no_grad()
    def _high(
        self, sky: Separated, products: Tensor, residual: Tensor, variance: Tensor, weights: Tensor
    ) -> Tensor:
        """`products` are those of two bands' weights (sky, node, pair, channel). The others are (sky, node)."""
        high, squares = self.high, weights**2
        shares = squares[..., None] * high.noise_area / (squares @ high.area)[:, None, None]
        noise = (((products * shares[:, :, None]).sum(1) @ sky.noise) * self._overlaps).sum(1)
        foreground = high.mean(residual, weights) * self._shape
        # A map that ends at lmax cannot keep its last two multipoles out of the plane, whatever the weights.
        unseen = (variance @ high.area)[:, None] - high.mean(variance, weights)
        foreground[:, -2:] += tuning.RINGING * unseen.clamp(min=0)
        return torch.stack([noise[:, self._high_ell], foreground], dim=1)

    def forward(self, sky: Separated, view: View, found: Weights) -> Errors:
        on_channels = sky.weights[:, :1] + found.weights.flatten(1, 2) @ sky.weights[:, 1:]
        on_channels = on_channels.unflatten(1, (NODES, BANDS))
        band_noise = (on_channels.detach() ** 2 * view.noise[:, None]).sum(3)
        active = self.layers(found.state + self.noise_in(band_noise.log()), self.high.area)[1]
        templates, low_residual, residual = self.out(active).split(self._sizes, 2)
        amplitudes = tuning.FIRST_TEMPLATES * templates.clamp(max=_LARGEST_LOG / 2).exp()
        low_residual, residual = (
            tuning.FIRST_RESIDUAL * logs.clamp(max=_LARGEST_LOG).exp() for logs in (low_residual, residual)
        )
        first, second = (on_channels.index_select(2, bands) for bands in self._pairs)
        products, powers = first * second, (self._overlaps * self.high.shares) @ sky.noise.mT
        variance = (products.flatten(2) @ powers.flatten(1)[..., None] + residual)[..., 0]
        total = self._lensing + variance + tuning.BIAS_WEIGHT * residual[..., 0]
        weights = 1 / total.detach() @ self.high.extension.T
        low = LowErrors(*variance.new_zeros(5, len(variance), 0, 0))
        if self.low:
            low = self._low(self.low, sky, view, on_channels**2, low_residual, amplitudes)
        return Errors(variance, weights, self._high(sky, products, residual[..., 0], variance, weights), low)

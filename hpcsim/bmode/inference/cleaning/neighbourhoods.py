"""What the network sees: the covariance of the channel differences around each node, at several scales."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcsim.bmode.grid import Grid, Tables
from hpcsim.bmode.harmonics import multipoles
from hpcsim.bmode.inference.cleaning.separation import Separated

BANDS = 3
# The bands whose fields are summed, and the FWHM in degrees over which their products are averaged.
NEIGHBOURHOODS = (((0, 1, 2), 60), ((0, 1, 2), 25), ((1,), 45), ((2,), 25))
_JITTER = 0.3  # of the noise, added to each variance


def rising(lmax: int, start: float, end: float) -> np.ndarray:
    """A smooth step in ell, from 0 to 1."""
    return np.sin(np.pi / 2 * np.clip((multipoles(lmax) - start) / (end - start), 0, 1)) ** 2


def needlet_bands(lmax: int) -> np.ndarray:
    """(band, ell), which add up to 1."""
    middle, high = min(9, lmax / 3), min(22, lmax * 2 / 3)
    return -np.diff(
        [np.ones(lmax - 1), rising(lmax, 2, middle), rising(lmax, middle, high), np.zeros(lmax - 1)], axis=0
    )


def inverse_cholesky(covariance: Tensor) -> Tensor:
    """Of (row, column, batch). For many small matrices, this is five times as fast as LAPACK."""
    size = len(covariance)
    work, inverse = covariance.clone(), torch.zeros_like(covariance)
    for k in range(size):
        scale = work[k, k].clamp(min=1e-3).rsqrt()
        column = work[k + 1 :, k] * scale
        inverse[k, k] = 1
        inverse[k, : k + 1] *= scale
        inverse[k + 1 :, : k + 1].addcmul_(column[:, None], inverse[k, : k + 1], value=-1)
        work[k + 1 :, k + 1 :].addcmul_(column[:, None], column, value=-1)
    return inverse


class View(NamedTuple):
    """Of a batch. An axis `place` runs over the skies, and within each over the nodes."""

    fields: Tensor  # (sky, patch, band and component, pixel), complex
    whitening: (
        Tensor  # (component, component, neighbourhood, place): the covariance's inverse Cholesky factor
    )
    local: Tensor  # (feature, place)
    overall: Tensor  # (sky, feature)
    noise: Tensor  # (sky, band, channel): the mean noise power of a mode
    band_power: Tensor  # (sky, band, component)


class Neighbourhoods(Tables):
    bands: Tensor
    _mode_shares: Tensor
    _kernels: Tensor
    _noise_power: Tensor
    _frequency: Tensor

    def __init__(self, grid: Grid, ghz: np.ndarray) -> None:
        super().__init__()
        self.grid, bands = grid, needlet_bands(grid.lmax)
        modes = 2 * multipoles(grid.lmax) + 1
        self._sums = sorted({summed for summed, _ in NEIGHBOURHOODS} | {(band,) for band in range(BANDS)})
        self.keep(
            bands=bands,
            _mode_shares=bands**2 * modes / (bands**2 @ modes)[:, None],
            _kernels=np.array([grid.smoothing(fwhm) for _, fwhm in NEIGHBOURHOODS]),
            _noise_power=np.array(
                [bands[list(summed)].sum(0) ** 2 @ modes / (2 * np.pi) for summed in self._sums]
            ),
            _frequency=np.log(ghz / 130),
        )

    @staticmethod
    def count_features(components: int) -> tuple[int, int]:
        """Local, and overall."""
        return 3 * components * len(NEIGHBOURHOODS) + components * (components - 1) // 2, components * (
            8 + 2 * BANDS
        ) + 3 + BANDS

    def _products(self, fields: Tensor) -> dict[tuple[int, ...], Tensor]:
        """Each patch's share of the covariance (sky, patch, component, component), in units of the noise."""
        bands, area = (
            torch.view_as_real(fields).flatten(3).chunk(BANDS, dim=2),
            self.grid.area.repeat_interleave(2, 1),
        )
        products: dict[tuple[int, ...], Tensor] = {}
        for summed, power in zip(self._sums, self._noise_power, strict=True):
            field = sum((bands[band] for band in summed[1:]), start=bands[summed[0]])
            products[summed] = (field * (area[:, None] / power)) @ field.mT
        return products

    @torch.no_grad()
    def forward(self, sky: Separated) -> View:
        fields = self.grid.synthesize(torch.complex(*sky.differences.unbind(2)), self.bands)
        products, (skies, size) = self._products(fields), sky.power.shape
        whole = {summed: value.diagonal(dim1=2, dim2=3).sum(1) for summed, value in products.items()}
        smooth = [
            (products[summed].permute(2, 3, 0, 1).contiguous() @ kernel.T).flatten(2)
            for (summed, _), kernel in zip(NEIGHBOURHOODS, self._kernels, strict=True)
        ]
        covariance = torch.stack(smooth, dim=2)
        variance = covariance.diagonal().movedim(-1, 0)
        variance.mul_(1.0001).add_(_JITTER)
        whitening = inverse_cholesky(covariance)
        mean = torch.stack([whole[summed].T for summed, _ in NEIGHBOURHOODS], dim=1)
        rows, columns = torch.tril_indices(size, size, -1, device=fields.device)
        finest = min(range(len(NEIGHBOURHOODS)), key=lambda index: NEIGHBOURHOODS[index][1])
        leaning = (
            whitening[rows, columns, finest]
            * variance[columns, finest].sqrt()
            / (whitening[rows, rows, finest] * variance[rows, finest].sqrt())
        )
        logs = variance.log()
        unexplained = -2 * whitening.diagonal().movedim(-1, 0).log()
        contrast = logs.unflatten(2, (skies, -1)) - mean.log()[..., None]
        local = [
            (unexplained / 4).flatten(0, 1),
            (contrast / 2).flatten(0, 1).flatten(1),
            (unexplained - logs).flatten(0, 1),
            leaning.tanh(),
        ]

        noise = self._mode_shares @ sky.noise.mT
        band_power = torch.stack([whole[band,] for band in range(BANDS)], dim=1)
        shares = torch.nn.functional.normalize(sky.weights[:, 1:] ** 2, p=1, dim=2)
        overall = [
            sky.power.log() / 5,
            (sky.power - 1).clamp(min=0.01).log() / 5,
            sky.slopes.asinh(),
            shares @ self._frequency,
            shares @ self._frequency.abs(),
            band_power.log() / 5,
            (noise @ sky.weights.mT**2).log(),
            sky.redness[:, [0, 2, 6]].log() / 3,
        ]
        return View(
            fields,
            whitening,
            torch.cat(local),
            torch.cat([part.flatten(1) for part in overall], 1),
            noise,
            band_power,
        )

"""What the network sees: the covariance of the channel differences around each node, at several scales."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.grid import Grid, Tables
from hpcsim.bmode.inference.cleaning.separation import Separated
from hpcsim.bmode.sky.survey.scales import Scales

BANDS = 3


class Layout(NamedTuple):
    """Of the neighbourhoods."""

    places: tuple[tuple[tuple[int, ...], int], ...]  # the bands that are summed, and the FWHM in degrees
    used: tuple[tuple[int, ...], ...]  # those that give weights to each band
    jitter: float  # of the noise, added to each variance


def rising(lmax: int, start: float, end: float) -> np.ndarray:
    """A smooth step in ell, from 0 to 1."""
    return np.sin(np.pi / 2 * np.clip((multipoles(lmax) - start) / (end - start), 0, 1)) ** 2


def needlet_bands(scales: Scales) -> np.ndarray:
    """(band, ell), which add up to 1."""
    lmin, lmax = scales.lmin, scales.lmax
    middle, high = lmin * (lmax / lmin) ** np.array(tuning.BAND_PEAKS_WITHOUT_LOW)
    if scales.has_low:
        middle, high = np.minimum(tuning.BAND_PEAKS, [lmax / 3, 2 * lmax / 3]).clip(lmin + 1)
    steps = [np.ones(lmax - 1), rising(lmax, lmin, middle), rising(lmax, middle, high), np.zeros(lmax - 1)]
    return -np.diff(steps, axis=0)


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
    local_noise: Tensor  # (sky, neighbourhood, channel): the same
    band_power: Tensor  # (sky, band, component)


class Neighbourhoods(Tables):
    """`pattern` is the power of the differences' noise (ring, longitude)."""

    bands: Tensor
    _mode_shares: Tensor
    _kernels: Tensor
    _noise_power: Tensor
    _frequency: Tensor

    def __init__(self, grid: Grid, scales: Scales, pattern: np.ndarray, ghz: np.ndarray) -> None:
        super().__init__()
        self.layout = Layout(*tuning.NEIGHBOURHOODS if scales.has_low else tuning.NEIGHBOURHOODS_WITHOUT_LOW)
        self.grid, bands = grid, needlet_bands(scales)
        modes = (2 * multipoles(grid.lmax) + 1) * (multipoles(grid.lmax) >= scales.lmin)
        self._sums = sorted({summed for summed, _ in self.layout.places} | {(band,) for band in range(BANDS)})
        self._lowest = [scales.lmin - LMIN + step for step in (0, 2, 6)]
        squares = np.array([bands[list(summed)].sum(0) ** 2 * modes for summed in self._sums])
        covered = grid.node_shares(pattern).sum()
        self.keep(
            bands=bands,
            _mode_shares=squares / squares.sum(axis=1, keepdims=True),
            _kernels=np.array([grid.smoothing(fwhm, pattern) * covered for _, fwhm in self.layout.places]),
            _noise_power=squares.sum(axis=1) * covered / (2 * np.pi),
            _frequency=np.log(ghz / 130),
        )

    def count_features(self, components: int) -> tuple[int, int]:
        """Local, and overall."""
        local = 3 * components * len(self.layout.places) + components * (components - 1) // 2
        return local, components * (8 + 2 * BANDS) + 3 + BANDS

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
        products, (skies, size), places = self._products(fields), sky.power.shape, self.layout.places
        whole = {summed: value.diagonal(dim1=2, dim2=3).sum(1) for summed, value in products.items()}
        smooth = [
            (products[summed].permute(2, 3, 0, 1).contiguous() @ kernel.T).flatten(2)
            for (summed, _), kernel in zip(places, self._kernels, strict=True)
        ]
        covariance = torch.stack(smooth, dim=2)
        variance = covariance.diagonal().movedim(-1, 0)
        variance.mul_(1.0001).add_(self.layout.jitter)
        whitening = inverse_cholesky(covariance)
        mean = torch.stack([whole[summed].T for summed, _ in places], dim=1)
        rows, columns = torch.tril_indices(size, size, -1, device=fields.device)
        finest = min(range(len(places)), key=lambda index: places[index][1])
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

        by_sum = dict(zip(self._sums, (self._mode_shares @ sky.noise.mT).unbind(1), strict=True))
        noise = torch.stack([by_sum[band,] for band in range(BANDS)], dim=1)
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
            sky.noise_shape[:, self._lowest].log() / 3,
        ]
        return View(
            fields,
            whitening,
            torch.cat(local),
            torch.cat([part.flatten(1) for part in overall], 1),
            noise,
            torch.stack([by_sum[summed] for summed, _ in places], dim=1),
            band_power,
        )

"""The low modes of a cleaned map, and the covariance of their error."""

import numpy as np
import torch
from torch import Tensor

from hpcsim.bmode.harmonics import LMIN, count_modes, degrees_and_orders, per_mode
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.grid import Grid, Tables
from hpcsim.bmode.inference.cleaning.network.neighbourhoods import needlet_bands
from hpcsim.bmode.sky.survey.coverage import WholeSky


class LowBlock(Tables):
    """Takes what is divided by the root of `noise_shape` (sky, ell), and gives low modes that are not."""

    _weights: Tensor
    _on_sky: Tensor
    _above: Tensor
    _degrees: Tensor
    _gram: Tensor  # (node, mode x mode): the covariance of white noise around each node
    _bands: Tensor
    _red: Tensor

    def __init__(self, grid: Grid, coverage: WholeSky) -> None:
        super().__init__()
        scales, low = coverage.scales, coverage.low
        self.last_low, self._count, self.size = (
            scales.last_low,
            count_modes(scales.last_low),
            len(low.weights),
        )
        self._is_identity = not coverage.is_cut and scales.lmin == LMIN
        probes = grid.synthesize(1j * torch.eye(self._count, count_modes(grid.lmax))[None])[0]
        shares = (4 * np.pi * grid.blend * grid.area[:, None]).to(probes.dtype)
        gram = torch.stack(
            [((p.conj() * share[:, None]) @ p.T).real for p, share in zip(probes, shares, strict=True)]
        )
        first_band, above = (
            per_mode(needlet_bands(scales)[0, : self.last_low - 1]),
            low.response[:, self._count :],
        )
        self.keep(
            _weights=low.weights,
            _on_sky=low.on_sky,
            _above=above @ above.T,
            _degrees=degrees_and_orders(grid.lmax)[0] - LMIN,
            _gram=grid.to_nodes(gram.flatten(2)).numpy(),
            _bands=np.array([first_band, 1 - first_band]),
            _red=(degrees_and_orders(self.last_low)[0] / tuning.RED_PIVOT) ** (tuning.RED_SLOPE / 2),
        )

    def _through(self, matrix: Tensor, alm: Tensor, noise_shape: Tensor) -> Tensor:
        count = min(matrix.shape[1], alm.shape[2])
        alm = alm[..., :count] * noise_shape.sqrt()[:, None, self._degrees[:count]]
        return alm if self._is_identity else alm @ matrix[:, :count].T

    def of_pure(self, alm: Tensor, noise_shape: Tensor) -> Tensor:
        """(sky, field, low mode), from pure harmonics (sky, field, mode)."""
        return self._through(self._weights, alm, noise_shape)

    def of_sky(self, alm: Tensor, noise_shape: Tensor) -> Tensor:
        """The same from the harmonics of the whole sky, or from their lowest."""
        return self._through(self._on_sky, alm, noise_shape)

    def _covariance(self, on_sky: Tensor, noise_shape: Tensor) -> Tensor:
        return self.of_sky(self.of_sky(on_sky, noise_shape).mT, noise_shape)

    def covariances(
        self, noise: Tensor, residual: Tensor, shapes: Tensor, area: Tensor, noise_shape: Tensor
    ) -> list[Tensor]:
        """Of noise, the steep residual and the white one, from maps (sky, node, map) of their power.

        The maps are of the first two bands, whose spectra have the `shapes` (sky, band, ell). The residual has a third,
        of a red term. A cut sky's modes also take power from the higher multipoles.
        """
        maps = torch.cat([noise, residual], dim=2).mT.contiguous()
        bands = (shapes[:, :2, self._degrees[: self._count]] * self._bands).sqrt().unbind(1)
        first, second, steep, white, red = (
            block.unflatten(1, (self._count, -1)) * (profile[..., None, :] * profile[..., None])
            for block, profile in zip((maps @ self._gram).unbind(1), (*bands, *bands, self._red), strict=True)
        )
        parts = [self._covariance(part, noise_shape) for part in (first + second, steep + red, white)]
        if not self._is_identity:
            above = (maps @ area * noise_shape[:, self.last_low, None])[..., None, None] * self._above
            parts[0], parts[2] = parts[0] + above[:, 1], parts[2] + above[:, 3]
        return parts

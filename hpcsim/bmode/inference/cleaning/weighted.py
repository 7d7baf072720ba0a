"""The spectrum above the low multipoles, from a map that is weighted down where its error is large."""

import ducc0
import numpy as np
import torch
from scipy.special import eval_jacobi, eval_legendre
from torch import Tensor

from hpcsim.bmode.grid import NODES, Grid, Tables
from hpcsim.bmode.harmonics import LMIN, degrees_and_orders, multipoles, per_mode
from hpcsim.bmode.inference.cleaning.neighbourhoods import rising

_WEIGHT_LMAX = 47  # the weights are smooth
_RAMP = 6  # multipoles over which the low ones, which may be far brighter, are filtered out


def _coupling(ell: np.ndarray, weight_lmax: int) -> np.ndarray:
    """(L, ell, ell'): from B to B for a weight of unit power at L, over 2 ell' + 1 (Kogut et al. 2003)."""
    x, quadrature = np.polynomial.legendre.leggauss(int(ell[-1]) + weight_lmax // 2 + 1)
    legendre = eval_legendre(np.arange(weight_lmax + 1)[:, None], x) * quadrature / 4
    same = ((1 + x) / 2) ** 2 * eval_jacobi(ell[:, None] - 2, 0, 4, x)
    opposite = ((1 - x) / 2) ** 2 * eval_jacobi(ell[:, None] - 2, 4, 0, x)
    return np.sum([(d * legendre[:, None]) @ d.T for d in (same, opposite)], axis=0)


class WeightedSpectrum(Tables):
    """Weights are given at the nodes (sky, node), and multiplied by the `mask` (ring, longitude)."""

    _mask: Tensor
    _harmonics: Tensor
    _by_degree: Tensor
    _coupling: Tensor
    _filter: Tensor
    _averages: Tensor
    _modes: Tensor
    area: Tensor  # (node): of the sky that counts

    def __init__(self, grid: Grid, last_low: int, mask: np.ndarray) -> None:
        super().__init__()
        self.grid, lmax = grid, grid.lmax
        passing = rising(lmax, max(last_low - _RAMP, LMIN), last_low + 1)
        ell, weight_lmax = multipoles(lmax)[passing > 0], min(lmax, _WEIGHT_LMAX)
        self._unit_power = float(per_mode(passing**2).sum() / (4 * np.pi))  # of a filtered map with C_ell = 1
        self._skipped = last_low + 1 - int(ell[0])
        tents = grid.interpolate(torch.eye(NODES)[None])[0].numpy().astype(float)
        flat = np.argsort(grid.in_patches(np.arange(mask.size).reshape(mask.shape)).ravel())
        tents = tents.swapaxes(0, 1).reshape(NODES, -1)[:, flat].reshape(NODES, 1, *mask.shape)
        harmonics = np.array(
            [
                [
                    ducc0.sht.analysis_2d(map=tent * mask**power, spin=0, lmax=weight_lmax, geometry="GL")[0]
                    for tent in tents
                ]
                for power in (1, 2)
            ]
        )
        degree = np.concatenate([np.arange(m, weight_lmax + 1) for m in range(weight_lmax + 1)])
        twice = np.where(np.arange(len(degree)) > weight_lmax, 2, 1)  # for the negative orders
        self.keep(
            _mask=grid.in_patches(mask)[:, None],
            _harmonics=harmonics.view(float),
            _by_degree=np.repeat(
                (degree[:, None] == np.arange(weight_lmax + 1)) * twice[:, None] / (4 * np.pi), 2, axis=0
            ),
            _coupling=_coupling(ell, weight_lmax),
            _filter=per_mode(passing),
            _averages=(degrees_and_orders(lmax)[0][:, None] == ell) / (2 * ell + 1),
            _modes=2.0 * ell + 1,
            area=harmonics[1, :, 0].real / np.sqrt(4 * np.pi),
        )

    def filtered(self, b: Tensor) -> Tensor:
        """The map (sky, patch, 1, pixel) of B harmonics without their low multipoles."""
        return self.grid.synthesize((1j * b * self._filter)[:, None])

    def power(self, filtered: Tensor) -> Tensor:
        """(sky, patch, pixel), scaled so that its mean is a white map's C_ell."""
        return torch.view_as_real(filtered[:, :, 0]).square().sum(3) / self._unit_power

    def _mixing(self, nodes: Tensor, power: int) -> Tensor:
        return torch.tensordot((nodes @ self._harmonics[power - 1]) ** 2 @ self._by_degree, self._coupling, 1)

    def forward(self, filtered: Tensor, weights: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """C_ell (sky, high ell), and its covariance for a unit spectrum, if the map has `variance` (sky, node)."""
        weighted = filtered * self.grid.interpolate(weights[..., None]) * self._mask
        pseudo = self.grid.analyze(weighted, self.grid.lmax)[:, 0].imag ** 2 @ self._averages
        decoupling = torch.linalg.inv(self._mixing(weights, 1) * self._modes)[:, self._skipped :]
        pattern = variance / self.mean(variance[..., None], weights)
        covariance = decoupling @ (2 * self._mixing(weights**2 * pattern, 2)) @ decoupling.mT
        return (decoupling @ pseudo[..., None])[..., 0], covariance

    def mean(self, values: Tensor, weights: Tensor) -> Tensor:
        """Of (sky, node, value), as the weighted spectrum sees them."""
        shares = weights**2 * self.area
        return ((shares / shares.sum(1, keepdim=True))[:, None] @ values)[:, 0]

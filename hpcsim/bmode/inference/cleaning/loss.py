"""What the network of `robust` learns from: the Gaussian likelihood of the cleaned map's true error."""

import numpy as np
import torch
from torch import Tensor

from hpcsim.bmode.grid import Tables
from hpcsim.bmode.harmonics import count_modes
from hpcsim.bmode.ilc import bin_averages
from hpcsim.bmode.inference.cleaning.cleaner import Cleaner
from hpcsim.bmode.inference.cleaning.judge import Errors
from hpcsim.bmode.inference.cleaning.levels import level_covariance, shape_correlation
from hpcsim.bmode.inference.cleaning.separation import Separated

_LOWEST_ELL = 6  # nearly all that is known of a small r comes from up to here

_LOWEST_SHARE, _PIXEL_WEIGHT, _LEVEL_WEIGHT = 0.6, 0.3, 0.03
_TAIL = 0.3  # degrees of freedom for each mode, of the Student's t for maps
_FREEDOM = 6  # of that for band powers


def _heavy_tailed(squares: Tensor, logs: Tensor) -> Tensor:
    """The loss of a mode under a Student's t, from the means of its whitened square and of its log-variance.

    A Gaussian would let the few skies with a hidden foreground set the error that is stated for all.
    """
    return ((1 + _TAIL) * ((_TAIL + squares) / (_TAIL + 1)).log() + logs) / 2


class Learner(Tables):
    """The network with its loss, and the range of each check on the skies that it learns from.

    `lensing` is a C_ell in the units of the cleaned map. Added to the error, it keeps effort where r gains.
    """

    lowest: Tensor
    highest: Tensor
    _groups: Tensor
    _bands: Tensor
    _shape: Tensor

    def __init__(self, network: Cleaner, lensing: float, checks: int) -> None:
        super().__init__()
        self.network, self._lensing, scales = network, lensing, network.scales
        for name in ("lowest", "highest"):
            self.register_buffer(name, torch.zeros(checks))
        edges = [edge for edge in scales.edges if edge > scales.last_low]
        ends = [scales.lmax - 3, scales.lmax - 1] * (scales.width == 1)  # so that it sees the ringing there
        finer = sorted({*edges, *ends})
        self.keep(_shape=shape_correlation(scales, finer), _bands=bin_averages(finer)[:, scales.high])
        if network.low:
            share = count_modes(min(_LOWEST_ELL, scales.last_low - 2)) / count_modes(scales.last_low)
            is_lowest = np.arange(network.low.size)[::-1] < max(round(share * network.low.size), 1)
            groups = np.array([~is_lowest, is_lowest]).T
            self.keep(_groups=groups / groups.sum(axis=0))

    def _low(self, covariance: Tensor, error: Tensor, signal: Tensor) -> Tensor:
        """The modes run from high ell to low, so the last terms are the lowest modes' likelihood given the rest."""
        factor = torch.linalg.cholesky_ex(covariance + signal.diag_embed())[0]
        sides = torch.cat([error[..., None], signal.sqrt().diag_embed()], dim=2)
        squares = torch.linalg.solve_triangular(factor, sides, upper=False).square().sum(2) @ self._groups
        logs = (factor.diagonal(dim1=1, dim2=2) ** 2 / signal).log() @ self._groups
        upper, lowest = _heavy_tailed(squares, logs).unbind(1)
        return _LOWEST_SHARE * lowest + (1 - _LOWEST_SHARE) * upper

    def _low_levels(self, spreads: Tensor, covariance: Tensor, error: Tensor) -> Tensor:
        with torch.no_grad():
            factor = torch.linalg.cholesky_ex(covariance)[0]
            squares = (
                torch.linalg.solve_triangular(factor, error[..., None], upper=False)[..., 0] ** 2
                @ self._groups
            )
        variance = 2 * self._groups.amax(0) + spreads.flip(1) ** 2
        return (squares.log() ** 2 / variance + variance.log()).sum(1) / 2

    def _high_levels(self, errors: Errors, filtered: Tensor) -> Tensor:
        """Of the weighted band powers of the error, whose expectation is taken from the sky's."""
        parts = errors.high @ self._bands.T
        with torch.no_grad():
            spectrum, unit = self.network.spectrum(filtered, errors.weights, errors.variance)
            total = parts.sum(1)
            scatter = self._bands @ unit @ self._bands.T * total[:, None] * total[..., None]
        covariance = scatter + level_covariance(parts.detach(), errors.high_spreads, self._shape)
        factor, miss = torch.linalg.cholesky_ex(covariance)[0], spectrum @ self._bands.T - parts.sum(1)
        squares = torch.linalg.solve_triangular(factor, miss[..., None], upper=False).square().sum((1, 2))
        logs = (factor.diagonal(dim1=1, dim2=2) / total).log().sum(1)
        return (_FREEDOM + len(self._bands)) / 2 * (squares / _FREEDOM).log1p() + logs

    def _pixels(self, errors: Errors, filtered: Tensor, redness: Tensor) -> Tensor:
        spectrum, area = self.network.spectrum, self.network.grid.area
        signal = (self._lensing / redness[:, -1])[:, None, None]
        variance = self.network.grid.interpolate(errors.variance[..., None])[:, :, 0] + signal
        return _heavy_tailed(
            ((spectrum.power(filtered) + signal * spectrum.pattern) / variance * area).sum((1, 2)),
            ((variance / signal).log() * area * spectrum.pattern).sum((1, 2)),
        )

    def forward(self, cmb: Tensor, *arrays: Tensor) -> Tensor:
        """From the true CMB's pure B, and then the arrays of `Separated`, like which it is whitened."""
        network, sky = self.network, Separated(*arrays)
        b, low, _, errors = network(sky)
        filtered = network.spectrum.filtered(b - cmb)
        loss = _PIXEL_WEIGHT * self._pixels(errors, filtered, sky.redness)
        loss = loss + _LEVEL_WEIGHT * self._high_levels(errors, filtered.detach())
        if network.low:
            error = (low - network.low.of_pure(cmb[:, None], sky.redness)[:, 0]).flip(1)
            covariance = (errors.low.lowest + errors.low.upper + errors.low.fitted).flip(1, 2)
            loss = loss + self._low(covariance, error, torch.full_like(error, self._lensing))
            loss = loss + _LEVEL_WEIGHT * self._low_levels(errors.low.spreads, covariance, error)
        return loss

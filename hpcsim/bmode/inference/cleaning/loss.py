"""What the network of `robust` learns from: the Gaussian likelihood of the cleaned map's true error."""

import numpy as np
import torch
from torch import Tensor

from hpcsim.bmode.grid import Tables
from hpcsim.bmode.harmonics import degrees_and_orders
from hpcsim.bmode.ilc import bin_averages
from hpcsim.bmode.inference.cleaning.cleaner import Cleaner
from hpcsim.bmode.inference.cleaning.judge import Errors
from hpcsim.bmode.inference.cleaning.separation import Separated
from hpcsim.bmode.inference.spectra import band_edges, level_covariance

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
    _index: Tensor
    _groups: Tensor
    _bands: Tensor
    _same_band: Tensor

    def __init__(self, network: Cleaner, lensing: float, checks: int) -> None:
        super().__init__()
        self.network, self._lensing, lmax = network, lensing, network.grid.lmax
        for name in ("lowest", "highest"):
            self.register_buffer(name, torch.zeros(checks))
        ell = degrees_and_orders(network.last_low)[0][::-1]
        is_lowest = ell <= min(_LOWEST_ELL, network.last_low - 2)
        groups = np.array([~is_lowest, is_lowest]).T
        edges = [edge for edge in band_edges(lmax) if edge > network.last_low]
        finer = sorted({*edges, lmax - 3, lmax - 1})  # so that it sees the ringing at the end
        band = np.searchsorted(edges, finer[:-1], side="right")
        self.keep(
            _same_band=(band == band[:, None]).astype(float),
            _index=ell - 2,
            _groups=groups / groups.sum(axis=0),
            _bands=bin_averages(finer)[:, network.last_low - 1 :],
        )

    def _low(self, covariance: Tensor, error: Tensor, signal: Tensor) -> Tensor:
        """The modes run from high ell to low, so the last terms are the lowest modes' likelihood given the rest."""
        factor = torch.linalg.cholesky_ex(covariance + signal.diag_embed())[0]
        sides = torch.cat([error[..., None], signal.sqrt().diag_embed()], dim=2)
        squares = torch.linalg.solve_triangular(factor, sides, upper=False).square().sum(2) @ self._groups
        logs = (factor.diagonal(dim1=1, dim2=2) ** 2 / signal).log() @ self._groups
        upper, lowest = _heavy_tailed(squares, logs).unbind(1)
        return _LOWEST_SHARE * lowest + (1 - _LOWEST_SHARE) * upper

    def _low_levels(self, errors: Errors, covariance: Tensor, error: Tensor) -> Tensor:
        with torch.no_grad():
            factor = torch.linalg.cholesky_ex(covariance)[0]
            squares = (
                torch.linalg.solve_triangular(factor, error[..., None], upper=False)[..., 0] ** 2
                @ self._groups
            )
        variance = 2 * self._groups.amax(0) + errors.low_spreads.flip(1) ** 2
        return (squares.log() ** 2 / variance + variance.log()).sum(1) / 2

    def _high_levels(self, errors: Errors, filtered: Tensor) -> Tensor:
        """Of the weighted band powers of the error, whose expectation is taken from the sky's."""
        parts = errors.high @ self._bands.T
        with torch.no_grad():
            spectrum, unit = self.network.spectrum(filtered, errors.weights, errors.variance)
            total = parts.sum(1)
            scatter = self._bands @ unit @ self._bands.T * total[:, None] * total[..., None]
        covariance = scatter + level_covariance(parts.detach(), errors.high_spreads, self._same_band)
        factor, miss = torch.linalg.cholesky_ex(covariance)[0], spectrum @ self._bands.T - parts.sum(1)
        squares = torch.linalg.solve_triangular(factor, miss[..., None], upper=False).square().sum((1, 2))
        logs = (factor.diagonal(dim1=1, dim2=2) / total).log().sum(1)
        return (_FREEDOM + len(self._bands)) / 2 * (squares / _FREEDOM).log1p() + logs

    def terms(self, sky: Separated, cmb: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        (b, _, errors), lensing = network(sky), self._lensing / sky.redness
        error = b - cmb
        covariance = (errors.lowest + errors.upper + errors.fitted).flip(1, 2)
        low_error = error[:, : len(self._index)].flip(1)
        filtered = network.spectrum.filtered(error)
        power = network.spectrum.power(filtered)
        signal = lensing[:, -1, None, None]
        variance = network.grid.interpolate(errors.variance[..., None])[:, :, 0] + signal
        area = network.grid.area
        pixels = _heavy_tailed(
            ((power + signal) / variance * area).sum((1, 2)), ((variance / signal).log() * area).sum((1, 2))
        )
        return (
            self._low(covariance, low_error, lensing[:, self._index]),
            pixels,
            self._low_levels(errors, covariance, low_error),
            self._high_levels(errors, filtered.detach()),
        )

    def forward(self, *arrays: Tensor) -> Tensor:
        """From the arrays of `Separated` and then the true CMB's B, whitened like them."""
        low, pixels, *levels = self.terms(Separated(*arrays[:-1]), arrays[-1])
        return low + _PIXEL_WEIGHT * pixels + _LEVEL_WEIGHT * sum(levels)

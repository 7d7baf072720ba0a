"""What the network of `robust` learns from: the likelihood of the cleaned map's true error, and each Galaxy's bias.

Skies come in pairs that share a Galaxy and nothing else. So the product of their errors is, on average, the square
of what that Galaxy leaves.
"""

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from hpcsim.bmode.harmonics import count_modes
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.cleaner import LowErrors
from hpcsim.bmode.inference.cleaning.grid import Tables
from hpcsim.bmode.inference.cleaning.network.model import Network
from hpcsim.bmode.inference.cleaning.separation import Separated, map_unit
from hpcsim.bmode.sky.observatory import Observatory

_LEAST_LENSING = 0.1
_JITTER = 1e-5  # of the diagonal, which keeps a covariance positive in float32


def _of_pairs(squares: Tensor, logs: Tensor, products: Tensor) -> Tensor:
    """The loss of a mode, from the means of its whitened square, its log-variance and its pair's whitened product."""
    scale = ((tuning.TAIL + squares) / (tuning.TAIL + 1)).unflatten(0, (-1, 2))
    student = ((1 + tuning.TAIL) * scale.log() + logs.unflatten(0, (-1, 2))).mean(1)
    return (student + tuning.BIAS_WEIGHT * products / scale.detach().mean(1)) / 2


class Loss(Tables):
    """The network with its loss, and the range of each check on the skies that it learns from.

    The power of this amplitude of `lensing` is added to the error, which keeps effort where r gains.
    """

    lowest: Tensor
    highest: Tensor
    _groups: Tensor

    def __init__(self, observatory: Observatory, width: int, *, lensing: float) -> None:
        super().__init__()
        self.network = network = Network(observatory, width)
        self._lensing = max(lensing, _LEAST_LENSING) * tuning.LENSING_LEVEL / map_unit(observatory) ** 2
        last_low, checks = network.scales.last_low, 4 * len(observatory.instrument) - 1
        for name in ("lowest", "highest"):
            self.register_buffer(name, torch.zeros(checks))
        if network.low:
            share = count_modes(min(tuning.LOWEST_ELL, last_low - 2)) / count_modes(last_low)
            is_lowest = np.arange(network.low.size)[::-1] < max(round(share * network.low.size), 1)
            groups = np.array([~is_lowest, is_lowest]).T
            self.keep(_groups=groups / groups.sum(axis=0))

    def _low(self, errors: LowErrors, error: Tensor) -> Tensor:
        """The modes are put in order from high ell to low, so the last terms are of the lowest given the rest."""
        covariance = sum(errors[1:], start=errors.noise).flip(1, 2)
        error, signal = error.flip(1)[..., None], torch.full_like(error, self._lensing)
        added = signal + _JITTER * covariance.diagonal(dim1=1, dim2=2)
        factor = torch.linalg.cholesky_ex(covariance + added.diag_embed())[0]
        sides = torch.cat([error, signal.sqrt().diag_embed()], dim=2)
        squares = solve_triangular(factor, sides, upper=False).square().sum(2) @ self._groups
        logs = (factor.diagonal(dim1=1, dim2=2) ** 2 / signal).log() @ self._groups
        white = solve_triangular(factor.detach(), error, upper=False)[..., 0]
        upper, lowest = _of_pairs(squares, logs, white[::2] * white[1::2] @ self._groups).unbind(1)
        return tuning.LOWEST_SHARE * lowest + (1 - tuning.LOWEST_SHARE) * upper

    def _high(self, variance: Tensor, error: Tensor, noise_shape: Tensor) -> Tensor:
        """Pixel by pixel, in the map without its low multipoles."""
        high, grid = self.network.high, self.network.grid
        signal, stokes = (self._lensing / noise_shape[:, -1])[:, None, None], high.stokes(error)
        variance = grid.interpolate(variance[..., None])[:, :, 0] + signal
        white = stokes * variance.detach().rsqrt()[..., None]
        return _of_pairs(
            ((stokes.square().sum(3) + signal * high.pattern) / variance * grid.area).sum((1, 2)),
            ((variance / signal).log() * grid.area * high.pattern).sum((1, 2)),
            ((white[::2] * white[1::2]).sum(3) * grid.area).sum((1, 2)),
        )

    def forward(self, *pairs: Tensor) -> Tensor:
        """From the true CMB's whitened pure B, and then the arrays of `Separated`: each (pair, 2, ...)."""
        cmb, *arrays = (array.flatten(0, 1) for array in pairs)
        network, sky = self.network, Separated(*arrays)
        b, low, errors = network(sky)
        loss = tuning.HIGH_WEIGHT * self._high(errors.variance, b - cmb, sky.noise_shape)
        if network.low:
            loss = loss + self._low(
                errors.low, low - network.low.of_pure(cmb[:, None], sky.noise_shape)[:, 0]
            )
        return loss

"""From cleaned maps to the data of the likelihood: their low modes, and a weighted pseudo-spectrum above those."""

import ducc0
import numpy as np
import torch
from torch import Tensor

from hpcsim.bmode.harmonics import multipoles, per_mode, spectrum
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.cleaner import CleanedMaps, LowErrors
from hpcsim.bmode.inference.cleaning.grid import NODES, Grid
from hpcsim.bmode.inference.cleaning.network.high import HighBlock
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky
from hpcsim.bmode.sky.survey.coverage import WholeSky

_WEIGHT_LMAX = 47  # the weights are smooth
_B_TO_B = 2  # ducc0's name for that coupling


class WeightedSpectrum:
    """Weights are given at the nodes (sky, node)."""

    def __init__(self, coverage: WholeSky) -> None:
        self._coverage, scales = coverage, coverage.scales
        self.grid = grid = Grid(scales.lmax)
        patterns, finest = coverage.patterns(grid.theta, len(grid.phi)), max(_WEIGHT_LMAX, 3 * scales.width)
        self._high, finest = HighBlock(grid, scales, patterns), min(finest, scales.lmax)
        self._signal = torch.tensor(grid.in_patches(patterns.signal)).float() * grid.area
        ell = multipoles(scales.lmax)[self._high.passing > 0]
        self._modes, self._skipped = 2.0 * ell + 1, scales.last_low + 1 - ell[0]
        self._decoupling = coverage.decoupling(scales.low_steps)
        # Each node's share of the weights as harmonics: alone for the mean, and times the power for the scatter.
        shape, options = patterns.total.shape, {"spin": 0, "lmax": finest, "geometry": "GL"}
        flat = np.argsort(grid.in_patches(np.arange(patterns.total.size).reshape(shape)).ravel())
        tents = [grid.interpolate(node[None, :, None]).numpy().ravel()[flat] for node in torch.eye(NODES)]
        self._harmonics = [
            np.array(
                [ducc0.sht.analysis_2d(map=one.reshape(1, *shape) * factor, **options)[0] for one in tents]
            )
            for factor in (np.ones(1), patterns.total)
        ]
        degree = np.concatenate([np.arange(m, finest + 1) for m in range(finest + 1)])
        twice = np.where(np.arange(len(degree)) > finest, 2, 1)  # for the negative orders
        self._by_degree = np.eye(finest + 1)[degree] * (twice / (2 * degree + 1))[:, None]
        coupling = np.empty((finest + 1, scales.lmax + 1, scales.lmax + 1))
        ducc0.misc.experimental.coupling_matrix_rect(np.eye(finest + 1), [_B_TO_B] * (finest + 1), coupling)
        self._coupling = coupling[:, ell[0] :, ell[0] :].copy()

    def _mixing(self, nodes: np.ndarray, harmonics: np.ndarray) -> np.ndarray:
        """(sky, ell, ell'), over 2 ell' + 1."""
        power = ((nodes @ harmonics.view(float)) ** 2).reshape(len(nodes), -1, 2).sum(axis=2)
        return np.tensordot(power @ self._by_degree, self._coupling, 1)

    def pattern(self, maps: CleanedMaps) -> np.ndarray:
        """(sky, node): the error's power, over its weighted mean."""
        return maps.variance / self._high.mean(_tensor(maps.variance), _tensor(maps.weights)).numpy()

    def _spectra(self, maps: CleanedMaps) -> tuple[np.ndarray, np.ndarray]:
        """The pure C_ell (sky, high ell), and its covariance for a unit spectrum."""
        grid, high = self.grid, self._coverage.scales.high
        weights = grid.interpolate(_tensor(maps.weights[..., None]))
        filtered = self._high.filtered(_tensor(maps.b / per_mode(np.sqrt(maps.noise_shape))))
        pseudo = spectrum(grid.analyze(filtered * weights, grid.lmax)[:, 0].imag.double().numpy())
        # The weights are undone as if the map covered the sky, which this makes right on average.
        scale = (weights[:, :, 0] ** 2 * grid.area).sum((1, 2)) / (weights[:, :, 0] ** 2 * self._signal).sum(
            (1, 2)
        )
        mixing = self._mixing(maps.weights, self._harmonics[0]) * self._modes
        undo = np.linalg.inv(mixing)[:, self._skipped :] * scale.numpy()[:, None, None]
        cl = (
            np.matvec(undo, pseudo[:, -len(self._modes) :])
            * (maps.noise_shape / self._high.passing.clip(1e-9) ** 2)[:, high]
        )
        return cl, undo @ (
            2 * self._mixing(maps.weights**2 * self.pattern(maps), self._harmonics[1])
        ) @ undo.mT

    def __call__(self, maps: CleanedMaps) -> list[CleanedSky]:
        coverage, scales, (cl, scatter) = self._coverage, self._coverage.scales, self._spectra(maps)
        decoupling, windows = self._decoupling[:, scales.high], self._decoupling @ coverage.coupling
        return [
            CleanedSky(
                multipoles=np.array([scales.lmin, scales.lmax, scales.width]),
                low=maps.low[sky],
                response=coverage.low.response,
                spread=coverage.low.spread,
                uncertain=np.array([low.noise, low.white, low.templates]),
                certain=low.fitted,
                low_spreads=np.array(tuning.LOW_SPREADS),
                high=(decoupling @ cl[sky] - parts.sum(axis=0)) / maps.response[sky],
                high_windows=windows,
                high_parts=parts,
                high_scatter=decoupling @ scatter[sky] @ decoupling.T,
                high_spreads=np.array([maps.noise_spread[sky], 0, tuning.SHAPE_SPREAD]),
                gain_rms=np.array(maps.gain_rms[sky]),
                residual=low.steep,
                high_residual=parts[1],
            )
            for sky, (low, parts) in enumerate(
                zip(map(LowErrors._make, maps.low_errors), maps.high @ decoupling.T, strict=True)
            )
        ]


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)

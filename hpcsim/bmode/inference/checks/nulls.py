"""Null tests: whether the differences of a sky's splits are the noise that the run expects.

Each statistic is compared with the same of simulated noise, which has passed through the run's hits and windows.
"""

from functools import cached_property

import numpy as np
from scipy.special import fdtrc

from hpcsim.bmode.harmonics import LMIN, Modes, count_modes, per_mode, spectrum
from hpcsim.bmode.inference.cleaning.angles import complex_spectra
from hpcsim.bmode.inference.cleaning.separation import noise_fit, stacked
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.survey.coverage import ObservedAlm
from hpcsim.engine.streams import stream

TESTS = ("smooth spectrum", "E like B", "no sky")
_SIMULATIONS, _MOST_BINS = 200, 8


def _p_value(found: np.ndarray, simulated: np.ndarray) -> float:
    """Hotelling's, which allows for the few simulations (simulation, statistic)."""
    (count, size), miss = simulated.shape, found - simulated.mean(axis=0)
    square = miss @ np.linalg.solve(np.atleast_2d(np.cov(simulated.T)), miss) * count / (count + 1)
    return float(fdtrc(size, count - size, square * (count - size) / (size * (count - 1))))


def overall(p_values: np.ndarray) -> float:
    """The chance that the lowest of so many would be this low."""
    return float(-np.expm1(p_values.size * np.log1p(-p_values.min().clip(max=1 - 1e-12))))


class NullTests:
    def __init__(self, observatory: Observatory) -> None:
        self._observatory, self._fit, scales = observatory, noise_fit(observatory), observatory.scales
        first, end = scales.last_low + 1, scales.lmax + 1
        edges = (
            np.linspace(first, end, min(_MOST_BINS, (end - first) // max(scales.width, 2)) + 1)
            .round()
            .astype(int)
        )
        self._starts = np.square(sorted({scales.lmin, *edges[:-1]})) - LMIN**2
        smooth = np.vander(np.log(edges[1:] + edges[:-1]), min(3, len(edges) - 2))
        self._rough = np.linalg.svd(smooth)[0][:, smooth.shape[1] :]  # what no fit of the noise takes up

    @cached_property
    def _simulated(self) -> np.ndarray:
        """(1 or channel, simulation, E and B, mode), with a unit spectrum."""
        observatory, coverage, rng = (
            self._observatory,
            self._observatory.coverage,
            stream(0, "nulls", "noise", 0),
        )
        noise_shape, found = np.median(observatory.instrument.noise_shape(observatory.reach), axis=0), []
        no_beams = np.ones((len(coverage.noise_factors), len(noise_shape)))
        for _ in range(_SIMULATIONS):
            fields = rng.standard_normal((2, len(no_beams), count_modes(observatory.reach))) * per_mode(
                noise_shape**0.5
            )
            found.append(
                coverage.pure(stacked(coverage.with_hits(Modes(*fields), no_beams))).astype(np.float32)
            )
        expected = coverage.noise_factors * (coverage.coupling @ noise_shape[: observatory.lmax - 1])
        return np.stack(found, axis=1) / per_mode(np.sqrt(expected, dtype=np.float32))[:, None, None]

    def _statistics(self, nulls: np.ndarray, template: np.ndarray) -> list[np.ndarray]:
        """For each test (..., statistic), from whitened harmonics (..., E and B, mode)."""

        def binned(products: np.ndarray) -> np.ndarray:
            return np.add.reduceat(products, self._starts, axis=-1, dtype=float)

        (e, b), (sky_e, sky_b) = np.moveaxis(nulls, -2, 0), template.astype(nulls.dtype)
        power = binned(e**2 + b**2)
        return [
            np.log(power[..., -len(self._rough) :]) @ self._rough,
            np.concatenate([binned(e**2 - b**2) / power, binned(e * b) / power], axis=-1),
            np.concatenate([binned(e * sky_e + b * sky_b), binned(b * sky_e - e * sky_b)], axis=-1)
            / np.tile(np.sqrt(power), 2),
        ]

    def __call__(self, sky: ObservedAlm) -> np.ndarray:
        """Probabilities (null, channel, test), for the first sky."""
        assert sky.nulls
        nulls, maps = stacked(sky.nulls)[0], stacked(sky.pure)[0]
        noise = self._fit.of_nulls(complex_spectra(nulls, self._fit.edges).real, 1)[1]
        nulls, found = nulls / per_mode(np.sqrt(noise))[:, :, None], np.empty((*noise.shape[:2], len(TESTS)))
        for channel in range(len(maps)):
            # A channel's own map shares noise with the difference of unequal splits, so a neighbour's is used.
            other = maps[channel + 1 if channel + 1 < len(maps) else channel - 1]
            template = other / per_mode(np.sqrt(spectrum(other).sum(axis=0)))
            simulated = self._statistics(self._simulated[channel % len(self._simulated)], template)
            for row, null in zip(found, nulls[:, channel], strict=True):
                row[channel] = list(map(_p_value, self._statistics(null, template), simulated, strict=True))
        return found

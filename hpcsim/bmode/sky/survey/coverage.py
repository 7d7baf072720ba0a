"""What a survey sees of a sky. Simulations and a user's maps become the same `ObservedAlm`.

Pure harmonics are scaled so that a white sky keeps its spectrum. A part of the sky then differs from the whole in
having fewer modes, and a coupling between multipoles.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcsim.bmode.harmonics import LMIN, Modes, lmax_of, multipoles, per_mode
from hpcsim.bmode.sky.survey import low_modes, purity
from hpcsim.bmode.sky.survey.footprint import WINDOW_NSIDE, Footprint
from hpcsim.bmode.sky.survey.low_modes import LowModes
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.bmode.transforms import rings

_FINEST = 200
_LEAST_EVEN = 0.5  # of its typical value, below which the even window is not undone


def reach_of(lmax: int) -> int:
    """How far a cut sky is simulated, since a window brings power down from above lmax."""
    return lmax + max(17, lmax // 6)


class ObservedAlm(NamedTuple):
    """Harmonics (sky, channel, mode) in µK_CMB with no beam. On the whole sky, `plain` is `pure`."""

    plain: Modes  # of Q and U times the even window
    pure: Modes
    nulls: Modes | None = (
        None  # pure, (sky, null, channel, mode): differences of splits, with the maps' noise
    )

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> ObservedAlm:
        pure = self.pure.map(function)
        plain = pure if self.plain is self.pure else self.plain.map(function)
        return ObservedAlm(plain, pure, self.nulls and self.nulls.map(function))

    def plus(self, other: ObservedAlm) -> ObservedAlm:
        pure = Modes.combine(np.add, self.pure, other.pure)
        plain = pure if self.plain is self.pure else Modes.combine(np.add, self.plain, other.plain)
        return ObservedAlm(plain, pure, self.nulls)


class Patterns(NamedTuple):
    """Maps (..., ring, longitude). Those of power are over their mean."""

    signal: np.ndarray  # its power in the pure map
    noise: np.ndarray  # (1 or channel): the same
    plain_noise: np.ndarray  # its power in the plain map, which is 1 inside the footprint
    ratios: np.ndarray  # from the plain map to the pure one, and to the sky itself

    @property
    def total(self) -> np.ndarray:
        """Of signal and noise together."""
        return (self.signal + self.noise.mean(axis=0)) / 2


class WholeSky:
    """With even noise."""

    is_cut = is_uneven = False
    share = 1.0  # of the whole sky's modes
    holes = 0.0  # their share of the footprint

    def __init__(self, scales: Scales) -> None:
        self.scales = scales

    @cached_property
    def coupling(self) -> np.ndarray:
        """(ell, ell'): the mean spectrum of the pure harmonics, from the sky's. Each row adds up to 1."""
        return np.eye(self.scales.lmax - 1)

    def coupling_to(self, last: int) -> np.ndarray:
        """The same up to ell' = `last`, which stands for all above it too."""
        return np.eye(self.scales.lmax - 1, last - 1)

    def band_kernels(self, averages: np.ndarray) -> np.ndarray:
        """(4, band, band): the covariance of band means (band, ell) of the product of two unit spectra.

        The four are for signal with signal, signal with noise, noise with signal, and noise with noise.
        """
        return np.array([averages / (2 * multipoles(self.scales.lmax) + 1) @ averages.T] * 4)

    @cached_property
    def noise_factors(self) -> np.ndarray:
        """(1 or channel, ell): the noise of the pure harmonics, over the table's."""
        return np.ones((1, self.scales.lmax - 1))

    @cached_property
    def edge_loss(self) -> np.ndarray:
        """(ell): the factor on pure harmonics that the window's derivatives bring."""
        return np.ones(self.scales.lmax - 1)

    @cached_property
    def low(self) -> LowModes:
        return low_modes.whole_sky(self.scales)

    def decoupling(self, first: int) -> np.ndarray:
        """(step, ell): from the spectrum of the pure harmonics to the sky's, for the steps from the `first` on."""
        averages, members = self.scales.step_averages[first:], self.scales.members
        members = np.column_stack([members[:, : first + 1].sum(axis=1), members[:, first + 1 :]])
        return np.linalg.solve(averages @ self.coupling @ members, averages)

    def patterns(self, theta: np.ndarray, around: int) -> Patterns:
        even = np.ones((len(theta), around))
        return Patterns(even, even[None], even, even[None])

    def weights(self, nside: int) -> np.ndarray:
        """The window on a RING map, as it is in the pure map. It is zero where nothing is known."""
        return np.ones(12 * nside**2)

    def unevenness(self, nside: int) -> np.ndarray:
        """The noise's power on a RING map, over that of the pure harmonics."""
        return np.ones(12 * nside**2)

    def pure(self, alm: np.ndarray, beams: np.ndarray | None = None) -> np.ndarray:
        """Of a simulated sky's E or B (..., channel, mode), which is seen through `beams` (channel, ell)."""
        return alm

    def see(self, sky: Modes, beams: np.ndarray) -> ObservedAlm:
        return ObservedAlm(sky, sky)

    def with_hits(self, noise: Modes, beams: np.ndarray) -> Modes:
        """Even noise (..., channel, mode) with no beam, divided by the root of the hits."""
        return noise


class CutSky(WholeSky):
    """A part of the sky, or all of it with uneven noise."""

    is_cut = True

    def __init__(self, footprint: Footprint, low: LowModes | None = None) -> None:
        super().__init__(footprint.scales)
        self.footprint, self.is_uneven, lmax = footprint, bool(np.any(footprint.hits != 1)), self.scales.lmax
        self._coupling = purity.coupling(footprint.window, lmax)
        self.boost = self._coupling.sum(axis=1)
        self.coupling = self.coupling_to(lmax)
        squares, noise = self._patterns()
        shares = purity.edge_shares(multipoles(lmax)) ** 2
        self.noise_factors = (noise @ squares.T @ shares) / (squares.sum(axis=1) @ shares)
        self._power, self._noise = squares[0].mean(), noise @ squares[0] / squares[0].sum()
        self._even_scale = float(np.exp(np.log(self._noise).mean() / 2))
        self.edge_loss = np.sqrt(self._power / self.boost)
        total = squares[0] * (1 + np.mean(noise / self._noise[:, None], axis=0))
        self.share = float(total.mean() ** 2 / np.mean(total**2))
        self.holes = 1 - footprint.kept.mean() / footprint.filled.mean()
        if low:
            self.low = low

    def _patterns(self) -> tuple[np.ndarray, np.ndarray]:
        """The squares of the window and of its two derivatives, and the noise's power, as RING maps."""
        derivatives = [purity.derivative(self.footprint.window, n, rings(WINDOW_NSIDE)) for n in range(3)]
        return np.abs(derivatives) ** 2, 1 / self._hits(*_angles(WINDOW_NSIDE))

    def coupling_to(self, last: int) -> np.ndarray:
        return np.add.reduceat(self._coupling, np.arange(last - 1), axis=1) / self.boost[:, None]

    def band_kernels(self, averages: np.ndarray) -> np.ndarray:
        """In the narrow-kernel approximation (Efstathiou 2004). A band's power lies where the window and its
        derivatives put it, so its pattern is a sum of their squares."""
        import healpy as hp

        (squares, noise), lmax, finest = self._patterns(), self.scales.lmax, 2 * WINDOW_NSIDE
        maps = np.array([squares, squares * np.mean(noise / self._noise[:, None], axis=0)])
        shares = averages @ purity.edge_shares(multipoles(lmax)).T ** 2  # (band, derivative)
        weights = shares / (maps.mean(axis=2) @ shares.T)[..., None]
        alm = weights @ np.array([[hp.map2alm(one, finest, iter=0) for one in three] for three in maps])
        x, quadrature = np.polynomial.legendre.leggauss(lmax + finest // 2 + 1)
        legendre = np.polynomial.legendre.legvander(x, max(lmax, finest)).T
        bands, terms = averages @ legendre[LMIN : lmax + 1], (2 * np.arange(finest + 1) + 1) / (4 * np.pi)
        kernels = np.empty((2, 2, len(bands), len(bands)))
        for one, other, a, b in np.ndindex(kernels.shape):
            correlation = hp.alm2cl(alm[one, a], alm[other, b]) * terms @ legendre[: finest + 1]
            kernels[one, other, a, b] = quadrature @ (correlation * bands[a] * bands[b]) / 2
        return kernels.reshape(4, len(bands), -1)

    @cached_property
    def low(self) -> LowModes:
        return low_modes.under_window(self.footprint.window, self.boost, self.scales)

    def arrays(self) -> dict[str, np.ndarray]:
        """For a file."""
        return self.footprint.arrays() | (self.low._asdict() if self.scales.has_low else {})

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> CutSky:
        footprint = Footprint.from_arrays(arrays)
        return cls(
            footprint,
            LowModes(*map(arrays.__getitem__, LowModes._fields)) if footprint.scales.has_low else None,
        )

    def _hits(self, theta: np.ndarray, phi: np.ndarray) -> np.ndarray:
        import healpy as hp

        pixels, shares = hp.get_interp_weights(hp.npix2nside(self.footprint.hits.shape[1]), theta, phi)
        return np.array([np.sum(hits[pixels] * shares, axis=0) for hits in self.footprint.hits])

    def _hits_on_rings(self, theta: np.ndarray, around: int) -> np.ndarray:
        return self._hits(
            np.repeat(theta, around), np.tile(np.arange(around) * 2 * np.pi / around, len(theta))
        )

    @property
    def even(self) -> np.ndarray:
        """The window under which the plain map has the noise of the pure one."""
        return self.footprint.even * self._even_scale

    def patterns(self, theta: np.ndarray, around: int) -> Patterns:
        geometry = purity.ring_geometry(theta, around)
        window, even = (purity.derivative(alm, 0, geometry) for alm in (self.footprint.window, self.even))
        noise, signal = 1 / self._hits_on_rings(theta, around) / self._noise[:, None], window**2 / self._power
        plain_noise = even**2 * np.exp(np.log(noise).mean(axis=0))
        undone = plain_noise / np.maximum(plain_noise, _LEAST_EVEN**2) / np.maximum(even, 1e-3)
        maps = signal, signal * noise, plain_noise, np.array([undone * np.sqrt(signal), undone])
        return Patterns(*(values.reshape(*values.shape[:-1], len(theta), around) for values in maps))

    def weights(self, nside: int) -> np.ndarray:
        window = purity.derivative(self.footprint.window, 0, rings(nside)) / math.sqrt(self._power)
        return np.where(window > 0.05 * window.max(), window, 0)

    def unevenness(self, nside: int) -> np.ndarray:
        return np.mean(1 / self._hits(*_angles(nside)) / self._noise[:, None], axis=0)

    @property
    def _finest(self) -> int:
        """Of the window, in simulations."""
        return min(reach_of(self.scales.lmax) + self.scales.lmax, _FINEST)

    @cached_property
    def _rings(self) -> purity.Quadrature:
        """Exact for the low multipoles, which magnify any error, and good to a percent at lmax."""
        scales = self.scales
        needed = max(self._finest + scales.last_low + 20, 5 * scales.lmax // 4)
        return purity.Quadrature((reach_of(scales.lmax) + needed) // 2 + 1)

    @cached_property
    def _maps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The two windows and the noise's amplitude, on the rings."""
        on = self._rings
        return (
            purity.derivative(self.footprint.window, 0, on.geometry, lmax=self._finest),
            purity.derivative(self.even, 0, on.geometry),
            self._hits_on_rings(on.theta, len(on.phi)) ** -0.5,
        )

    def pure(self, alm: np.ndarray, beams: np.ndarray | None = None) -> np.ndarray:
        lmax = self.scales.lmax
        beams = np.ones(lmax_of(alm) - 1) if beams is None else beams
        before = per_mode(beams * purity.gain(multipoles(lmax_of(alm))))
        after = 1 / per_mode(beams[..., : lmax - 1] * np.sqrt(self.boost) * purity.gain(multipoles(lmax)))
        return self._rings.multiply(alm, self._maps[0], lmax, 0, before, after)

    def see(self, sky: Modes, beams: np.ndarray) -> ObservedAlm:
        assert sky.e is not None
        lmax, fields = self.scales.lmax, np.stack([sky.e, sky.b], axis=-2) * per_mode(beams)[:, None]
        plain = self._rings.multiply(fields, self._maps[1], lmax, 2) / per_mode(beams[:, None, : lmax - 1])
        return ObservedAlm(
            Modes(plain[..., 1, :], plain[..., 0, :]), sky.map(lambda field: self.pure(field, beams))
        )

    def with_hits(self, noise: Modes, beams: np.ndarray) -> Modes:
        if not self.is_uneven:
            return noise
        assert noise.e is not None
        fields, amplitudes = np.stack([noise.e, noise.b], axis=-2), self._maps[2]
        for channel, beam in enumerate(per_mode(beams)):
            own = fields[..., channel, :, :]
            own[:] = self._rings.multiply(
                own, amplitudes[channel % len(amplitudes)], lmax_of(own), 2, beam, 1 / beam
            )
        return Modes(fields[..., 1, :], fields[..., 0, :])


def _angles(nside: int) -> tuple[np.ndarray, np.ndarray]:
    import healpy as hp

    return hp.pix2ang(nside, np.arange(12 * nside**2))

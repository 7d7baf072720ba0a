"""Instruments: labelled channels with their beams, bands, and white and 1/f noise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hpcsim.bmode.emission import JY_PER_SR_PER_UK_GHZ2, cmb_spectrum
from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.instrument.passbands import quadrature
from hpcsim.bmode.instrument.windows import gaussian_beam
from hpcsim.engine.errors import UserError

_TOP_HAT = np.polynomial.legendre.leggauss(5)


@dataclass(frozen=True, eq=False)
class Instrument:
    """Arrays run over channels, in the order of frequency and then label."""

    labels: tuple[str, ...]
    frequency_ghz: np.ndarray
    fwhm_arcmin: np.ndarray
    depth_uk_arcmin: np.ndarray  # in Q or U, µK_CMB
    bandwidth_ghz: np.ndarray  # 0 for a single frequency
    ell_knee: np.ndarray  # 0 for white noise
    alpha_knee: np.ndarray  # positive
    # Measured ones. "band LABEL" is (GHz and the response to radiance, sample), and "beam LABEL" is from ell = 0.
    curves: Mapping[str, np.ndarray] = field(default_factory=dict)
    interpolated: tuple[str, ...] = ()  # the labels of bands that have more samples than their files

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def _arrays(self) -> list[np.ndarray]:
        return [values for values in vars(self).values() if isinstance(values, np.ndarray)]

    def select(self, channels: list[int]) -> Instrument:
        labels, rows = [self.labels[channel] for channel in channels], self.rows()
        chosen = Instrument.from_rows({label: rows[label] for label in labels}, self.curves)
        return replace(chosen, interpolated=tuple(label for label in self.interpolated if label in labels))

    def without_bands(self) -> Instrument:
        """But for measured ones."""
        return replace(self, bandwidth_ghz=np.zeros(len(self)))

    def without_beams(self) -> Instrument:
        bands = {name: curve for name, curve in self.curves.items() if name.startswith("band")}
        return replace(self, fwhm_arcmin=np.zeros(len(self)), curves=bands)

    def rows(self) -> dict[str, list[float]]:
        """Each channel's numbers, by label. White noise has no knee among them."""
        rows = np.array(self._arrays if self.ell_knee.any() else self._arrays[:-2]).T.tolist()
        return dict(zip(self.labels, rows, strict=True))

    @classmethod
    def from_rows(
        cls, rows: Mapping[str, Sequence[float]], curves: Mapping[str, np.ndarray] | None = None
    ) -> Instrument:
        labels = sorted(rows, key=lambda label: (rows[label][0], label))
        own = {name: curve for name, curve in (curves or {}).items() if name.partition(" ")[2] in labels}
        return replace(
            cls(tuple(labels), *np.array([[*rows[label], 0, 0][:6] for label in labels]).T), curves=own
        )

    def measured(self, kind: str, channel: int) -> np.ndarray | None:
        """Its "band" or its "beam"."""
        return self.curves.get(f"{kind} {self.labels[channel]}")

    @property
    def has_band(self) -> np.ndarray:
        return (self.bandwidth_ghz > 0) | [self.measured("band", c) is not None for c in range(len(self))]

    def beams(self, lmax: int) -> np.ndarray:
        """(channel, ell), from ell = 2."""
        beams = gaussian_beam(self.fwhm_arcmin, lmax)
        for channel, label in enumerate(self.labels):
            if (beam := self.measured("beam", channel)) is not None:
                if len(beam) <= lmax or beam[LMIN : lmax + 1].min() <= 0:
                    raise UserError(
                        f"The beam of channel {label} is not positive all the way to ell = {lmax}, which the run "
                        "needs. Give more of it, or lower sky.lmax."
                    )
                beams[channel] = beam[: lmax + 1]
        return beams[:, LMIN:]

    def noise_shape(self, lmax: int) -> np.ndarray:
        """The noise power over its white part, (channel, ell): 1 + (ell_knee / ell)^alpha_knee."""
        knee = self.ell_knee[:, None]
        return 1 + (knee > 0) * (knee / multipoles(lmax)) ** self.alpha_knee[:, None]

    def noise_spectra(self, lmax: int) -> np.ndarray:
        """N_ell (channel, ell) in µK², with each channel's beam divided out."""
        depth = np.radians(self.depth_uk_arcmin / 60)
        return (depth[:, None] / self.beams(lmax)) ** 2 * self.noise_shape(lmax)

    def band(self, channel: int) -> tuple[np.ndarray, np.ndarray]:
        """Frequencies, and weights that turn µK_RJ there into the channel's µK_CMB.

        A band that was not measured is flat in intensity. The CMB's response is exactly 1.
        """
        if (samples := self.measured("band", channel)) is not None:
            ghz, weights = quadrature(samples)
        else:
            nodes, weights = _TOP_HAT if self.bandwidth_ghz[channel] else (np.zeros(1), np.ones(1))
            ghz = self.frequency_ghz[channel] + nodes * self.bandwidth_ghz[channel] / 2
            weights = weights * ghz**2
        return ghz, weights / (weights @ cmb_spectrum(ghz))

    @cached_property
    def _bands(self) -> list[list[list[float]]]:
        return [np.transpose(self.band(channel)).tolist() for channel in range(len(self))]

    def observe(self, emission: Callable[[float], np.ndarray], channel: int) -> np.ndarray:
        """What a channel sees, in µK_CMB, of `emission(ghz)` in µK_RJ."""
        terms = [weight * emission(ghz) for ghz, weight in self._bands[channel]]
        return sum(terms[1:], start=terms[0])

    def uk_cmb_per(self, unit: str, channel: int) -> float:
        """For the units "uK_CMB", and "uK_RJ" or "Jy/sr" as averages over the band in intensity."""
        ghz, weights = self.band(channel)
        factors = {"uK_CMB": 1, "uK_RJ": weights.sum(), "Jy/sr": weights @ ghz**-2 / JY_PER_SR_PER_UK_GHZ2}
        return float(factors[unit])

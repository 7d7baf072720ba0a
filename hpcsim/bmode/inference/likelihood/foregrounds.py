"""Models of the foregrounds' cross-spectra. docs/cross-spectra.md has their equations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.linalg import block_diag

from hpcsim.bmode.emission import DUST_GHZ, KELVIN_PER_GHZ, SYNCHROTRON_GHZ, cmb_spectrum
from hpcsim.bmode.instrument.passbands import quadrature
from hpcsim.bmode.sky.cross import CrossSpectra, pairs

PIVOT = 80  # the multipole of every amplitude
_DECORRELATION_GHZ = 217.0, 353.0  # between which `delta_dust` is the correlation

Values = Mapping[str, np.ndarray]  # of the parameters, each (sample, 1)


@dataclass(frozen=True)
class Prior:
    """A normal law, cut at `low` and `high`. It is flat with no `sigma`, and `mean` is then where a fit starts."""

    mean: float
    sigma: float = np.inf
    low: float = -np.inf
    high: float = np.inf

    @classmethod
    def fixed(cls, value: float) -> Prior:
        return cls(value, low=value, high=value)

    @classmethod
    def flat(cls, low: float, high: float) -> Prior:
        return cls((low + high) / 2, low=low, high=high)


class Foregrounds(Protocol):
    departures: int  # how many numbers each bin has for itself, each with a unit normal prior

    @property
    def priors(self) -> Mapping[str, Prior]: ...

    def __call__(self, values: Values, departures: np.ndarray, /) -> np.ndarray:
        """Band powers (sample, bin, pair). `departures` is (sample, kind, bin)."""


class Bands:
    """All channels' bands, as one list of frequencies."""

    def __init__(self, spectra: CrossSpectra) -> None:
        nodes = [quadrature(band) for band in spectra.bands]
        self.ghz = np.concatenate([ghz for ghz, _ in nodes])
        # (frequency, channel): from µK_RJ to each channel's µK_CMB
        self.weights = block_diag(*(weights / (weights @ cmb_spectrum(ghz)) for ghz, weights in nodes)).T
        self.centres_ghz = np.array(
            [np.trapezoid(ghz * gain, ghz) / np.trapezoid(gain, ghz) for ghz, gain in spectra.bands]
        )


class _DustAndSynchrotron:
    """What both models share. Spectra in frequency are 1 µK_CMB at 353 and at 23 GHz."""

    def __init__(self, spectra: CrossSpectra) -> None:
        self._spectra, self._bands, ell = spectra, Bands(spectra), spectra.multipoles
        self._first, self._second = pairs(len(spectra.labels))
        self._ln_ell, self._to_cl = np.log(ell / PIVOT), 2 * np.pi / (ell * (ell + 1))
        self._x_dust, self._x_sync = (np.log(self._bands.ghz / ghz) for ghz in (DUST_GHZ, SYNCHROTRON_GHZ))
        centres = self._bands.centres_ghz
        apart = np.log(centres[self._first] / centres[self._second])
        self._apart = (apart / np.log(np.divide(*_DECORRELATION_GHZ))) ** 2

    def _dust(self, values: Values) -> np.ndarray:
        """(sample, frequency) in µK_RJ."""
        per_ghz = KELVIN_PER_GHZ / values["T_dust"]
        planck = np.expm1(per_ghz * DUST_GHZ) / np.expm1(per_ghz * self._bands.ghz)
        return np.exp((values["beta_dust"] + 1) * self._x_dust) * planck * cmb_spectrum(DUST_GHZ)

    def _sync(self, values: Values) -> np.ndarray:
        return np.exp(values["beta_sync"] * self._x_sync) * cmb_spectrum(SYNCHROTRON_GHZ)

    def _cross(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """(sample, 1, pair) from (sample, channel): a_i b_j + a_j b_i."""
        return (a[:, self._first] * b[:, self._second] + a[:, self._second] * b[:, self._first])[:, None]

    def _power_law(self, alpha: np.ndarray) -> np.ndarray:
        """(sample, bin, pair or 1), for D_ell = (ell / 80)^alpha."""
        return self._spectra.binned(np.exp(alpha * self._ln_ell) * self._to_cl)

    def _dust_power_law(self, values: Values) -> np.ndarray:
        """With the decorrelation. Above 1 it is mirrored, so that data can test delta_dust = 1 from both sides."""
        alpha, lost = values["alpha_dust"], 1 - values["delta_dust"]
        if not lost.any():
            return self._power_law(alpha)
        growth = np.log1p(-abs(lost)) * np.exp(values["gamma_dust"] * self._ln_ell)
        cl, windows = np.exp(alpha * self._ln_ell) * self._to_cl, self._spectra.windows
        by_pair = [
            (cl * (1 + np.sign(lost) * np.expm1(apart * growth))) @ windows[:, pair % windows.shape[1]].T
            for pair, apart in enumerate(self._apart)
        ]
        return np.stack(by_pair, axis=-1)


_FIXED = {"T_dust": Prior.fixed(19.6), "delta_dust": Prior.fixed(1), "gamma_dust": Prior.fixed(1)}


class PowerLaw(_DustAndSynchrotron):
    """The model and the priors of BICEP2/Keck X (2018)."""

    departures = 0
    priors: Mapping[str, Prior] = {
        "A_dust": Prior.flat(0, 15),
        "alpha_dust": Prior.flat(-1, 0),
        "beta_dust": Prior(1.59, 0.11, 1.04, 2.14),
        "A_sync": Prior(1, low=0, high=50),
        "alpha_sync": Prior.flat(-1, 0),
        "beta_sync": Prior(-3.1, 0.3, -4.5, -2),
        "epsilon": Prior.flat(-1, 1),
    } | _FIXED

    def __call__(self, values: Values, _: np.ndarray, /) -> np.ndarray:
        dust, sync = (
            np.sqrt(abs(values[f"A_{name}"])) * (law @ self._bands.weights)
            for name, law in (("dust", self._dust(values)), ("sync", self._sync(values)))
        )
        shared = self._power_law((values["alpha_dust"] + values["alpha_sync"]) / 2)
        return (
            self._dust_power_law(values) * self._cross(dust, dust / 2)
            + self._power_law(values["alpha_sync"]) * self._cross(sync, sync / 2)
            + shared * self._cross(values["epsilon"] * dust, sync)
        )


class Moments(_DustAndSynchrotron):
    """Spectral indices that vary over the sky, to second order, and power laws from which each bin may depart.

    Nothing is held positive: on a simple sky that would bias r low. The variances have wide priors, since narrow ones
    bias it high. The other widths are about the spread of the fits to random Galaxies.
    """

    priors: Mapping[str, Prior] = {
        "A_dust": Prior(0, 1e4),
        "alpha_dust": Prior(-0.5, 0.5),
        "beta_dust": Prior(1.55, 0.3),
        "curvature_dust": Prior(0, 0.1),
        "variance_dust": Prior(0, 1),
        "A_sync": Prior(0, 1e3),
        "alpha_sync": Prior(-0.8, 0.5),
        "beta_sync": Prior(-3.1, 0.3),
        "curvature_sync": Prior(0, 0.2),
        "variance_sync": Prior(0, 0.5),
        "rho": Prior(0, 0.3),
        "rho_slope": Prior(0, 0.05),
    } | _FIXED
    # The rms of each bin's own departure.
    SCATTER = {"A_dust": 0.5, "beta_dust": 0.02, "A_sync": 0.5}
    departures = len(SCATTER)

    def _orders(self, law: np.ndarray, x: np.ndarray, curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean spectrum and its derivative by the index, each (sample, channel)."""
        curved = law * np.exp(curvature * x**2 / 2)
        return curved @ self._bands.weights, (curved * x) @ self._bands.weights

    def _expansion(
        self, mean: np.ndarray, slope: np.ndarray, shift: np.ndarray | float, variance: np.ndarray
    ) -> np.ndarray:
        return (
            self._cross(mean, mean / 2)
            + shift * self._cross(mean, slope)
            + variance[..., None] * self._cross(slope, slope / 2)
        )

    def __call__(self, values: Values, departures: np.ndarray, /) -> np.ndarray:
        own = {
            name: rms * departures[:, kind, :, None] for kind, (name, rms) in enumerate(self.SCATTER.items())
        }
        dust, dust_slope = self._orders(self._dust(values), self._x_dust, values["curvature_dust"])
        sync, sync_slope = self._orders(self._sync(values), self._x_sync, values["curvature_sync"])
        dust_level = values["A_dust"][..., None] * (1 + own["A_dust"])
        sync_level = values["A_sync"][..., None] * (1 + own["A_sync"]) * self._power_law(values["alpha_sync"])
        shared = self._cross(dust, values["rho"] * sync + values["rho_slope"] * sync_slope)
        return (
            dust_level
            * self._dust_power_law(values)
            * self._expansion(dust, dust_slope, own["beta_dust"], values["variance_dust"])
            + sync_level * self._expansion(sync, sync_slope, 0, values["variance_sync"])
            + dust_level * self._power_law(values["alpha_dust"]) * shared
        )


MODELS: Mapping[str, type[Moments | PowerLaw]] = {"moments": Moments, "power-law": PowerLaw}

"""Models of the sky-averaged 21-cm signal. Parameters are (..., parameter), signals (..., channel) in K.

Single precision is good to 0.001 mK and far faster. Ask for `dtype=np.float64` to take finite differences.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hpcsim.global21 import gas

REST_FREQUENCY_MHZ = 1420.4057
# Harker (2015). J_ref is in 1e-21 erg/s/cm²/Hz/sr, and the others are redshifts.
TANH_FIDUCIAL = {
    "J_ref": 11.69, "J_z0": 18.54, "J_dz": 3.31, "T_z0": 9.77, "T_dz": 2.82, "X_z0": 8.68, "X_dz": 2.83,
}  # fmt: skip

_HEATING_K = 1000.0
_COUPLING_PER_J = 11.03727
_T_STAR_OVER_A10 = 0.068 / 2.85e-15
_CACHED_VALUES = 8192  # a block of models whose temporaries fit the L2 cache


@lru_cache(maxsize=16)
def _channel_terms(frequency_bytes: bytes, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """All that does not depend on the parameters."""
    z = REST_FREQUENCY_MHZ / np.frombuffer(frequency_bytes) - 1
    t_gas, electrons = gas.thermal_history(z)
    t_gamma = gas.T_CMB_K * (1 + z)
    collisions = gas.HYDROGEN_PER_CM3 * (1 + z) ** 3 * _T_STAR_OVER_A10 / t_gamma
    baryons, matter = gas.OMEGA_B * gas.H**2, gas.OMEGA_M * gas.H**2
    saturated = 0.027 * baryons / 0.023 * np.sqrt(0.15 / matter * (1 + z) / 10)
    photons = _COUPLING_PER_J / (1 + z)
    terms = [z, np.ones_like(z), t_gas, t_gamma, collisions, collisions * electrons, photons, saturated]
    return np.array(terms, dtype), gas.rate_lines().astype(dtype)


def _tanh_block(j_ref: np.ndarray, lines: np.ndarray, terms: np.ndarray, rates: np.ndarray) -> np.ndarray:
    t_gas, t_gamma, by_atoms, by_electrons, by_photons, saturated = terms[2:]
    # (1 + tanh(x)) / 2 = 1 / (1 + exp(-2 x)), and numpy's exp is twice as fast as its tanh.
    over_j, over_t, over_neutral = 1 + np.exp(lines @ terms[:2])
    t_k = t_gas + _HEATING_K / over_t
    atom_0, atom_1, electron_0, electron_1 = rates.take(t_k.astype(np.intp), axis=0).transpose(2, 0, 1)
    coupling = by_atoms * (atom_0 + atom_1 * t_k) + by_electrons * (electron_0 + electron_1 * t_k)
    coupling += by_photons * (j_ref / over_j)
    # Eq. 4 with colour temperature T_K gives 1 - T_gamma / T_s = x / (1 + x) (1 - T_gamma / T_K).
    return saturated * coupling * (t_k - t_gamma) / ((1 + coupling) * t_k * over_neutral)


def tanh_signal(frequency_mhz: np.ndarray, parameters: np.ndarray, *, dtype: type = np.float32) -> np.ndarray:
    """Eqs. 3, 4 and 6 as ARES computes them, with the parameters in the order of TANH_FIDUCIAL."""
    parameters = np.asarray(parameters, dtype)
    terms, rates = _channel_terms(np.asarray(frequency_mhz, float).tobytes(), dtype)
    j_ref, j_z0, j_dz, t_z0, t_dz, x_z0, x_dz = parameters.reshape(-1, parameters.shape[-1]).T
    slopes = 2 / np.array([j_dz, t_dz, -x_dz])
    lines = np.stack([slopes, -slopes * [j_z0, t_z0, x_z0]], axis=-1)  # -2 x, as a line in z
    signal: np.ndarray = np.empty((len(j_ref), len(frequency_mhz)), dtype)
    block = max(1, _CACHED_VALUES // len(frequency_mhz))
    with np.errstate(over="ignore"):  # far from a step, 1 / inf is the right answer
        for rows in (slice(start, start + block) for start in range(0, len(signal), block)):
            signal[rows] = _tanh_block(j_ref[rows, None], lines[:, rows], terms, rates)
    return signal.reshape(*parameters.shape[:-1], len(frequency_mhz))


def flattened_gaussian(
    frequency_mhz: np.ndarray, parameters: np.ndarray, *, dtype: type = np.float32
) -> np.ndarray:
    """The trough of Bowman et al. (2018): depth A in K, centre nu0 and width w in MHz, flattening tau."""
    parameters = np.asarray(parameters, dtype)
    depth, centre, width, tau = np.moveaxis(parameters, -1, 0)[..., None]
    offset = (np.asarray(frequency_mhz, parameters.dtype) - centre) / width
    exponent = 4 * offset**2 * np.log(-np.log1p(np.expm1(-tau) / 2) / tau)
    return -depth * np.expm1(-tau * np.exp(np.maximum(exponent, -40))) / np.expm1(-tau)


@dataclass(frozen=True)
class SignalModel:
    """A model, its default ranges, and the parameters that it divides by, which must stay above zero."""

    evaluate: Callable[..., np.ndarray]
    ranges: dict[str, tuple[float, float]]
    divisors: tuple[str, ...]


SIGNALS = {
    "tanh": SignalModel(
        tanh_signal,
        {name: (0.5 * value, 1.5 * value) for name, value in TANH_FIDUCIAL.items()},
        ("J_dz", "T_dz", "X_dz"),
    ),
    "flattened-gaussian": SignalModel(
        flattened_gaussian, {"A": (0, 1.5), "nu0": (60, 90), "w": (5, 40), "tau": (0.5, 20)}, ("w", "tau")
    ),
}

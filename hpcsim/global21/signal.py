"""Models of the sky-averaged 21-cm signal. Parameters are by name or (..., parameter), and signals (..., channel) in K.

Single precision is good to 0.001 mK and far faster. Ask for `dtype=np.float64` to take finite differences.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpcsim.global21 import gas
from hpcsim.global21.parameters import Named, Parameters, named

REST_FREQUENCY_MHZ = 1420.4057
# Harker (2015). J_ref is in 1e-21 erg/s/cm²/Hz/sr, and the others are redshifts.
TANH_FIDUCIAL = {
    "J_ref": 11.69, "J_z0": 18.54, "J_dz": 3.31, "T_z0": 9.77, "T_dz": 2.82, "X_z0": 8.68, "X_dz": 2.83,
}  # fmt: skip

_HEATING_K = 1000.0
_COUPLING_PER_J = 11.03727
_T_STAR_OVER_A10 = 0.068 / 2.85e-15
_CACHED_VALUES = 8192  # a block of models whose temporaries fit the L2 cache


class _Channels(NamedTuple):
    """All that does not depend on the parameters, by channel."""

    z_and_one: np.ndarray  # (2, channel), so that a matrix product gives a line in z for many models
    t_gas: np.ndarray
    t_gamma: np.ndarray
    by_atoms: np.ndarray
    by_electrons: np.ndarray
    by_photons: np.ndarray
    saturated: np.ndarray
    rates: np.ndarray  # `gas.rate_lines`


@lru_cache(maxsize=16)
def _channels(frequency_bytes: bytes, dtype: type) -> _Channels:
    z = REST_FREQUENCY_MHZ / np.frombuffer(frequency_bytes) - 1
    t_gas, electrons = gas.thermal_history(z)
    t_gamma = gas.T_CMB_K * (1 + z)
    collisions = gas.HYDROGEN_PER_CM3 * (1 + z) ** 3 * _T_STAR_OVER_A10 / t_gamma
    baryons, matter = gas.OMEGA_B * gas.H**2, gas.OMEGA_M * gas.H**2
    exact = _Channels(
        z_and_one=np.array([z, np.ones_like(z)]),
        t_gas=t_gas,
        t_gamma=t_gamma,
        by_atoms=collisions,
        by_electrons=collisions * electrons,
        by_photons=_COUPLING_PER_J / (1 + z),
        saturated=0.027 * baryons / 0.023 * np.sqrt(0.15 / matter * (1 + z) / 10),
        rates=gas.rate_lines(),
    )
    return _Channels(*(values.astype(dtype) for values in exact))


def _tanh_block(j_ref: np.ndarray, lines: np.ndarray, at: _Channels) -> np.ndarray:
    # (1 + tanh(x)) / 2 = 1 / (1 + exp(-2 x)), and numpy's exp is twice as fast as its tanh.
    over_j, over_t, over_neutral = 1 + np.exp(lines @ at.z_and_one)
    t_k = at.t_gas + _HEATING_K / over_t
    atom_0, atom_1, electron_0, electron_1 = at.rates.take(t_k.astype(np.intp), axis=0).transpose(2, 0, 1)
    coupling = at.by_atoms * (atom_0 + atom_1 * t_k) + at.by_electrons * (electron_0 + electron_1 * t_k)
    coupling += at.by_photons * (j_ref / over_j)
    # Eq. 4 with colour temperature T_K gives 1 - T_gamma / T_s = x / (1 + x) (1 - T_gamma / T_K).
    return at.saturated * coupling * (t_k - at.t_gamma) / ((1 + coupling) * t_k * over_neutral)


def tanh_signal(frequency_mhz: np.ndarray, parameters: Parameters, *, dtype: type = np.float32) -> np.ndarray:
    """Eqs. 3, 4 and 6 as ARES computes them, with the parameters of TANH_FIDUCIAL, by name or in its order."""
    shaped = named(TANH_FIDUCIAL, parameters, dtype)
    p = {name: value.ravel() for name, value in shaped.items()}
    at = _channels(np.asarray(frequency_mhz, float).tobytes(), dtype)
    slopes = 2 / np.array([p["J_dz"], p["T_dz"], -p["X_dz"]])
    lines = np.stack([slopes, -slopes * [p["J_z0"], p["T_z0"], p["X_z0"]]], axis=-1)  # -2 x, as a line in z
    signal: np.ndarray = np.empty((len(p["J_ref"]), len(frequency_mhz)), dtype)
    block = max(1, _CACHED_VALUES // len(frequency_mhz))
    with np.errstate(over="ignore"):  # far from a step, 1 / inf is the right answer
        for rows in (slice(start, start + block) for start in range(0, len(signal), block)):
            signal[rows] = _tanh_block(p["J_ref"][rows, None], lines[:, rows], at)
    return signal.reshape(*shaped["J_ref"].shape[:-1], len(frequency_mhz))


def flattened_gaussian(
    frequency_mhz: np.ndarray, parameters: Parameters, *, dtype: type = np.float32
) -> np.ndarray:
    """The trough of Bowman et al. (2018): depth A in K, centre nu0 and width w in MHz, flattening tau."""
    p = named(("A", "nu0", "w", "tau"), parameters, dtype)
    offset, tau = (np.asarray(frequency_mhz, dtype) - p["nu0"]) / p["w"], p["tau"]
    exponent = 4 * offset**2 * np.log(-np.log1p(np.expm1(-tau) / 2) / tau)
    return -p["A"] * np.expm1(-tau * np.exp(np.maximum(exponent, -40))) / np.expm1(-tau)


def gaussian(frequency_mhz: np.ndarray, parameters: Parameters, *, dtype: type = np.float32) -> np.ndarray:
    """A trough of depth A in K, with its centre nu0 and its full width at half depth w in MHz."""
    p = named(("A", "nu0", "w"), parameters, dtype)
    return -p["A"] * np.exp2(
        -np.minimum(4 * ((np.asarray(frequency_mhz, dtype) - p["nu0"]) / p["w"]) ** 2, 60)
    )


@dataclass(frozen=True)
class SignalModel:
    """A model, its default ranges, and the parameters that it divides by, which must stay above zero."""

    function: Callable[..., np.ndarray]
    ranges: dict[str, tuple[float, float]]
    divisors: tuple[str, ...]

    def evaluate(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray:
        """In the precision of the parameters."""
        return self.function(frequency_mhz, parameters, dtype=np.result_type(*parameters.values()).type)


SIGNALS = {
    "tanh": SignalModel(
        tanh_signal,
        {name: (0.5 * value, 1.5 * value) for name, value in TANH_FIDUCIAL.items()},
        ("J_dz", "T_dz", "X_dz"),
    ),
    "flattened-gaussian": SignalModel(
        flattened_gaussian, {"A": (0, 1.5), "nu0": (60, 90), "w": (5, 40), "tau": (0.5, 20)}, ("w", "tau")
    ),
    "gaussian": SignalModel(gaussian, {"A": (0, 1.5), "nu0": (60, 90), "w": (5, 40)}, ("w",)),
}

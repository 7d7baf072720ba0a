"""The antenna's gain, G = 1 - |Gamma|² (eq. 9). Parameters are by name, and gains (..., channel)."""

from dataclasses import dataclass

import numpy as np

from hpcsim.global21.foreground import around
from hpcsim.global21.parameters import Named, named

# Eqs. 10 and 11: Gamma = c0 + c1 sin(w1 nu + p1) + c2 sin(w2 nu), with nu in MHz.
SIMPLE = {"c0": 0.4, "c1": 0.5, "w1": 0.044, "p1": 0.7}
MODERATE = SIMPLE | {"c2": -0.05, "w2": 0.25}


def reflection(frequency_mhz: np.ndarray, p: Named) -> np.ndarray:
    """Gamma, from the parameters of SIMPLE or MODERATE."""
    gamma = p["c0"] + p["c1"] * np.sin(p["w1"] * frequency_mhz + p["p1"])
    return gamma + p["c2"] * np.sin(p["w2"] * frequency_mhz) if "c2" in p else gamma


@dataclass(frozen=True)
class KnownAntenna:
    """A gain that is known exactly, as a table (frequency, gain) that holds every channel."""

    frequency_mhz: np.ndarray
    values: np.ndarray

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        return {}

    def gain(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray:
        return np.interp(frequency_mhz, self.frequency_mhz, self.values)


@dataclass(frozen=True)
class VaryingAntenna:
    """Sinusoids whose parameters are known only to lie in `ranges`."""

    ranges: dict[str, tuple[float, float]]

    def gain(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray:
        return 1 - reflection(frequency_mhz, parameters) ** 2

    def derivatives(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray:
        """Of the gain: (..., parameter, channel)."""
        p, phase = parameters, parameters["w1"] * frequency_mhz + parameters["p1"]
        sine, slope = np.sin(phase), p["c1"] * np.cos(phase)
        gamma = p["c0"] + p["c1"] * sine
        by = {"c0": np.ones_like(sine), "c1": sine, "w1": slope * frequency_mhz, "p1": slope}
        if "c2" in p:
            by["c2"], by["w2"] = (
                np.sin(p["w2"] * frequency_mhz),
                p["c2"] * frequency_mhz * np.cos(p["w2"] * frequency_mhz),
            )
            gamma += p["c2"] * by["c2"]
        return -2 * gamma[..., None, :] * np.stack([by[name] for name in self.ranges], axis=-2)


def paper_antenna(
    case: str, frequency_mhz: np.ndarray, *, variation: float = 0.05
) -> KnownAntenna | VaryingAntenna:
    """One of perfect, simple, moderate, simple-varying and moderate-varying."""
    if case == "perfect":
        return KnownAntenna(frequency_mhz, np.ones(len(frequency_mhz)))
    values = {"simple": SIMPLE, "moderate": MODERATE}[case.removesuffix("-varying")]
    if case.endswith("-varying"):
        return VaryingAntenna({name: around(value, variation) for name, value in values.items()})
    return KnownAntenna(frequency_mhz, 1 - reflection(frequency_mhz, named(values, values)) ** 2)


def measured_antenna(measured_mhz: np.ndarray, gamma: np.ndarray, frequency_mhz: np.ndarray) -> KnownAntenna:
    """A measured reflection coefficient, splined: straight lines would leave kinks far above the signal."""
    from scipy.interpolate import CubicSpline

    return KnownAntenna(frequency_mhz, 1 - np.abs(CubicSpline(measured_mhz, gamma)(frequency_mhz)) ** 2)

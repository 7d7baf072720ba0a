"""The antenna's gain, G = 1 - |Gamma|² (eq. 9). Parameters are (..., parameter), gains (..., channel)."""

from dataclasses import dataclass

import numpy as np

from hpcsim.global21.foreground import around

# Eqs. 10 and 11: Gamma = c0 + c1 sin(w1 nu + p1) + c2 sin(w2 nu), with nu in MHz.
SIMPLE = {"c0": 0.4, "c1": 0.5, "w1": 0.044, "p1": 0.7}
MODERATE = SIMPLE | {"c2": -0.05, "w2": 0.25}


def reflection(frequency_mhz: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Gamma, from parameters in the order of SIMPLE or MODERATE."""
    c0, c1, w1, p1, *ripple = np.moveaxis(parameters, -1, 0)[..., None]
    gamma = c0 + c1 * np.sin(w1 * frequency_mhz + p1)
    return gamma + ripple[0] * np.sin(ripple[1] * frequency_mhz) if ripple else gamma


@dataclass(frozen=True)
class KnownAntenna:
    """A gain that is known exactly, as a table (frequency, gain) that holds every channel."""

    frequency_mhz: np.ndarray
    values: np.ndarray

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        return {}

    def gain(self, frequency_mhz: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        return np.interp(frequency_mhz, self.frequency_mhz, self.values)

    def derivatives(self, frequency_mhz: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        return np.empty((*parameters.shape, len(frequency_mhz)))


@dataclass(frozen=True)
class VaryingAntenna:
    """Sinusoids whose parameters are known only to lie in `ranges`."""

    ranges: dict[str, tuple[float, float]]

    def gain(self, frequency_mhz: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        return 1 - reflection(frequency_mhz, parameters) ** 2

    def derivatives(self, frequency_mhz: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Of the gain: (..., parameter, channel)."""
        c0, c1, w1, p1, *ripple = np.moveaxis(parameters, -1, 0)[..., None]
        sine, slope = np.sin(w1 * frequency_mhz + p1), c1 * np.cos(w1 * frequency_mhz + p1)
        gamma = c0 + c1 * sine
        terms = [np.ones_like(sine), sine, slope * frequency_mhz, slope]
        if ripple:
            c2, w2 = ripple
            terms += [np.sin(w2 * frequency_mhz), c2 * frequency_mhz * np.cos(w2 * frequency_mhz)]
            gamma += c2 * terms[-2]
        return -2 * gamma[..., None, :] * np.stack(terms, axis=-2)


Antenna = KnownAntenna | VaryingAntenna


def paper_antenna(case: str, frequency_mhz: np.ndarray, *, variation: float = 0.05) -> Antenna:
    """One of perfect, simple, moderate, simple-varying and moderate-varying."""
    if case == "perfect":
        return KnownAntenna(frequency_mhz, np.ones(len(frequency_mhz)))
    values = {"simple": SIMPLE, "moderate": MODERATE}[case.removesuffix("-varying")]
    if case.endswith("-varying"):
        return VaryingAntenna({name: around(value, variation) for name, value in values.items()})
    return KnownAntenna(frequency_mhz, 1 - reflection(frequency_mhz, np.array([*values.values()])) ** 2)


def measured_antenna(measured_mhz: np.ndarray, gamma: np.ndarray, frequency_mhz: np.ndarray) -> KnownAntenna:
    """A measured reflection coefficient, splined: straight lines would leave kinks far above the signal."""
    from scipy.interpolate import CubicSpline

    return KnownAntenna(frequency_mhz, 1 - np.abs(CubicSpline(measured_mhz, gamma)(frequency_mhz)) ** 2)

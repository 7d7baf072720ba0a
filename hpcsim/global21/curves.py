"""Signals that no formula gives: a free curve, and a table of curves from any code."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hpcsim.global21.parameters import Named


def _spline(knots: np.ndarray, values: np.ndarray, frequency_mhz: np.ndarray) -> np.ndarray:
    from scipy.interpolate import CubicSpline

    return CubicSpline(knots, values, axis=1, bc_type="natural")(frequency_mhz)


def free_ranges(knots: int) -> dict[str, tuple[float, float]]:
    return {f"T{knot}": (-1.0, 0.2) for knot in range(1, knots + 1)}


@dataclass(frozen=True)
class FreeForm:
    """A cubic spline that is zero at the band's ends, through T1, T2, ... in K at even steps between them."""

    low_mhz: float
    high_mhz: float
    knots: int

    @property
    def ranges(self) -> Mapping[str, tuple[float, float]]:
        return free_ranges(self.knots)

    def evaluate(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray:
        values = np.concatenate([parameters[name] for name in self.ranges], axis=-1)
        places = np.linspace(self.low_mhz, self.high_mhz, self.knots + 2)
        return values @ _spline(places, np.eye(self.knots + 2)[1:-1], frequency_mhz).astype(values.dtype)


class Tabulated:
    """`scale` times the curve (curve, frequency) whose number, counted from 1, is nearest to `curve`."""

    def __init__(self, frequency_mhz: np.ndarray, curves_k: np.ndarray) -> None:
        self.frequency_mhz, self.curves_k, self._splined = frequency_mhz, curves_k, dict[bytes, np.ndarray]()

    @property
    def ranges(self) -> Mapping[str, tuple[float, float]]:
        return {"curve": (0.5, len(self.curves_k) + 0.5), "scale": (0.0, 2.0)}

    def evaluate(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray:
        if (key := frequency_mhz.tobytes()) not in self._splined:
            self._splined[key] = _spline(self.frequency_mhz, self.curves_k, frequency_mhz)
        rows = (parameters["curve"][..., 0] - 0.5).astype(int).clip(0, len(self.curves_k) - 1)
        return (parameters["scale"] * self._splined[key][rows]).astype(parameters["scale"].dtype)

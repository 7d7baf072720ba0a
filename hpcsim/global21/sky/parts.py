"""The four parts of a spectrum, T = (signal + foreground) gain + noise. docs/parts.md shows how to write one.

`ranges` gives each parameter's name and its flat prior. Each value of `parameters` has the shape (..., 1), so that
it broadcasts against the channels, and results are (..., channel).
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from hpcsim.global21.parameters import Named

Ranges = Mapping[str, tuple[float, float]]


class Part(Protocol):
    @property
    def ranges(self) -> Ranges: ...


class Signal(Part, Protocol):
    def evaluate(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray:
        """In K, at any frequencies of the band."""


class Foreground(Part, Protocol):
    """It may also have `derivatives` and `fit`, as the built-in ones do, which are then not found numerically."""

    def evaluate(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray:
        """In K."""


class Instrument(Part, Protocol):
    """It may also have `derivatives`."""

    def gain(self, frequency_mhz: np.ndarray, parameters: Named) -> np.ndarray: ...


class Noise(Part, Protocol):
    """Gaussian, and independent between channels. It may have one parameter, a level to which it is proportional."""

    def sigma_k(self, frequency_mhz: np.ndarray, foreground_k: np.ndarray) -> np.ndarray:
        """The standard deviation at weight 1, and at the low end of any level."""

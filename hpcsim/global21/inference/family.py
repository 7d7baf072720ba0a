"""A job's signals as sums of a few shapes, so that a likelihood needs the model at a few frequencies."""

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.streams import stream
from hpcsim.global21.sky.experiment import Experiment

_MODELS, _MOST_NODES = 1200, 256
_MISSED = 0.02  # of the noise: the rms of what the shapes leave out, in units in which chi² is its square


class Family:
    """A point is a place in the unit cube of the signal's parameters. Its amplitudes are its curve at the nodes,
    which are chosen among `frequency_mhz` (empirical interpolation) and suffice down to `noise_k`."""

    def __init__(self, experiment: Experiment, frequency_mhz: np.ndarray, noise_k: float) -> None:
        from scipy.linalg import qr

        self.experiment, self.size = experiment, experiment.signal_count
        # A quadrature rule, the same for every seed. Draws clipped onto the faces bring in the sharpest signals.
        self._rule = stream(0, "modes", "parameters", 0).uniform(-0.1, 1.1, (_MODELS, self.size)).clip(0, 1)
        some = frequency_mhz[:: -(-len(frequency_mhz) // _MOST_NODES)]
        curves = self.curves_k(self._rule, some)
        _, spread, modes = np.linalg.svd(
            curves * np.sqrt(len(frequency_mhz) / curves.size), full_matrices=False
        )
        count = max(1, int(np.sum(np.cumsum(spread[::-1] ** 2) > (_MISSED * noise_k) ** 2)))
        nodes = np.sort(qr(modes[:count], mode="r", pivoting=True)[1][:count])
        self.nodes_mhz, self._inverse = some[nodes], np.linalg.pinv(curves[:, nodes])
        self._shapes: dict[bytes, np.ndarray] = {}

    def curves_k(self, unit: np.ndarray, frequency_mhz: np.ndarray | None = None) -> np.ndarray:
        """(..., channel); by default on the job's channels."""
        parameters = self.experiment.from_unit(unit.astype(float))
        curves = self.experiment.signal_k(parameters, dtype=np.float64, at_mhz=frequency_mhz)
        if not (is_finite := np.isfinite(curves).all(axis=-1)).all():
            raise UserError(f"The signal is not finite at {parameters[~is_finite][0]}. Narrow its ranges.")
        return curves

    def amplitudes(self, unit: np.ndarray) -> np.ndarray:
        return self.curves_k(unit, self.nodes_mhz)

    def shapes_k(self, frequency_mhz: np.ndarray) -> np.ndarray:
        """(amplitude, channel)."""
        if (key := frequency_mhz.tobytes()) not in self._shapes:
            self._shapes[key] = self._inverse @ self.curves_k(self._rule, frequency_mhz)
        return self._shapes[key]

    @property
    def least_depth_k(self) -> float:
        """Of any signal in the job's ranges."""
        return float(self.depth_k(self._rule).min())

    def depth_k(self, unit: np.ndarray) -> np.ndarray:
        """Of the deepest absorption in the job's band."""
        return np.maximum(-self.experiment.signal_k(self.experiment.from_unit(unit)).min(axis=-1), 0)

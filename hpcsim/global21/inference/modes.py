"""The few shapes that make up every signal in a model's ranges."""

from dataclasses import dataclass

import numpy as np

from hpcsim.engine.streams import stream
from hpcsim.global21.sky.experiment import Experiment

_MODELS = 1200
_MISSED_CHI2 = 0.002  # the mean chi² of what the modes leave out


@dataclass(frozen=True)
class SignalModes:
    """signal = mean + amplitudes @ shapes, where the amplitudes have unit variance over the ranges.

    The signal at the few frequencies `nodes_mhz` fixes the amplitudes (empirical interpolation), so that
    a likelihood needs the model at some 50 frequencies and not at every channel.
    """

    mean_k: np.ndarray  # (channel,)
    shapes_k: np.ndarray  # (mode, channel)
    nodes_mhz: np.ndarray  # (node,)
    mean_at_nodes_k: np.ndarray  # (node,)
    from_nodes: np.ndarray  # (node, mode)

    def on_channels(self, channels: np.ndarray) -> SignalModes:
        mean, shapes = self.mean_k[channels], self.shapes_k[:, channels]
        return SignalModes(mean, shapes, self.nodes_mhz, self.mean_at_nodes_k, self.from_nodes)

    def amplitudes(self, experiment: Experiment, parameters: np.ndarray) -> np.ndarray:
        signal = experiment.signal_k(parameters, at_mhz=self.nodes_mhz)
        return (signal - self.mean_at_nodes_k) @ self.from_nodes


def signal_modes(experiment: Experiment) -> SignalModes:
    """Principal components of the signal over the noise, as many as the noise lets one see."""
    from scipy.linalg import qr

    # The draws are a quadrature rule, the same for every seed. Those clipped onto the faces of the box
    # bring in its sharpest signals.
    unit = stream(0, "modes", "parameters", 0).uniform(-0.1, 1.1, (_MODELS, experiment.signal_count))
    signals = experiment.signal_k(experiment.from_unit(unit.clip(0, 1)), dtype=np.float64)
    mean = signals.mean(axis=0)
    noise = experiment.lowest_noise_k(experiment.foreground_k(experiment.nuisance_bounds.mean(axis=0)))
    _, spread, directions = np.linalg.svd((signals - mean) / (noise * _MODELS**0.5), full_matrices=False)
    count = max(1, int(np.sum(np.cumsum(spread[::-1] ** 2) > _MISSED_CHI2)))
    directions = directions[:count]
    # LAPACK builds differ in the signs, which a trained network depends on.
    directions *= np.sign(directions @ np.exp(np.linspace(0, 3, len(mean))))[:, None]
    shapes = spread[:count, None] * directions * noise
    nodes = np.sort(qr(directions, mode="r", pivoting=True)[1][:count])
    return SignalModes(
        mean, shapes, experiment.frequency_mhz[nodes], mean[nodes], np.linalg.inv(shapes[:, nodes])
    )

"""Drawing parameters and spectra. Realization i is the same sky and noise in every case and every chunk."""

from collections.abc import Callable

import numpy as np

from hpcsim.engine.streams import normals, stream
from hpcsim.global21.sky.experiment import Experiment

BLOCK = 100


def _by_block(rows: range, draw: Callable[[int], np.ndarray]) -> np.ndarray:
    blocks = [draw(block) for block in range(rows.start // BLOCK, -(-rows.stop // BLOCK))]
    return np.concatenate(blocks)[rows.start % BLOCK :][: len(rows)]


def draw_parameters(
    experiment: Experiment, rows: range, *, seed: int, group: str, along_line: bool = False
) -> np.ndarray:
    """(realization, parameter): uniform and independent, or all at the same place in their ranges."""
    names = ["line" if along_line else name for name in experiment.names]
    unit = _by_block(
        rows,
        lambda block: np.column_stack([stream(seed, group, name, block).random(BLOCK) for name in names]),
    )
    return experiment.from_unit(unit)


def draw_noise(channels: int, rows: range, *, seed: int, group: str) -> np.ndarray:
    """Standard normals: (realization, channel)."""
    return _by_block(rows, lambda block: normals(stream(seed, group, "noise", block), BLOCK, channels))

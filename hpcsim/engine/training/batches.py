"""Batches that stream from a scratch file, so that a rank's memory does not grow with the training set.

The file is dealt into blocks like a pack of cards, so each block samples the whole set and skies that share a
Galaxy lie apart. An epoch takes the blocks in a random order, a window at a time, and shuffles each window.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hpcsim.engine.training.lesson import Samples

WINDOW_BYTES = 32_000_000


def _row_type(piece: Sequence[np.ndarray]) -> np.dtype:
    return np.dtype([("", array.dtype, array.shape[1:]) for array in piece], align=True)


class Batches:
    """A block is one batch long. A set that fits into one window keeps its order, and is read once."""

    def __init__(self, samples: Samples, path: Path, size: int) -> None:
        self._samples, self.path, self._size = samples, path, size
        self._row = _row_type(next(iter(samples())))
        self._blocks_in_window = max(WINDOW_BYTES // (size * self._row.itemsize), 1)
        self._window: np.ndarray | None = None

    def write(self) -> None:
        """One process does this, before any reads."""
        count = sum(len(piece[0]) for piece in self._samples())
        blocks = count // self._size if count // self._size > self._blocks_in_window else 1
        start, width = 0, self._row.itemsize
        with self.path.open("wb") as file:
            for piece in self._samples():
                rows = np.zeros(len(piece[0]), self._row)
                for name, array in zip(self._row.names or (), piece, strict=True):
                    rows[name] = array
                index = np.arange(start, start := start + len(rows))
                places = np.where(
                    index < blocks * self._size, index % blocks * self._size + index // blocks, index
                )
                order = np.argsort(places)
                for run in (
                    np.split(order, np.flatnonzero(np.diff(places[order]) != 1) + 1) if len(rows) else ()
                ):
                    file.seek(int(places[run[0]]) * width)
                    file.write(rows.view(f"V{width}")[run].tobytes())

    @property
    def count(self) -> int:
        return self.path.stat().st_size // self._row.itemsize

    def __len__(self) -> int:
        return -(-self.count // self._size)

    def _read(self, blocks: Sequence[int]) -> np.ndarray:
        """(row, byte), in one buffer that every window uses."""
        if self._window is None:
            rows = min((self._blocks_in_window + 1) * self._size, self.count)
            self._window = np.empty((rows, self._row.itemsize), np.uint8)
        elif len(blocks) == len(self):
            return self._window
        filled = 0
        with self.path.open("rb", buffering=0) as file:
            for block in blocks:
                target = self._window[filled : filled + self._size]
                filled += (
                    os.preadv(file.fileno(), [target.data], block * self._size * target.shape[1])
                    // target.shape[1]
                )
        return self._window[:filled]

    def epoch(
        self, share: slice, rng: np.random.Generator | None = None
    ) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Each batch's length, and this rank's `share` of it. With `rng`, in a random order."""
        whole, step = self.count // self._size, self._blocks_in_window
        blocks = rng.permutation(whole).tolist() if rng and whole > step else list(range(whole))
        windows = [blocks[start : start + step] for start in range(0, whole, step)] or [[]]
        windows[-1].extend(range(whole, len(self)))  # so that only an epoch's last batch is short
        for window in map(self._read, windows):
            order = rng.permutation(len(window)) if rng else np.arange(len(window))
            for start in range(0, len(order), self._size):
                batch = order[start : start + self._size]
                rows = window.take(batch[share], axis=0).view(self._row)[:, 0]
                yield len(batch), [rows[name].copy() for name in self._row.names or ()]

"""Where a process's batches of arrays live: with numpy on the host, or with torch on the rank's GPU.

Code that takes `namespace(array)` runs on either. Random numbers are always drawn on the host, so a stream gives
the same sky on both.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

Array = Any  # of numpy, or of torch on any device

# A rank's number on its own host. The last is of the launcher for one host.
LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", "PMI_RANK")
_chosen: list[str | None] = [None]


@cache
def count_gpus() -> int:
    """Importing torch takes seconds, which a machine with no driver is spared."""
    if not any(Path(name).exists() for name in ("/dev/nvidiactl", "/dev/dxg")):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def of_this_rank(*, may_share: bool = False) -> str | None:
    """The first ranks of a host take a GPU each, and the others keep to their cores, unless they `may_share`."""
    rank = next((int(os.environ[name]) for name in LOCAL_RANKS if name in os.environ), 0)
    gpus = count_gpus()
    return f"cuda:{rank % gpus}" if gpus and (may_share or rank < gpus) else None


def current() -> str | None:
    """torch's name of the device, or None for numpy."""
    return _chosen[-1]


@contextmanager
def _in_fixed_order() -> Iterator[None]:
    """CUDA adds in any order in `index_add`, and in the gradient of `index_select`, unless it is told not to."""
    import torch

    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # of an operation that has no such form
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextmanager
def using(name: str | None) -> Iterator[None]:
    _chosen.append(name)
    try:
        with _in_fixed_order() if name and name.startswith("cuda") else nullcontext():
            yield
    finally:
        _chosen.pop()


def namespace(array: Array) -> Any:
    """The library of an array, under the names of the array API standard."""
    if isinstance(array, np.ndarray | np.generic | float | int):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def put(array: np.ndarray) -> Array:
    if (name := current()) is None:
        return array
    import torch

    return torch.tensor(np.ascontiguousarray(array), device=name)


def beside(constant: np.ndarray, array: Array) -> Array:
    """A host's array, on the device of another."""
    return namespace(array).asarray(constant, device=array.device)


def fetch(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()

"""Named arrays in one checksummed safetensors file, and the cache built on them. Nothing is unpickled."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from hpcsim.engine.files import cache_folder, write_atomic

Arrays = dict[str, np.ndarray]
_UNSAVED: dict[Path, Arrays] = {}  # what a read-only or full cache could not take


def checksum(arrays: Mapping[str, np.ndarray], notes: Any) -> str:
    digest = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def encode_arrays(arrays: Mapping[str, np.ndarray], notes: Any) -> bytes:
    """Arrays, with notes that JSON can hold."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # One metadata entry, because safetensors writes several in a random order.
    header = json.dumps({"notes": notes, "sha256": checksum(arrays, notes)})
    return save(arrays, metadata={"hpcsim": header})


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], notes: Any = None) -> None:
    write_atomic(path, encode_arrays(arrays, notes))


def load_arrays(path: Path) -> tuple[Arrays, Any] | None:
    """The arrays and their notes, or None if the file is absent or damaged."""
    try:
        with safe_open(path, framework="numpy") as file:
            header = json.loads((file.metadata() or {})["hpcsim"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return (arrays, header["notes"]) if header["sha256"] == checksum(arrays, header["notes"]) else None
    except OSError, SafetensorError, KeyError, TypeError, ValueError:
        return None


def cached(name: str, key: Any, compute: Callable[[], Arrays]) -> Arrays:
    """The result of `compute`, kept in the user's cache under everything that it depends on."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    path = cache_folder() / f"{name}-{digest}.safetensors"
    if found := load_arrays(path):
        return found[0]
    if path in _UNSAVED:
        return _UNSAVED[path]
    arrays = compute()
    try:
        save_arrays(path, arrays, key)
    except OSError:
        _UNSAVED[path] = arrays
    return arrays

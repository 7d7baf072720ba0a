"""Random streams, keyed on what they are for and never on who draws them.

They are part of the stored format: a run with `storage = "seeds"` is drawn again from them.
"""

import hashlib
import json

import numpy as np

STREAM_VERSION = 1

_ANGLE = np.float32(2 * np.pi / 2**32)
_UNIT = np.float32(2.0**-31)
_HALF_STEP = np.float32(2.0**-32)


def stream(seed: int, group: str, component: str, block: int) -> np.random.Generator:
    """The generator for one fixed-size block of one component of one set of realizations."""
    key = hashlib.sha256(json.dumps([STREAM_VERSION, int(seed), group, component, int(block)]).encode())
    return np.random.Generator(np.random.SFC64(int.from_bytes(key.digest(), "little")))


def normals(rng: np.random.Generator, rows: int, size: int) -> np.ndarray:
    """Standard normals (rows, size) in float32, by Box-Muller on the generator's raw bits.

    Each row uses its own stretch of the stream, so the first rows do not depend on how many follow.
    The radius has 31 bits, which ends the tails at 6.66 sigma (a share of 3e-11).
    """
    half = (size + 1) // 2
    out = np.empty((rows, 2 * half), np.float32)
    radius, angle = np.empty((2, half), np.float32)
    for row in out:  # a row at a time stays in cache
        bits = rng.bit_generator.random_raw(half).view(np.int32)
        bits[:half] &= 0x7FFFFFFF
        radius[:], angle[:] = bits[:half], bits[half:]
        radius *= _UNIT
        radius += _HALF_STEP
        np.log(radius, out=radius)
        radius *= np.float32(-2)
        np.sqrt(radius, out=radius)
        angle *= _ANGLE
        np.cos(angle, out=row[:half])
        np.sin(angle, out=row[half:])
        row[:half] *= radius
        row[half:] *= radius
    return out[:, :size]

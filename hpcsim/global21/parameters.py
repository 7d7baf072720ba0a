"""Parameters by name. Samplers and stores pack them along a last axis, and this is the one way back."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Named = Mapping[str, np.ndarray]  # each (..., 1), to broadcast against the channels
Parameters = Mapping[str, ArrayLike] | ArrayLike


def named(names: Iterable[str], parameters: Parameters, dtype: DTypeLike = float) -> Named:
    """From an array (..., parameter) in the order of `names`, or from numbers or arrays (..., 1) by name."""
    names = list(names)
    if isinstance(parameters, Mapping):
        columns = np.broadcast_arrays(
            *(np.array(parameters[name], dtype, copy=None, ndmin=1) for name in names)
        )
        return dict(zip(names, columns, strict=True))
    packed = np.asarray(parameters, dtype)
    return {name: packed[..., index : index + 1] for index, name in enumerate(names)}

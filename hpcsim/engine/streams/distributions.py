"""Whether numpy still draws as it did. It promises a generator's raw bits, but not what `normal` makes of them."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from hpcsim.engine.streams import stream

_DRAWS = 4000  # enough to reach the rare branches of a rejection method
# How each is tried, and what that gives with the numpy of stream version 1.
_TRIALS: dict[str, tuple[Callable[[np.random.Generator], np.ndarray], float]] = {
    "random": (lambda rng: rng.random(_DRAWS), -8.484474530837),
    "uniform": (lambda rng: rng.uniform(-1, 2, _DRAWS), 66.91042980235),
    "integers": (lambda rng: rng.integers(0, np.arange(1, _DRAWS)), 33687.03451371),
    "permutation": (lambda rng: rng.permutation(_DRAWS), 7589.545591814),
    "choice": (lambda rng: rng.choice(7, _DRAWS), 66.74094515117),
    "normal": (lambda rng: rng.normal(1, 2, _DRAWS), -34.95877440182),
    "standard_normal": (lambda rng: rng.standard_normal(_DRAWS), 40.18129793368),
    "standard_exponential": (lambda rng: rng.standard_exponential(_DRAWS), 64.57580296466),
    "chisquare": (lambda rng: rng.chisquare([1, 5], (_DRAWS, 2)), -140.6907241917),
    "dirichlet": (lambda rng: rng.dirichlet([0.5, 1, 4], _DRAWS), -14.0668228009),
}


def signatures() -> dict[str, float]:
    """One number for each distribution that the studies draw from."""
    draws = {name: draw(stream(0, "trial", name, 0)).ravel() for name, (draw, _) in _TRIALS.items()}
    return {name: float(values @ np.cos(np.arange(len(values)))) for name, values in draws.items()}


def changed(recorded: Mapping[str, float]) -> list[str]:
    """Those that now give other numbers. One that is not recorded was drawn as in stream version 1."""
    return [
        name
        for name, value in signatures().items()
        if not math.isclose(value, recorded.get(name, _TRIALS[name][1]), rel_tol=1e-9)
    ]

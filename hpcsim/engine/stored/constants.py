"""Arrays that all groups of a run share, such as a theory. A study takes them from the run before it computes them.

So a run keeps one theory, whatever becomes of the library that computed it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

Finder = Callable[[str], np.ndarray | None]
_finders: list[Finder] = []


@contextmanager
def found_by(finder: Finder) -> Iterator[None]:
    _finders.append(finder)
    try:
        yield
    finally:
        _finders.pop()


def stored_or(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The simulated array of this name, if the run that is being simulated still holds it anywhere."""
    found = _finders[-1](name) if _finders else None
    return compute() if found is None else found

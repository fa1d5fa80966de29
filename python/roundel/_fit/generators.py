"""The global random number generators of Python and NumPy. Each framework adds its own."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value % 2**32)


def state() -> dict[str, Any]:
    """Return both generators' states in plain lists, as a checkpoint keeps them."""
    _, words, spare = random.getstate()
    _, keys, *rest = np.random.get_state()
    return {"python": [list(words), spare], "numpy": [np.asarray(keys).tolist(), *rest]}


def restore(saved: Mapping[str, Any]) -> None:
    """Undo `state`. Its lists of words may have become arrays."""
    words, spare = saved["python"]
    random.setstate((3, tuple(map(int, words)), spare))
    keys, place, has_spare, spare = saved["numpy"]
    np.random.set_state(("MT19937", np.array(keys, np.uint32), place, has_spare, spare))


@contextlib.contextmanager
def put_back() -> Iterator[None]:
    """Put both generators back afterwards, since an engine may reuse the process."""
    before = state()
    try:
        yield
    finally:
        restore(before)

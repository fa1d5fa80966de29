"""Adding to the methods of Lightning's objects, where it has no hook."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def around(obj: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Within this context, the method calls `replacement` with the original and then its own arguments."""
    before = vars(obj).get(name)
    vars(obj)[name] = functools.partial(replacement, getattr(obj, name))
    try:
        yield
    finally:
        del vars(obj)[name]
        if before is not None:
            vars(obj)[name] = before

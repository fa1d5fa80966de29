"""A helper that Horovod's programs and tests import."""

import contextlib
import os
from collections.abc import Iterator

__all__ = ["env"]


@contextlib.contextmanager
def env(**variables: str | None) -> Iterator[None]:
    """Set environment variables within the context. One given as None is left as it is."""
    given = {name: value for name, value in variables.items() if value is not None}
    before = {name: os.environ[name] for name in given if name in os.environ}
    os.environ.update(given)
    try:
        yield
    finally:
        for name in given.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)

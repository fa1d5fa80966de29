"""Pickling for Ray: by Roundel's rules, but with Ray's own handles left for Ray to carry.

Ray's pickles would make NumPy arrays read-only, and cannot hold some of torch's modules. An ordinary pickle
would lose an `ObjectRef`'s owner, and Ray would not know that the object is still wanted.
"""

import contextvars
import io
from typing import Any

import ray
from ray.actor import ActorHandle

from roundel import _pickling

_open: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("handles")


class RayPickled(_pickling.Pickled):
    """The object references and actors that it mentions travel beside the bytes."""

    def __init__(self, obj: object) -> None:
        self._handles: list[Any] = []
        with io.BytesIO() as file:
            _Pickler(file, self._handles).dump(obj)
            self.data = file.getvalue()

    def open(self) -> Any:
        token = _open.set(self._handles)
        try:
            return super().open()
        finally:
            _open.reset(token)


class _Pickler(_pickling.Pickler):
    def __init__(self, file: io.BytesIO, handles: list[Any]) -> None:
        super().__init__(file)
        self._handles = handles

    def reducer_override(self, obj: Any) -> Any:
        if not issubclass(type(obj), (ray.ObjectRef, ActorHandle)):
            return super().reducer_override(obj)
        self._handles.append(obj)
        return _handle, (len(self._handles) - 1,)


def _handle(index: int) -> Any:
    return _open.get()[index]

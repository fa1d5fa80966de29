"""Pickling the user's code and objects, for another process."""

import contextvars
import importlib
import io
import mmap
import pickle
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import IO, Any, ClassVar, SupportsIndex

import cloudpickle

# A saved file names Roundel's public functions by the module that defined them. Format 1 has these.
_MOVED = {
    "roundel._dispatch": "roundel",
    "roundel._engine.api": "roundel",
    r"roundel._runtime.collectives.\w+": "roundel._comm.collectives",
    "roundel._runtime": "roundel._comm",
    r"roundel._comm.\w+(?=:(rank|size)$)": "roundel._comm.place",
    "roundel.ray._api": "roundel.ray",
    "roundel.spark._api": "roundel.spark",
    "roundel.vineyard._write": "roundel.vineyard",
}
_MOVED_AT_ONCE = 4 << 20

_beside: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("beside")


class Pickler(cloudpickle.CloudPickler):
    apart: tuple[type, ...] = ()
    beside: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(kind := type(obj), self.apart):
            self.beside.append(obj)
            return _from_beside, (len(self.beside) - 1,)
        # cloudpickle knows only plain modules, yet a function drags along every submodule whose name it
        # mentions. So `data.classes`, beside any use of torch, brings the unpicklable `torch.classes`.
        if kind is not ModuleType and issubclass(kind, ModuleType):
            for name, module in sys.modules.copy().items():
                if module is obj:
                    return importlib.import_module, (name,)
        return super().reducer_override(obj)


class Unpickler(pickle.Unpickler):
    """Finds what has moved, and leaves alone a class that was pickled by value and that this process has.

    cloudpickle finds such a class again, and would replace its methods with copies that have copied globals.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._known = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)

    def find_class(self, module: str, name: str) -> Any:
        for old, new in _MOVED.items():
            module = re.sub(rf"^{old}\b", new, f"{module}:{name}").partition(":")[0]
        found, known = super().find_class(module, name), self._known
        if module.startswith("cloudpickle.") and name == "_class_setstate":
            return lambda kind, state: None if kind in known else found(kind, state)
        return found


def dumps(obj: object) -> bytes:
    """As `cloudpickle.dumps`. Plain `pickle` loads the result, with no need of Roundel."""
    with io.BytesIO() as file:
        Pickler(file).dump(obj)
        return file.getvalue()


class Lent:
    """Memory that travels beside a `Pickled`, from where it lies. Any other pickle takes a copy."""

    def __init__(self, memory: Any) -> None:
        self.memory = memoryview(memory).cast("B")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Lent, (pickle.PickleBuffer(self.memory) if int(protocol) >= 5 else bytes(self.memory),)

    def move_into(self, target: memoryview) -> None:
        """Copy it, once. Memory that a channel has mapped is given back as that goes."""
        mapped = self.memory.obj if isinstance(self.memory.obj, mmap.mmap) else None
        for start in range(0, len(target), _MOVED_AT_ONCE):
            target[start : start + _MOVED_AT_ONCE] = self.memory[start : start + _MOVED_AT_ONCE]
            if mapped is not None:
                mapped.madvise(mmap.MADV_DONTNEED, start, _MOVED_AT_ONCE)
        if mapped is not None:
            del self.memory  # which is zeros now


class Pickled:
    """An object that stays pickled until it is opened, so that whoever opens it sees any error."""

    apart: ClassVar[tuple[type, ...]] = (Lent,)  # the objects that stay beside the bytes

    def __init__(self, obj: object, pickler: type[Pickler] = Pickler) -> None:
        self.beside: list[Any] = []
        with io.BytesIO() as file:
            writer = pickler(file)
            writer.apart, writer.beside = self.apart, self.beside
            writer.dump(obj)
            self.data: Any = file.getvalue()

    @classmethod
    def of_blobs(cls, blobs: Sequence[Any]) -> "Pickled":
        pickled = cls(None)
        pickled.data, pickled.beside = blobs[0], list(map(Lent, blobs[1:]))
        return pickled

    def blobs(self) -> list[Any]:
        return [self.data, *(lent.memory for lent in self.beside)]

    def in_one_piece(self) -> "Pickled":
        """Return an equal one that has all in its `data`, for a route that takes only that."""
        return self.of_blobs([pickle.dumps(Reducing((Pickled.open, (self,))), 5)]) if self.beside else self

    def open(self, loads: Callable[[Any], Any] = pickle.loads) -> Any:
        token = _beside.set(self.beside)
        try:
            return loads(self.data)
        finally:
            _beside.reset(token)


def _from_beside(index: int) -> Any:
    return _beside.get()[index]


class Reducing:
    """Is unpickled as the object that a reduction describes."""

    def __init__(self, reduction: tuple[Any, ...]) -> None:
        self._reduction = reduction

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction

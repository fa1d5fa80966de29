"""Pickling the user's code and objects, for another process."""

import importlib
import io
import pickle
import re
import sys
from types import ModuleType
from typing import IO, Any

import cloudpickle

# A saved file names Roundel's public functions by the module that defined them. Format 1 has these.
_MOVED = {
    "roundel._dispatch": "roundel",
    "roundel._engine.api": "roundel",
    r"roundel._runtime.collectives.\w+": "roundel._comm.collectives",
    "roundel._runtime": "roundel._comm",
    "roundel.ray._api": "roundel.ray",
    "roundel.spark._api": "roundel.spark",
    "roundel.vineyard._write": "roundel.vineyard",
}


class Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle knows only plain modules, yet a function drags along every submodule whose name it
        # mentions. So `data.classes`, beside any use of torch, brings the unpicklable `torch.classes`.
        kind = type(obj)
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
            module = re.sub(rf"^{old}\b", new, module)
        found, known = super().find_class(module, name), self._known
        if module.startswith("cloudpickle.") and name == "_class_setstate":
            return lambda kind, state: None if kind in known else found(kind, state)
        return found


def dumps(obj: object) -> bytes:
    """As `cloudpickle.dumps`. Plain `pickle` loads the result, with no need of Roundel."""
    with io.BytesIO() as file:
        Pickler(file).dump(obj)
        return file.getvalue()


class Pickled:
    """An object that stays pickled until it is opened, so that whoever opens it sees any error."""

    def __init__(self, obj: object) -> None:
        self.data = dumps(obj)

    def open(self) -> Any:
        return pickle.loads(self.data)

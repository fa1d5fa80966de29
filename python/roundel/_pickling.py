"""Pickling the user's code and objects, for another process."""

import importlib
import io
import sys
from types import ModuleType
from typing import Any

import cloudpickle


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


def dumps(obj: object) -> bytes:
    """As `cloudpickle.dumps`. Plain `pickle` loads the result, with no need of Roundel."""
    with io.BytesIO() as file:
        Pickler(file).dump(obj)
        return file.getvalue()

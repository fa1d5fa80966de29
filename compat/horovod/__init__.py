"""Horovod's import paths. Each `horovod.X` is the module `roundel.X` itself."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

import roundel
from _roundel_horovod_guard import refuse_beside_horovod

refuse_beside_horovod()

__version__ = "0.28.1"  # the release whose API this is
__all__ = roundel.__all__


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not fullname.startswith("horovod.") or importlib.util.find_spec(_counterpart(fullname)) is None:
            return None
        return importlib.machinery.ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever stands in sys.modules once the loader is done.
        sys.modules[module.__name__] = importlib.import_module(_counterpart(module.__name__))


def _counterpart(name: str) -> str:
    return "roundel" + name.removeprefix("horovod")


def __getattr__(name: str) -> Any:
    try:
        return getattr(roundel, name)
    except AttributeError:
        raise AttributeError(f"module 'horovod' has no attribute {name!r}") from None


# First, or the usual finder would load a second copy of a submodule from Roundel's folders.
sys.meta_path.insert(0, _Aliases())

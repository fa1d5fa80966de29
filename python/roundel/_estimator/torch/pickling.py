"""Copies of a model together with whatever refers to it, for this process or for another."""

import io
import operator
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from roundel import _pickling


class _Pickler(_pickling.Pickler):
    """Adds TorchScript modules, and the attributes that an optimizer's own pickling drops."""

    def __init__(self, file: io.BytesIO, model: nn.Module) -> None:
        super().__init__(file)
        # A script is saved whole, so other references to its parameters must be looked up in the copy.
        self._scripted: dict[int, tuple[torch.Tensor, ScriptModule, str]] = {}
        for module in model.modules():
            if isinstance(module, ScriptModule):
                for name, weight in module.named_parameters():
                    self._scripted.setdefault(id(weight), (weight, module, name))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ScriptModule):
            saved = io.BytesIO()
            torch.jit.save(obj, saved)
            saved.seek(0)
            return torch.jit.load, (saved, "cpu")
        if id(obj) in self._scripted:
            _, module, name = self._scripted[id(obj)]
            return operator.attrgetter(name), (module,)
        if isinstance(obj, Optimizer):
            # A scheduler replaces `step` on the instance with a wrapper that is tied to the original.
            return object.__new__, (type(obj),), {k: v for k, v in vars(obj).items() if k != "step"}
        return super().reducer_override(obj)


def dumps(model: nn.Module, parts: Mapping[str, Any], refer: Callable[[Any], Any] | None = None) -> bytes:
    """Pickle `parts`, a dict by parameter name. What refers to `model` will refer to its copy.

    An object for which `refer` returns a key is left out, and `loads` asks for it by that key.
    """
    kind = (
        _Pickler if refer is None else type("Referring", (_Pickler,), {"persistent_id": staticmethod(refer)})
    )

    def attempt(value: Any) -> bytes:
        file = io.BytesIO()
        kind(file, model).dump(value)
        return file.getvalue()

    try:
        return attempt(parts)
    except Exception:
        for name, part in parts.items():
            try:
                attempt(part)
            except Exception as error:
                raise ValueError(f"{name} cannot be pickled: {error}") from error
        raise


def loads(pickled: bytes, look_up: Callable[[Any], Any]) -> dict[str, Any]:
    """Undo `dumps`, given the objects that it left out."""

    class Reader(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            return look_up(pid)

    return dict(Reader(io.BytesIO(pickled)).load())


def clone(model: nn.Module, parts: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `parts` within this process, sharing their classes and functions.

    Unpickling a class of the main program here would rebind the original's methods to copied globals.
    """
    code: list[Any] = []

    def refer(obj: Any) -> int | None:
        if not isinstance(obj, type | FunctionType):
            return None
        code.append(obj)
        return len(code) - 1

    return loads(dumps(model, parts, refer), code.__getitem__)

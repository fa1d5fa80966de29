"""Copies of a model together with whatever refers to it: to the workers and back, or for a file."""

import collections
import contextlib
import io
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from roundel import _pickling
from roundel._frameworks.torch.pickler import LendingPickler, Pickler, same_as
from roundel._pickling import Pickled, Reducing

T = TypeVar("T")

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def dumps(objects: Mapping[str, Any], make: type[Pickler] = Pickler) -> bytes:
    """Pickle `objects`, a dict by parameter name. What they share, their copies will share."""
    try:
        return bytes(_dump(objects, make).data)
    except Exception:
        _name_the_fault(objects)
        raise


def _dump(value: Any, make: type[Pickler] = LendingPickler) -> Pickled:
    # Hooks are numbered within a process. Unpickling a handle makes the receiver go on from its number,
    # so that a new hook does not replace one that came in the pickle.
    handle = RemovableHandle(collections.OrderedDict())
    return Pickled(Reducing((operator.getitem, ((handle, value), 1))), make)


def _name_the_fault(objects: Mapping[str, Any]) -> None:
    for name, each in objects.items():
        try:
            _dump(each)
        except Exception as error:
            raise ValueError(f"{name} cannot be pickled: {error}") from error


def loads(pickled: bytes, look_up: Callable[[Any], Any] = {}.__getitem__) -> dict[str, Any]:
    """Undo `dumps`, given the objects for which the pickler had a `persistent_id`."""

    class Reader(_pickling.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            return look_up(pid)

    return dict(Reader(io.BytesIO(pickled)).load())


def reachable(root: Any, kind: type[T], but_not_through: Any = ()) -> list[T]:
    """Return the objects of a `kind` that a copy of `root` would hold, in an order that any process finds."""
    found: dict[int, T] = {}

    class Sink:
        def write(self, data: Any) -> None:
            pass

    class Finder(Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if issubclass(type(obj), kind):
                found.setdefault(id(obj), obj)
            return 0 if type(obj) is torch.UntypedStorage or issubclass(type(obj), but_not_through) else None

    Finder(Sink()).dump(root)  # type: ignore[arg-type]
    return list(found.values())


class Shipment:
    """Objects on their way to the workers, and the way back for what becomes of them there.

    The driver makes one and pickles it. A worker calls `open` and later `pack`, and the driver `unpack`.
    If `objects` cannot be pickled, the error names the culprit among `parameters`, or else among them.
    """

    def __init__(self, objects: Mapping[str, Any], parameters: Mapping[str, Any] | None = None) -> None:
        self._code: list[Any] = []  # the classes and functions that went by value, as this process has them
        self._uses: dict[int, list[Any]] = {}  # on a worker, what each function used when it arrived
        code = self._code

        class Noting(LendingPickler):
            def reducer_override(self, obj: Any) -> Any:
                reduced = super().reducer_override(obj)
                if reduced is not NotImplemented and issubclass(type(obj), type | FunctionType):
                    code.append(obj)
                return reduced

        try:
            self._pickled = _dump((objects, code), Noting)
        except Exception:
            _name_the_fault({**(parameters or {}), **objects})
            raise

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled}

    def open(self) -> dict[str, Any]:
        """Return this worker's copy of the objects, once."""
        objects, self._code = vars(self).pop("_pickled").open()
        self._uses = {id(each): _used_by(each) for each in self._code if isinstance(each, FunctionType)}
        return dict(objects)

    def pack(self, objects: Mapping[str, Any], replacing: Iterable[tuple[Any, Any]] = ()) -> Pickled:
        """Pickle a worker's objects for the driver, on the CPU. Of each pair, the second goes for the first.

        An attribute that a module has gained and that cannot be pickled, such as an open file, becomes None.
        """
        replaced = {id(old): new for old, new in replacing if old is not new}
        try:
            return self._pack(objects, replaced, torch.device("cpu"))
        except Exception:
            with self._without_faults(objects):
                return self._pack(objects, replaced, torch.device("cpu"))

    def unpack(self, packed: Pickled) -> dict[str, Any]:
        """Undo `pack`. The objects have this process's own classes, which are left as they are."""
        return dict(packed.open(lambda data: loads(data, self._code.__getitem__)))

    def clone(self, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Copy a worker's objects, to its CPU."""
        return self.unpack(self.pack(objects))

    def _pack(self, value: Any, replaced: Mapping[int, Any], device: torch.device) -> Pickled:
        places = {id(each): i for i, each in enumerate(self._code) if self._is_constant(each, set())}

        class Returning(LendingPickler):
            def persistent_id(self, obj: Any) -> int | None:
                return places.get(id(obj))

            def reducer_override(self, obj: Any) -> Any:
                return same_as(replaced[id(obj)]) if id(obj) in replaced else super().reducer_override(obj)

        Returning.device = device
        return _dump(value, Returning)

    def _is_constant(self, value: Any, asked: set[int]) -> bool:
        """A function that uses anything else, such as a layer in its closure, must go back as a copy."""
        if isinstance(value, FunctionType):
            if id(value) in asked or id(value) not in self._uses:
                return True
            asked.add(id(value))
            now, before = _used_by(value), self._uses[id(value)]
            is_same = len(now) == len(before) and all(map(operator.is_, now, before))
            return is_same and all(self._is_constant(each, asked) for each in now)
        if type(value) in (tuple, frozenset):
            return all(self._is_constant(each, asked) for each in value)
        return isinstance(value, (type, ModuleType, BuiltinFunctionType, *_CONSTANTS))

    @contextlib.contextmanager
    def _without_faults(self, objects: Mapping[str, Any]) -> Any:
        roots = [each for each in objects.values() if isinstance(each, nn.Module)]
        modules = [module for root in roots for module in root.modules()]
        blank = dict.fromkeys(map(id, modules))
        with contextlib.ExitStack() as stack:
            for module in modules:
                for name, value in list(vars(module).items()):
                    if name.startswith("_") and name in vars(nn.Module()):
                        continue
                    try:
                        self._pack(value, blank, torch.device("cpu"))
                    except Exception as error:
                        where = f"{type(module).__name__}.{name}"
                        warnings.warn(f"{where} is None in the fitted model: {error}", stacklevel=1)
                        stack.callback(vars(module).update, {name: value})
                        vars(module)[name] = None
            yield


def _used_by(function: FunctionType) -> list[Any]:
    names = cloudpickle.cloudpickle._extract_code_globals(function.__code__)
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            used.append(cell.cell_contents)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*used, *defaults, *vars(function).values()]

"""One collective, from a library's tensors to the core and back."""

import abc
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from roundel import _core
from roundel._comm.ops import Sum
from roundel._comm.process_sets import ProcessSet, global_process_set, native_of


class Kind:
    ALLREDUCE: Final = 0
    ALLGATHER: Final = 1
    BROADCAST: Final = 2
    ALLTOALL: Final = 3
    REDUCESCATTER: Final = 4
    BARRIER: Final = 5
    JOIN: Final = 6


class Call(NamedTuple):
    """The core reads these fields by position. `roundel::Request` says what they mean."""

    kind: int
    tensors: Sequence[Any] = ()
    name: str | None = None
    process_set: ProcessSet = global_process_set
    in_place: bool = False
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    weight: float = 1.0
    root: int = 0
    splits: Any = ()  # whole numbers
    divided: int = 0

    @property
    def keeps_shape(self) -> bool:
        return self.kind in (Kind.ALLREDUCE, Kind.BROADCAST)


class Outcome(NamedTuple):
    tensors: list[Any]
    splits: Any  # the rows that came from each member, in an allgather or alltoall


class Transfer(abc.ABC):
    """The memory of one call, as the core is to see it. It must outlive the call."""

    inputs: list[Any]
    outputs: list[Any]
    offload: Callable[[bool, list[int]], tuple[list[Any], list[Any]] | None] | None = None

    @abc.abstractmethod
    def results(self, blocks: list[tuple[memoryview, int]]) -> list[Any]:
        """Return the call's tensors, on the thread that waited for it."""


class Adapter(abc.ABC):
    """What the collectives need from an array library."""

    @abc.abstractmethod
    def plain(self, tensor: Any) -> Any:
        """Return the tensor's values in row-major order in host memory, copying them only if need be."""

    @abc.abstractmethod
    def empty_like(self, tensor: Any) -> Any:
        """Return an uninitialised row-major tensor."""

    @abc.abstractmethod
    def describe(self, plain: Any) -> Any:
        """Return a plain tensor in a form that the core reads."""

    @abc.abstractmethod
    def from_bytes(self, data: memoryview, like: Any, shape: tuple[int, ...]) -> Any:
        """Return a tensor over `data`, with the dtype of `like`."""

    @abc.abstractmethod
    def assign(self, target: Any, source: Any) -> None: ...

    @abc.abstractmethod
    def int32_vector(self, values: list[int], beside: Any) -> Any:
        """Return the values as a tensor, on the device of `beside` if that is one."""

    def transfer(self, call: Call, native: _core.ProcessSet) -> Transfer:
        return HostTransfer(self, call)

    def run_differentiably(self, call: Call) -> Outcome:
        return run(call)


class HostTransfer(Transfer):
    def __init__(self, adapter: Adapter, call: Call) -> None:
        self._adapter = adapter
        self._call = call
        self._plain = [adapter.plain(tensor) for tensor in call.tensors]
        self.inputs = self.outputs = [adapter.describe(plain) for plain in self._plain]
        self._written = self._plain
        if not call.keeps_shape:
            self.outputs = []
        elif not call.in_place:
            self._written = [adapter.empty_like(plain) for plain in self._plain]
            self.outputs = [adapter.describe(output) for output in self._written]

    def results(self, blocks: list[tuple[memoryview, int]]) -> list[Any]:
        if not self._call.keeps_shape:
            return [
                self._adapter.from_bytes(data, plain, (rows, *plain.shape[1:]))
                for plain, (data, rows) in zip(self._plain, blocks, strict=True)
            ]
        if not self._call.in_place:
            return self._written
        for tensor, written in zip(self._call.tensors, self._written, strict=True):
            if written is not tensor:
                self._adapter.assign(tensor, written)
        return list(self._call.tensors)


class _Adapters(dict[type, Adapter]):
    def __missing__(self, kind: type) -> Adapter:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and issubclass(kind, torch.Tensor):
            module = "roundel.torch._adapter"
        elif numpy and issubclass(kind, numpy.ndarray | numpy.generic):
            module = "roundel._comm.arrays"
        else:
            raise TypeError(f"a collective takes torch tensors or NumPy arrays, not {kind.__name__}")
        adapter: Adapter = importlib.import_module(module).ADAPTER
        self[kind] = adapter
        return adapter


adapters = _Adapters()


def adapter_of(tensors: Sequence[Any]) -> Adapter:
    if not tensors:
        raise ValueError("a grouped collective needs at least one tensor")
    adapter = adapters[type(tensors[0])]
    if len(tensors) > 1 and any(adapters[kind] is not adapter for kind in set(map(type, tensors))):
        raise TypeError("a group must hold only torch tensors, or only NumPy arrays")
    return adapter


def run(call: Call, native: _core.ProcessSet | None = None) -> Outcome:
    """Make the call on this thread. `native` takes the place of the call's process set."""
    native = native or native_of(call.process_set)
    adapter = adapter_of(call.tensors)
    if call.in_place:
        tensors = list(call.tensors)
        if native.run(call, tensors, tensors, None) is not None:
            return Outcome(tensors, [])
    transfer = adapter.transfer(call, native)
    outcome = native.run(call, transfer.inputs, transfer.outputs, transfer.offload)
    assert outcome is not None
    return Outcome(transfer.results(outcome[0]), outcome[1])


class Submitted:
    """A call that runs in the background."""

    def __init__(self, call: Call, native: _core.ProcessSet | None = None) -> None:
        native = native or native_of(call.process_set)
        self._transfer = transfer = adapter_of(call.tensors).transfer(call, native)
        self._pending = native.submit(call, transfer.inputs, transfer.outputs, transfer.offload, transfer)

    def ready(self) -> bool:
        return self._pending.ready()

    def wait(self) -> Outcome:
        blocks, splits = self._pending.wait()
        return Outcome(self._transfer.results(blocks), splits)

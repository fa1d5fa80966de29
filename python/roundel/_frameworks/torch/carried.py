"""What a step leaves in a model besides gradients, kept apart for each virtual worker.

Each starts from the same state. Of buffers and attributes, what number 0 leaves is kept. What they add to
torchmetrics objects and to lists is all kept, in their order.
"""

import operator
from collections.abc import Collection, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from roundel import _core
from roundel._frameworks.torch import metrics, stateful_metrics
from roundel._job.failure import InputError

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_VALUES = (Number, str, type(None), Tensor, np.ndarray, np.generic)


class Left(NamedTuple):
    """By one virtual worker. Keys are places in the lists of a `Carried`."""

    buffers: bytes | None
    replaced: dict[tuple[int, str], Any]
    appended: dict[int, list[Any]]
    counted: dict[int, stateful_metrics.State]


def on_host(value: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.detach().cpu(), value)


class Carried:
    def __init__(
        self, holders: Sequence[nn.Module], device: torch.device, ignored: Collection[str] = ()
    ) -> None:
        """Find what these modules hold at present, but for the `ignored` attributes."""
        layers = [*dict.fromkeys(layer for holder in holders for layer in holder.modules())]
        self.metrics: list[Any] = [each for each in layers if hasattr(type(each), "metric_state")]
        layers = [layer for layer in layers if not metrics.is_stateful(layer)]
        own = [vars(layer) for layer in layers if not type(layer).__module__.startswith("torch.")]
        self._device, self._ignored = device, {*ignored, *_OF_EVERY_MODULE}
        self._dicts = [
            *own,
            *(layer._buffers for layer in layers if type(layer._buffers) is dict and layer._buffers),
        ]
        self._stored = [
            (layer._buffers, name)
            for layer in layers
            for name, _ in layer._buffers.items()
            if name not in getattr(layer, "_non_persistent_buffers_set", ())
        ]
        held = [
            (each, name, value) for each in own for name, value in each.items() if name not in self._ignored
        ]
        self._lists = [(each, name) for each, name, value in held if type(value) is list]
        self._nested = {name: value for _, name, value in held if isinstance(value, dict)}

    def begin(self) -> None:
        self._before = [each.copy() for each in self._dicts]
        self._buffers: list[Any] = [each for owner, name in self._stored if _is_dense(each := owner[name])]
        self._values = _joined(self._buffers)
        self._lengths = [len(owner[name]) for owner, name in self._lists]
        self._states = [stateful_metrics.set_aside(metric) for metric in self.metrics]

    def take(self, is_first: bool) -> Left:
        """Return what a virtual worker has left, and put all back."""
        buffers = _joined(self._buffers) if is_first else None
        replaced: dict[tuple[int, str], Any] = {}
        _fill(self._buffers, self._values)
        for i, (now, before) in enumerate(zip(self._dicts, self._before, strict=True)):
            if len(now) != len(before) or any(map(operator.is_not, now.values(), before.values())):
                for name, value in [*now.items()]:
                    if value is not before.get(name, self) and self._is_state(name, value):
                        replaced |= {(i, name): on_host(value)} if is_first else {}
                        now.update({name: before[name]}) if name in before else now.pop(name)
        appended = {}
        for i, ((owner, name), length) in enumerate(zip(self._lists, self._lengths, strict=True)):
            if len(owner[name]) > length:
                appended[i], owner[name][length:] = on_host(owner[name][length:]), []
        used = ((i, metric) for i, metric in enumerate(self.metrics) if metric.update_called)
        return Left(
            buffers, replaced, appended, {i: stateful_metrics.take_part(metric) for i, metric in used}
        )

    def keep(self, left: Sequence[Left]) -> None:
        """Take what all the virtual workers have left."""
        assert left[0].buffers is not None
        _fill(self._buffers, left[0].buffers)
        for (i, name), value in left[0].replaced.items():
            self._dicts[i][name] = self._placed(value)
        for i, items in (pair for each in left for pair in each.appended.items()):
            owner, name = self._lists[i]
            owner[name] += self._placed(items)
        for i, (metric, state) in enumerate(zip(self.metrics, self._states, strict=True)):
            stateful_metrics.add_parts(metric, state, [each.counted[i] for each in left if i in each.counted])

    def nested_items(self) -> dict[str, int]:
        """Count the items of lists that lie within dicts."""
        lists = {
            name: [each for each in own.values() if isinstance(each, list)]
            for name, own in self._nested.items()
        }
        return {name: sum(map(len, own)) for name, own in lists.items()}

    def _is_state(self, name: str, value: Any) -> bool:
        """An object of any other kind, such as an open file, belongs to its process."""
        return name not in self._ignored and all(isinstance(each, _VALUES) for each in tree_leaves(value))

    def _placed(self, value: Any) -> Any:
        return (
            value
            if self._device.type == "cpu"
            else tree_map_only(Tensor, lambda each: each.to(self._device), value)
        )


def plain(tensor: Tensor) -> Tensor:
    """Return its values in a form that the core reads."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_subclass(Tensor)


def _is_dense(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.layout is torch.strided and not buffer.is_quantized


def _bytes_of(tensor: Tensor) -> Tensor:
    return plain(tensor).reshape(-1).view(torch.uint8)


def _joined(tensors: list[Tensor]) -> bytes:
    joined = _core.join_tensors(tensors)
    if joined is None and (joined := _core.join_tensors([*map(_bytes_of, tensors)])) is None:
        raise InputError("with virtual_workers every buffer must be a plain tensor")
    return joined


def _fill(tensors: list[Tensor], values: bytes) -> None:
    if not _core.fill_tensors(tensors, values):
        copies = [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in tensors]
        _core.fill_tensors([*map(_bytes_of, copies)], values)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.detach().copy_(copy)

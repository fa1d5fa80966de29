"""What a step leaves in a model besides gradients, kept apart for each virtual worker.

Each starts from the same state. Of buffers and attributes, what number 0 leaves is kept. What they add to
torchmetrics objects and to lists is all kept, in their order.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from roundel import _core
from roundel._frameworks.torch import attributes, metrics, stateful_metrics
from roundel._job.failure import InputError


class Left(NamedTuple):
    """By one virtual worker. Numbers are places in the lists of a `Carried`."""

    buffers: bytes | None
    changes: list[tuple[int, attributes.Path, Any, bool]]  # a layer, and what `Snapshot.undo` gives
    counted: dict[int, stateful_metrics.State]


def on_host(value: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.detach().cpu(), value)


class Carried:
    def __init__(
        self, holders: Sequence[nn.Module], device: torch.device, ignored: Collection[str] = ()
    ) -> None:
        """Find the layers that these modules have at present. Their `ignored` attributes are left alone."""
        layers = [*dict.fromkeys(layer for holder in holders for layer in holder.modules())]
        self.metrics: list[Any] = [each for each in layers if hasattr(type(each), "update_called")]
        for collection in (each for each in layers if hasattr(type(each), "compute_groups")):
            # It would group its metrics by the rows that this process happens to have.
            vars(collection).update(_enable_compute_groups=False, _groups_checked=False)
        layers = [layer for layer in layers if not metrics.is_stateful(layer)]
        self._device, self._ignored = device, ignored
        self._layers = [layer for layer in layers if not type(layer).__module__.startswith("torch.")]
        self._stored = [
            (layer._buffers, name)
            for layer in layers
            for name, _ in layer._buffers.items()
            if name not in getattr(layer, "_non_persistent_buffers_set", ())
        ]

    def begin(self) -> None:
        self._snapshots = [
            (i, each)
            for i, layer in enumerate(self._layers)
            for each in attributes.snapshots(layer, self._ignored)
        ]
        self._buffers: list[Any] = [each for owner, name in self._stored if _is_dense(each := owner[name])]
        self._values = _joined(self._buffers)
        self._states = [stateful_metrics.set_aside(metric) for metric in self.metrics]

    def take(self, is_first: bool) -> Left:
        """Return what a virtual worker has left, and put all back."""
        buffers = _joined(self._buffers) if is_first else None
        _fill(self._buffers, self._values)
        changes = [
            (i, path, on_host(value), appends)
            for i, snapshot in self._snapshots
            for path, value, appends in snapshot.undo()
            if is_first or appends
        ]
        used = ((i, metric) for i, metric in enumerate(self.metrics) if metric.update_called)
        return Left(buffers, changes, {i: stateful_metrics.take_part(metric) for i, metric in used})

    def keep(self, left: Sequence[Left]) -> None:
        """Take what all the virtual workers have left."""
        assert left[0].buffers is not None
        _fill(self._buffers, left[0].buffers)
        replaced = {(i, path) for i, path, _, appends in left[0].changes if not appends}
        for i, path, value, appends in (change for each in left for change in each.changes):
            if not (appends and (i, path) in replaced):
                attributes.put(self._layers[i], path, self._placed(value), appends)
        for i, (metric, state) in enumerate(zip(self.metrics, self._states, strict=True)):
            stateful_metrics.add_parts(metric, state, [each.counted[i] for each in left if i in each.counted])

    def large_tensors(self) -> dict[str, Tensor]:
        """Return those that are not put back."""
        stored = set(self._buffers)
        held = (pair for _, snapshot in self._snapshots for pair in snapshot.before.items())
        return {
            f"the large tensor {name!r}": each
            for name, each in held
            if torch.is_tensor(each)
            and each not in stored
            and attributes.is_array(each)
            and attributes.is_large(each)
        }

    def _placed(self, value: Any) -> Any:
        if self._device.type == "cpu":
            return value
        return tree_map_only(Tensor, lambda each: each.to(self._device), value)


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

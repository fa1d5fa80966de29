"""The plain state in a module's attributes, which a step may replace, change in place or append to."""

import collections
import contextlib
import copy
import weakref
from collections.abc import Collection, Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from roundel._frameworks.torch import container

Path = tuple[Any, ...]  # an attribute's name, and then any keys within dicts

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_VALUES = (Number, str, type(None), Tensor, np.ndarray, np.generic)
_SEQUENCES = (list, collections.deque)
# Larger ones are taken for tables and caches, and are not copied at each step.
_MOST_ITEMS, _MOST_VALUES = 1 << 10, 1 << 16
_ABSENT = object()

_stepped: "weakref.WeakKeyDictionary[nn.Module, dict[Path, None]]" = weakref.WeakKeyDictionary()


class Snapshot:
    """One dict of a layer, as a step found it. An object that is no plain value belongs to its process."""

    def __init__(
        self, owner: dict[Any, Any], path: Path, ignored: Collection[Any], uncopied: Collection[Any] = ()
    ) -> None:
        self.owner, self.path, self._ignored = owner, path, ignored
        self.before = {name: value for name, value in owner.items() if name not in ignored}
        self._names = set(owner)
        self._contents = {
            name: value.clone() if isinstance(value, Tensor) else copy.copy(value)
            for name, value in self.before.items()
            if type(value) in _SEQUENCES or (is_array(value) and name not in uncopied and not is_large(value))
        }

    def undo(self) -> Iterator[tuple[Path, Any, bool]]:
        """Yield each change: its place, its value, and whether that is only the items that were appended."""
        owner, before = self.owner, self.before
        names = before if owner.keys() == self._names else {**before, **owner}
        for name in [name for name in names if name in before or name not in self._ignored]:
            value, old = owner.get(name, _ABSENT), before.get(name, _ABSENT)
            if (
                changed := name in self._contents and _undo_in_place(old, self._contents[name])
            ) and value is old:
                yield (*self.path, name), *changed
            elif value is not old and (value is _ABSENT or _is_plain(value)):
                owner.pop(name) if old is _ABSENT else owner.update({name: old})
                if value is not _ABSENT:
                    yield (*self.path, name), value, old is _ABSENT and type(value) is list


def snapshots(layer: nn.Module, ignored: Collection[str]) -> list[Snapshot]:
    """A persistent buffer changes at every step, so its values are left to the caller."""
    found = [Snapshot(vars(layer), (), {*ignored, *_OF_EVERY_MODULE})]
    for each in found:  # which grows
        for name, value in each.before.items():
            is_new = isinstance(value, dict) and not any(value is other.owner for other in found)
            if is_new and len(value) <= _MOST_ITEMS:
                found.append(Snapshot(value, (*each.path, name), ()))
    if type(buffers := layer._buffers) is dict and buffers:
        found.append(Snapshot(buffers, ("_buffers",), (), buffers.keys() - layer._non_persistent_buffers_set))
    return found


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and value.dtype.kind in "biufc"
    return (
        type(value) is Tensor and value.layout is torch.strided and not (value.requires_grad or value.is_meta)
    )


def is_large(array: Any) -> bool:
    return bool((array.size if isinstance(array, np.ndarray) else array.numel()) > _MOST_VALUES)


def put(layer: nn.Module, path: Path, value: Any, appends: bool = False) -> None:
    """Make a change that `undo` has given, and have checkpoints keep that place from now on."""
    owner = vars(layer)
    for key in path[:-1]:
        owner = owner.setdefault(key, {})
    old: Any = owner.get(name := path[-1])
    if type(old) in _SEQUENCES and isinstance(value, _SEQUENCES):
        if not appends:
            old.clear()
        old.extend(value)
    else:
        owner[name] = value.cpu().numpy() if isinstance(old, np.ndarray) and torch.is_tensor(value) else value
    _stepped.setdefault(layer, {})[path] = None


def dump(layer: nn.Module) -> list[Any]:
    """Return each place that steps have changed, with its value, as far as a checkpoint can hold them."""
    entries = []
    for path in _stepped.get(layer, ()) if _stepped and not hasattr(type(layer), "metric_state") else ():
        with contextlib.suppress(LookupError, TypeError, ValueError):
            value: Any = vars(layer)
            for key in path:
                value = value[key]
            value = tree_map_only(np.ndarray, torch.tensor, [*value] if type(value) in _SEQUENCES else value)
            entries.append(copy.deepcopy(container.plain((path, value), "an attribute")))
    return entries


def load(layer: nn.Module, entries: Sequence[Any], device: Any) -> None:
    for path, value in entries:
        put(layer, tuple(path), tree_map_only(Tensor, lambda each: each.to(device, copy=True), value))


def _is_plain(value: Any) -> bool:
    return all(isinstance(each, _VALUES) for each in tree_leaves(value))


def _undo_in_place(value: Any, before: Any) -> tuple[Any, bool] | None:
    if isinstance(value, _SEQUENCES):
        count = len(before)
        places = range(count) if count <= _MOST_ITEMS else (0, count - 1)
        is_longer = len(value) >= count and all(value[i] is before[i] for i in places)
        new = [value[i] for i in range(count if is_longer else 0, len(value))]
        if (is_longer and not new) or not _is_plain(new):
            return None
        if is_longer:
            for _ in new:
                value.pop()
        else:
            value.clear()
            value.extend(before)
        return new, is_longer
    if value.shape != before.shape or not ((value != before) & ((value == value) | (before == before))).any():
        return None
    changed = value.clone() if isinstance(value, Tensor) else value.copy()
    (value.data if isinstance(value, Tensor) else value)[...] = before
    return changed, False

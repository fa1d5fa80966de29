"""State that holds objects, in the plain types of a checkpoint. Nothing in a store is ever unpickled."""

import collections
import enum
import inspect
import logging
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._frameworks.torch import container

_STATELESS = (nn.Module, enum.Enum, os.PathLike, logging.Logger, torch.device, range, slice, frozenset)
_OF_TORCH = ("_optimizer_", "_zero_grad_profile_name", "_warned_capturable", "_opt_called")
_KIND = "roundel.kind"  # the key of a dict that stands for something else
_KEPT = {_KIND: "kept"}  # stands for what the resuming fit has already, such as a function


def attributes_of(holder: Any) -> dict[str, Any]:
    """Return them without torch's own bookkeeping on an optimizer."""
    return {name: value for name, value in vars(holder).items() if not name.startswith(_OF_TORCH)}


class Codec:
    """Plain values stand for themselves. Objects are not rebuilt: the resuming fit's own are filled."""

    def __init__(self, weights: Sequence[Tensor] = (), known: Iterable[Any] = ()) -> None:
        """`weights` and `known` are saved elsewhere, so only references to them are."""
        self._weights = weights
        self._places = {weight: place for place, weight in enumerate(weights)}
        self._seen = {id(each): each for each in known}

    def dump(self, value: Any, where: str, strict: bool = True) -> Any:
        """What has no plain form, such as a file, is an error if `strict`, and is otherwise kept."""
        if isinstance(value, Tensor):
            if value in self._places:
                return {_KIND: "weight", "value": self._places[value]}
            if isinstance(value, nn.Parameter):
                return _KEPT
            plain = container.plain(value, where)
            # A state dict's own loader moves its tensors.
            return (
                plain
                if value.is_cpu or strict or not self._weights
                else {_KIND: "on the device", "value": plain}
            )
        if isinstance(value, Mapping):
            items = {self._key(k, where): self.dump(v, f"{where}[{k!r}]", strict) for k, v in value.items()}
            return collections.Counter(items) if isinstance(value, collections.Counter) else items
        if isinstance(value, list | tuple | set | collections.deque):
            parts = [self.dump(item, where, strict) for item in value]
            if isinstance(value, list | tuple):
                return parts if isinstance(value, list) else tuple(parts)
            kind = "set" if isinstance(value, set) else "deque"
            return {_KIND: kind, "value": parts, "maxlen": getattr(value, "maxlen", None)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {_KIND: "array", "value": value.tolist(), "dtype": value.dtype.name}
        if (drawn := _generator_state(value)) is not None:
            return {_KIND: "generator", "value": self.dump(drawn, where)}
        try:
            return container.plain(value, where)
        except ValueError:
            if id(value) in self._seen or isinstance(value, (type, *_STATELESS)) or inspect.isroutine(value):
                return _KEPT
            if hasattr(value, "__dict__") and not inspect.ismodule(value):
                return self._dump_object(value, where, strict)
            if strict and not callable(value):
                raise
            return _KEPT

    def _dump_object(self, value: Any, where: str, strict: bool) -> Any:
        self._seen[id(value)] = value
        if hasattr(value, "load_state_dict") and not isinstance(value, Optimizer):
            return {_KIND: "state dict", "value": self.dump(value.state_dict(), where, strict)}
        return {_KIND: "attributes", "value": self.dump(attributes_of(value), where, strict=False)}

    def _key(self, key: Any, where: str) -> Any:
        is_weight = isinstance(key, Tensor) and key in self._places
        return (_KIND, self._places[key]) if is_weight else container.plain(key, where)

    def load(self, saved: Any, live: Any) -> Any:
        """Return what `saved` stands for. Lists and dicts are filled in place, as others may share them."""
        if isinstance(saved, dict) and _KIND in saved:
            return self._load_kind(saved, live)
        if isinstance(saved, dict):
            before = live if isinstance(live, dict) else type(saved)()
            keys = [self._weights[k[1]] if isinstance(k, tuple) and k[:1] == (_KIND,) else k for k in saved]
            items = {k: self.load(v, before.get(k)) for k, v in zip(keys, saved.values(), strict=True)}
            before.clear()
            for key, item in items.items():
                before[key] = item
            return before
        if isinstance(saved, list | tuple):
            known = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
            parts = [self.load(item, known.get(i)) for i, item in enumerate(saved)]
            if isinstance(saved, tuple):
                return getattr(live, "_make", tuple)(parts)
            if isinstance(live, list):
                live[:] = parts
                return live
            return parts
        return saved

    def load_attributes(self, saved: Mapping[str, Any], live: Any) -> None:
        own = vars(live)
        own.update({k: self.load(v, own.get(k)) for k, v in saved.items() if not _is_kept(v)})

    def _load_kind(self, saved: Mapping[str, Any], live: Any) -> Any:
        kind, value = saved[_KIND], saved.get("value")
        if kind == "weight":
            return self._weights[value]  # type: ignore[index]
        if kind == "on the device":
            return value.to(self._weights[0].device)  # type: ignore[union-attr]
        if kind == "array":
            return np.array(value, saved["dtype"])
        if kind in ("set", "deque"):
            items = self.load(value, None)
            return set(items) if kind == "set" else collections.deque(items, saved["maxlen"])
        if live is None:
            raise ValueError("it holds an object that was made during training, and a checkpoint cannot")
        if kind == "generator":
            _set_generator_state(live, self.load(value, None))
        elif kind == "state dict":
            live.load_state_dict(self.load(value, live.state_dict()))
        elif kind == "attributes":
            self.load_attributes(value, live)  # type: ignore[arg-type]
        return live


def _generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def _set_generator_state(generator: Any, saved: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(saved)


def _is_kept(saved: Any) -> bool:
    return isinstance(saved, dict) and saved.get(_KIND) == "kept"

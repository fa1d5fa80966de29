"""Optimizers and schedulers, which may hold other objects: their description, and their state."""

import collections
import dataclasses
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
from torch.optim.lr_scheduler import LRScheduler

from roundel._estimator.torch import state
from roundel._estimator.torch.reductions import is_initialized

# What says how far a run has come or how a step is computed, and not which fit it is.
_NOT_HYPERPARAMETERS = {
    *(
        "params",
        "param_names",
        "foreach",
        "fused",
        "capturable",
        "verbose",
        "state",
        "param_groups",
        "defaults",
    ),
    *("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "optimizer"),
}
_PRIVATE_HYPERPARAMETERS = {
    "_schedulers",
    "_milestones",
    "_schedule_phases",
    "_anneal_func_type",
    "_anneal_strategy",
}
_STATELESS = (nn.Module, enum.Enum, os.PathLike, logging.Logger, torch.device, range, slice, frozenset)
_KIND = "roundel.kind"  # the key of a dict that stands for something else
_KEPT = {_KIND: "kept"}  # stands for what the resuming fit has already, such as a function


def within(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizer, and then those that it wraps."""
    found = [optimizer]
    for each in found:
        for name, value in vars(each).items():
            if name in ("state", "param_groups"):
                continue
            many = value.values() if isinstance(value, dict) else value
            for held in many if isinstance(value, list | tuple | dict) else [value]:
                if isinstance(held, Optimizer) and held not in found:
                    found.append(held)
    return found


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Return those that it trains, each once."""
    return list(dict.fromkeys(weight for group in optimizer.param_groups for weight in group["params"]))


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether it evaluates the loss itself, as LBFGS does."""
    closures = [inspect.signature(each.step).parameters.get("closure") for each in within(optimizer)]
    return any(closure is not None and closure.default is closure.empty for closure in closures)


@torch.no_grad()
def place_state(optimizer: Optimizer) -> None:
    """Put each weight's state on the weight's device, where `load_state_dict` would."""
    for each in within(optimizer):
        for group in getattr(each, "param_groups", ()):
            counts_there = group.get("fused") or group.get("capturable")
            for weight in group["params"]:
                own = getattr(each, "state", {}).get(weight, {})
                for key, value in own.items():
                    if isinstance(value, Tensor) and (key != "step" or counts_there):
                        own[key] = value.to(weight.device)


def describe(model: nn.Module, optimizers: Iterable[Optimizer], schedulers: Iterable[Any]) -> dict[str, Any]:
    """Return the keywords of `Session.identify`."""
    names = {weight: name for name, weight in model.named_parameters()}
    described = []
    for optimizer in optimizers:
        for each in within(optimizer):
            described.append(_settings(each, (each,)))
        for group in optimizer.param_groups:
            trained = [names.get(weight, f"another of shape {_shape(weight)}") for weight in group["params"]]
            described.append({"class": "group", **_entries(group, ()), "weights": trained})
        if len(within(optimizer)) + len(optimizer.param_groups) == 2:  # the usual case reads better as one
            described[-2:] = [described[-1] | described[-2]]
    weights = model.state_dict().items()
    return {
        "weights": {name: _shape(weight) for name, weight in weights if isinstance(weight, Tensor)},
        "optimizer": described,
        "scheduler": [_settings(scheduler, (scheduler,)) for scheduler in schedulers],
    }


def _shape(weight: Tensor) -> Any:
    return "lazy" if nn.parameter.is_lazy(weight) else list(weight.shape)


def _settings(holder: Any, outer: tuple[Any, ...]) -> dict[str, Any]:
    return {"class": type(holder).__name__, **_entries(vars(holder), outer)}


def _entries(values: Mapping[Any, Any], outer: tuple[Any, ...]) -> dict[str, Any]:
    """An option that is off has no entry, so a release of torch that adds one changes nothing."""
    entries = {}
    for key, value in values.items():
        if isinstance(key, str | int | np.integer) and key not in _NOT_HYPERPARAMETERS:
            if key in _PRIVATE_HYPERPARAMETERS or not str(key).startswith("_"):
                entries[str(key)] = _setting(value, outer)
    return {key: value for key, value in entries.items() if value is not None and value is not False}


def _setting(value: Any, outer: tuple[Any, ...]) -> Any:
    if isinstance(value, np.generic | np.ndarray | Tensor):
        is_number = not isinstance(value, nn.Parameter) and value.ndim <= 1 and np.prod(value.shape) <= 64
        return _setting(value.tolist(), outer) if is_number else None
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_setting(item, outer) for item in value]
    if isinstance(value, Mapping):
        return _entries(value, outer)
    is_held = isinstance(value, LRScheduler) or (dataclasses.is_dataclass(value) and not callable(value))
    if is_held and hasattr(value, "__dict__") and not any(value is each for each in outer):
        return _settings(value, (*outer, value))
    return None


def dump_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    """Return its part of a checkpoint: the usual state dict, and what else it holds."""
    codec, attributes = _Codec([optimizer]), _attributes(optimizer)
    if _is_ordinary(optimizer):
        usual = codec.dump(optimizer.state_dict(), "optimizer.state_dict()")
    else:  # its own methods may not work, or may know only the one that it wraps
        inner = next(filter(_is_ordinary, within(optimizer)), None)
        usual = _Codec([optimizer]).dump(inner.state_dict(), "optimizer.state_dict()") if inner else {}
    return {
        "optimizer": usual,
        "optimizer_attributes": codec.dump(attributes, "optimizer", strict=False),
        "optimizer_class": type(optimizer).__name__,
    }


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Undo `dump_optimizer`. Format 1 has only the state dict."""
    codec = _Codec([optimizer])
    if _is_ordinary(optimizer) or "optimizer_attributes" not in saved:
        optimizer.load_state_dict(codec.load(saved["optimizer"], optimizer.state_dict()))
    codec.load_attributes(saved.get("optimizer_attributes", {}), optimizer)
    place_state(optimizer)


def dump_scheduler(scheduler: Any, optimizers: Sequence[Optimizer]) -> Any:
    """Return its state dict in plain types, with the state of the objects in it."""
    return _Codec(optimizers, scheduler).dump(scheduler.state_dict(), "lr_scheduler.state_dict()")


def load_scheduler(scheduler: Any, optimizers: Sequence[Optimizer], saved: Any) -> None:
    """Undo `dump_scheduler`."""
    scheduler.load_state_dict(_Codec(optimizers).load(saved, scheduler.state_dict()))


def _is_ordinary(optimizer: Optimizer) -> bool:
    return is_initialized(optimizer) and len(within(optimizer)) == 1


def _attributes(holder: Any, outermost: bool = True) -> dict[str, Any]:
    own: tuple[str, ...] = ("_optimizer_", "_zero_grad_profile_name", "_warned_capturable", "_opt_called")
    in_state_dict = ("state", "param_groups", "defaults") if outermost and _is_ordinary(holder) else ()
    return {k: v for k, v in vars(holder).items() if not k.startswith(own) and k not in in_state_dict}


class _Codec:
    """Plain values stand for themselves. Objects are not rebuilt: the resuming fit's own are filled."""

    def __init__(self, optimizers: Sequence[Optimizer], scheduler: Any = None) -> None:
        self._weights = [weight for optimizer in optimizers for weight in weights_of(optimizer)]
        self._places = {weight: place for place, weight in enumerate(self._weights)}
        others = (
            [scheduler, *(each for one in optimizers for each in within(one))] if scheduler else optimizers
        )
        self._seen = {id(each): each for each in others}

    def dump(self, value: Any, where: str, strict: bool = True) -> Any:
        """What has no plain form, such as a file, is an error if `strict`, and is otherwise kept."""
        if isinstance(value, Tensor):
            if value in self._places:
                return {_KIND: "weight", "value": self._places[value]}
            if isinstance(value, nn.Parameter):
                return _KEPT
            plain = state.plain(value, where)
            return plain if value.is_cpu else {_KIND: "on the device", "value": plain}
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
            return state.plain(value, where)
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
        return {_KIND: "attributes", "value": self.dump(_attributes(value, False), where, strict=False)}

    def _key(self, key: Any, where: str) -> Any:
        is_weight = isinstance(key, Tensor) and key in self._places
        return (_KIND, self._places[key]) if is_weight else state.plain(key, where)

    def load(self, saved: Any, live: Any) -> Any:
        """Return what `saved` stands for. Lists and dicts are filled in place, since others may share them."""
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
        own.update({k: self.load(v, own.get(k)) for k, v in saved.items() if k in own or not _is_kept(v)})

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
        if live is None and kind != "kept":
            raise ValueError("its optimizer or scheduler holds an object that it made during training")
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

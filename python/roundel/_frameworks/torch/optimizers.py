"""Optimizers and schedulers, which may hold other objects: their description, and their state."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._frameworks.torch.codec import Codec, attributes_of
from roundel.torch import _fused, _wrappers
from roundel.torch._rebuilding import is_initialized

# What says how far a run has come or how a step is computed, and not which fit it is.
_NOT_HYPERPARAMETERS = {
    *("params", "param_names", "foreach", "fused", "capturable", "verbose", "state", "param_groups"),
    *("defaults", "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "optimizer"),
}
_PRIVATE_HYPERPARAMETERS = {
    *("_schedulers", "_milestones", "_schedule_phases", "_anneal_func_type", "_anneal_strategy"),
}
_OF_EVERY_SCHEDULER = ("_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial")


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


def has_own_step(optimizer: Optimizer) -> bool:
    """Return whether the object has been given a `step`, other than by a scheduler that only counts calls."""
    if (own := vars(optimizer).get("step")) is None:
        return False
    return not (_wrappers.is_torchs(own) and getattr(own, "__wrapped__", None) is type(optimizer).step)


def step(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if has_own_step(optimizer) or not (bare := _wrappers.bare_step(optimizer, getattr(kind, "step", None))):
        optimizer.step()
        return
    if not _fused.try_step(optimizer, kind):
        bare(optimizer)
    if "step" in vars(optimizer):
        optimizer._opt_called = True  # type: ignore[attr-defined]  # as the scheduler's would note


@torch.no_grad()
def drop_gradients(optimizer: Optimizer) -> None:
    if not _wrappers.try_zero_grad(optimizer, optimizer.zero_grad):
        optimizer.zero_grad()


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
    """Return the keywords of `Fit.identify`."""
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
    """A resume loads all the attributes of a user's own scheduler, so its private ones count too."""
    values = vars(holder)
    if not (isinstance(holder, Optimizer) or type(holder).__module__.startswith("torch.")):
        values = {key if key in _OF_EVERY_SCHEDULER else key.lstrip("_"): v for key, v in values.items()}
    return {"class": type(holder).__name__, **_entries(values, outer)}


def _entries(values: Mapping[Any, Any], outer: tuple[Any, ...]) -> dict[str, Any]:
    """An option that is off has no entry, so a release of torch that adds one changes nothing."""
    entries = {}
    for key, value in values.items():
        if not isinstance(key, str | int | np.integer):
            continue
        is_public = key in _PRIVATE_HYPERPARAMETERS or not str(key).startswith("_")
        if key not in _NOT_HYPERPARAMETERS and is_public:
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
    is_code = inspect.isroutine(value) or isinstance(value, type | functools.partial | nn.Module)
    is_held = isinstance(value, LRScheduler) or dataclasses.is_dataclass(value) or callable(value)
    if is_held and not is_code and hasattr(value, "__dict__") and not any(value is each for each in outer):
        return _settings(value, (*outer, value))
    return None


def dump_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    """Return its part of a checkpoint: the usual state dict, and what else it holds."""
    codec, attributes = _codec([optimizer], optimizer), _attributes(optimizer)
    if _is_ordinary(optimizer):
        usual = codec.dump(optimizer.state_dict(), "optimizer.state_dict()")
    else:  # its own methods may not work, or may know only the one that it wraps
        inner = next(filter(_is_ordinary, within(optimizer)), None)
        usual = _codec([optimizer], optimizer).dump(inner.state_dict(), "optimizer") if inner else {}
    return {
        "optimizer": usual,
        "optimizer_attributes": codec.dump(attributes, "optimizer", strict=False),
        "optimizer_class": type(optimizer).__name__,
    }


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Undo `dump_optimizer`. Format 1 has only the state dict."""
    codec = _codec([optimizer])
    if _is_ordinary(optimizer) or "optimizer_attributes" not in saved:
        optimizer.load_state_dict(codec.load(saved["optimizer"], optimizer.state_dict()))
    codec.load_attributes(saved.get("optimizer_attributes", {}), optimizer)
    place_state(optimizer)


def dump_scheduler(scheduler: Any, optimizers: Sequence[Optimizer]) -> Any:
    """Return its state dict in plain types, with the state of the objects in it."""
    known = [each for optimizer in optimizers for each in within(optimizer)]
    return _codec(optimizers, scheduler, *known).dump(scheduler.state_dict(), "lr_scheduler.state_dict()")


def load_scheduler(scheduler: Any, optimizers: Sequence[Optimizer], saved: Any) -> None:
    """Undo `dump_scheduler`."""
    scheduler.load_state_dict(_codec(optimizers).load(saved, scheduler.state_dict()))


def _is_ordinary(optimizer: Optimizer) -> bool:
    return is_initialized(optimizer) and len(within(optimizer)) == 1


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    in_state_dict = ("state", "param_groups", "defaults") if _is_ordinary(optimizer) else ()
    return {name: value for name, value in attributes_of(optimizer).items() if name not in in_state_dict}


def _codec(optimizers: Sequence[Optimizer], *known: Any) -> Codec:
    return Codec([weight for optimizer in optimizers for weight in weights_of(optimizer)], known)

"""What training does to a model besides changing its weights, so that a resumed fit can do it again."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from roundel._frameworks.torch import attributes as stepped

_SCALARS = (bool, int, float, str, np.number, np.bool_)


class Changes:
    """Compares a model with what it was when this was made, but for the `ignored` attributes."""

    def __init__(self, model: nn.Module, ignored: Collection[str] = ()) -> None:
        self._model, self._ignored = model, ignored
        self._given = {name: (layer, _kind(layer), _members(layer)) for name, layer in model.named_modules()}
        self._trained = {name: weight.requires_grad for name, weight in model.named_parameters()}

    def dump(self) -> dict[str, Any]:
        """Return the differences, in plain types and tensors."""
        classes, attributes = {}, {}
        for name, layer in self._model.named_modules():
            given, kind, before = self._given.get(name, (None, None, {}))
            if kind != _kind(layer):
                classes[name] = _kind(layer)
            now = {key: value for key, value in _members(layer).items() if key not in self._ignored}
            changed = {key: value for key, value in now.items() if not _is_same(before.get(key), value)}
            derived = {
                key
                for key in changed
                if f"{key}_orig" in layer._parameters or f"{key}_v" in layer._parameters
            }
            tensors = {
                key: value.detach().to("cpu", copy=True)
                for key, value in changed.items()
                if key not in derived and _is_loose(layer, key, value, before)
            }
            changed = {key: value for key, value in changed.items() if key not in derived | tensors.keys()}
            if layer is given and not all(isinstance(value, _SCALARS) for value in changed.values()):
                # A number may describe an object that is not kept, such as the length of a cache.
                changed, tensors = {key: value for key, value in changed.items() if key == "training"}, {}
            numbers = {k: np.asarray(v).item() for k, v in changed.items() if isinstance(v, _SCALARS)}
            if kept := numbers | tensors:
                attributes[name] = kept
        parameters = {name: weight.requires_grad for name, weight in self._model.named_parameters()}
        trained = {name: flag for name, flag in parameters.items() if self._trained.get(name) != flag}
        by_steps = {name: own for name, layer in self._model.named_modules() if (own := stepped.dump(layer))}
        return {"classes": classes, "attributes": attributes, "requires_grad": trained, "by_steps": by_steps}


def redo(model: nn.Module, changes: Mapping[str, Any], weights: Mapping[str, Any], device: Any) -> None:
    """Make the changes that `Changes.dump` describes, and load the weights that went with them."""
    reshape(model, changes, weights, device)
    model.load_state_dict(weights)
    set_attributes(model, changes)


@torch.no_grad()
def reshape(model: nn.Module, changes: Mapping[str, Any], weights: Mapping[str, Any], device: Any) -> None:
    """Change `model` so that it can load `weights`. Layers cannot be made, as a checkpoint holds no code."""
    layers = dict(model.named_modules(remove_duplicate=False))
    for name, kind in changes.get("classes", {}).items():
        if name not in layers or _kind(layers[name]) != kind:
            raise ValueError(
                f"training made the model's layer {name!r} a {kind}, which it is not in this fit"
            )
    for name in model.state_dict().keys() - weights.keys():
        path, _, last = name.rpartition(".")
        if f"{name}_mask" in weights:
            prune.identity(layers[path], last)
        elif name.endswith("_mask") and name.removesuffix("_mask") in weights:
            prune.remove(layers[path], last.removesuffix("_mask"))
    own = model.state_dict(keep_vars=True)
    for name, saved in weights.items():
        path, _, last = name.rpartition(".")
        if not isinstance(saved, Tensor) or nn.parameter.is_lazy(own.get(name, saved)):
            continue
        if name in own:
            if own[name].shape != saved.shape or own[name].dtype != saved.dtype:
                own[name].data = saved.to(device, copy=True)
        elif path in layers:
            vars(layers[path]).pop(last, None)  # it may have begun as a plain None
            if name in changes.get("requires_grad", ()):
                layers[path].register_parameter(last, nn.Parameter(saved.to(device, copy=True), False))
            else:
                layers[path].register_buffer(last, saved.to(device, copy=True))


def set_attributes(model: nn.Module, changes: Mapping[str, Any]) -> None:
    layers = dict(model.named_modules(remove_duplicate=False))
    device = next((weight.device for weight in model.parameters()), None)
    for name, attributes in changes["attributes"].items():
        for key, value in attributes.items():
            setattr(layers[name], key, value.to(device, copy=True) if isinstance(value, Tensor) else value)
    for name, entries in changes.get("by_steps", {}).items():
        stepped.load(layers[name], entries, device)
    for name, weight in model.named_parameters():
        if name in changes["requires_grad"]:
            weight.requires_grad = changes["requires_grad"][name]


def _kind(layer: nn.Module) -> str:
    """A lazy layer changes its own class."""
    return (getattr(type(layer), "cls_to_become", None) or type(layer)).__name__


def _members(layer: nn.Module) -> dict[str, Any]:
    caches = {name: layer._buffers.get(name) for name in getattr(layer, "_non_persistent_buffers_set", ())}
    members = {name: value for name, value in vars(layer).items() if name != "_is_full_backward_hook"}
    return members | caches | {"training": layer.training}


def _is_loose(layer: nn.Module, key: str, value: Any, before: Mapping[str, Any]) -> bool:
    """Whether it is a tensor that `setattr` can put back. A metric's states are kept with the metrics."""
    is_new_buffer = key in layer._buffers and key not in before
    return type(value) is Tensor and not is_new_buffer and not hasattr(type(layer), "metric_state")


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (isinstance(now, _SCALARS) and type(before) is type(now) and bool(before == now))

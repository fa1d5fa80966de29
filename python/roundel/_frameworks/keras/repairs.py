"""What Keras's file loses of a model, found by comparing the model with one that was loaded from it.

The file merges LoRA adapters into their kernels, and a subclassed model's constructor makes its layers anew.
"""

import functools
import inspect
import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from roundel._frameworks.keras import arrays, configs, pickler

Patch = tuple[Any, str, Any]  # a layer or a weight, an attribute, and its value
Sizes = tuple[dict[str, Any], list[Any]]  # a layer's own, and those of its layers

VALUE = "value"  # stands for a weight's own
_OF_WEIGHTS = ("regularizer", "constraint")
_OF_TRAINING = {
    *("optimizer", "history", "stop_training", "stop_evaluating", "stop_predicting", "training"),
    *("train_function", "test_function", "predict_function", "name", "built", "call", "build"),
}
_TORCH_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def describe(model: Any) -> dict[str, Any]:
    """Return what `prepare` needs."""
    layers = model._flatten_layers()
    adapted = {i: layer for i, layer in enumerate(layers) if getattr(layer, "lora_enabled", False)}
    return {"lora_ranks": {i: layer.lora_rank for i, layer in adapted.items()}, **trainable_flags(model)}


def trainable_flags(model: Any) -> dict[str, list[bool]]:
    return {
        "trainable_layers": [bool(layer.trainable) for layer in model._flatten_layers()],
        "trainable_weights": [bool(weight.trainable) for weight in model.weights],
    }


def sizes_of(layer: Any) -> Sizes:
    """Return the whole numbers that a layer and its own were made with, on which their weights may depend."""
    own = {
        name: value
        for name, value in vars(layer).items()
        if not (name.startswith("_") or name in _of_keras())
        and all(type(each) in (int, bool) for each in (value if type(value) is tuple else [value]))
    }
    return own, [sizes_of(each) for each in layer._layers]


def set_sizes(layer: Any, sizes: Sizes) -> Any:
    """Undo `sizes_of` on a layer that has not been built, and return it."""
    own, of_layers = sizes
    vars(layer).update({name: own[name] for name in own.keys() & vars(layer).keys()})
    for each, its_sizes in zip(layer._layers, of_layers, strict=False):  # `build` may add more
        set_sizes(each, its_sizes)
    return layer


def prepare(copy: Any, described: Mapping[str, Any]) -> None:
    """Give a loaded model the weights that the original had, in their order, and freeze the same ones."""
    for i, layer in enumerate(copy._flatten_layers()):
        if (rank := described.get("lora_ranks", {}).get(i)) and not getattr(layer, "lora_enabled", True):
            layer.enable_lora(rank)
    set_trainable(copy, described)


def set_trainable(model: Any, flags: Mapping[str, Any]) -> None:
    for name, parts in (
        ("trainable_layers", model._flatten_layers),
        ("trainable_weights", lambda: model.weights),
    ):
        if len(parts()) == len(flags[name]):
            for part, flag in zip(parts(), flags[name], strict=True):
                if part.trainable != flag:
                    part.trainable = flag


def find(model: Any, copy: Any) -> list[Patch]:
    """Return what a prepared `copy` lacks, or raise if no patch can give it that."""
    _check_layout(model, copy)
    ours, theirs = _Digests(model), _Digests(copy)
    found: list[Patch] = []
    for weight, other in zip(model.weights, copy.weights, strict=True):
        if (value := arrays.to_array(weight)).tobytes() != arrays.to_array(other).tobytes():
            found.append((weight, VALUE, value))
        for name in _OF_WEIGHTS:
            if ours.of(getattr(weight, name)) != theirs.of(getattr(other, name)):
                found.append((weight, name, getattr(weight, name)))
    for layer, other in zip(model._flatten_layers(), copy._flatten_layers(), strict=True):
        _check_calls(layer)
        if layer.dtype_policy.name != other.dtype_policy.name:
            found.append((layer, "dtype_policy", layer.dtype_policy))
        for name, value in _attributes(layer, other):
            is_new = name not in vars(other)
            own = ours.of(value, with_state=is_new)
            # A constructor may have drawn it, and the copy's the same by chance.
            is_data = isinstance(value, int | float | np.ndarray | np.generic) or keras.ops.is_tensor(value)
            may_differ = is_new or (is_data and not configs.is_keras_own(type(layer)))
            if own is not None and (may_differ or own != theirs.of(vars(other)[name])):
                found.append((layer, name, value))
    return found


def apply(found: list[Patch]) -> None:
    for part, name, value in found:
        if isinstance(part, keras.Variable):
            part.assign(value) if name == VALUE else setattr(part, name, value)
        else:
            was_locked = part._tracker.locked
            part._tracker.unlock()  # for a metric, as a model's own `compile` makes
            setattr(part, name, value)
            part._tracker.locked = was_locked


def _check_layout(model: Any, copy: Any) -> None:
    for what, ours, theirs, form in (
        ("layer", model._flatten_layers(), copy._flatten_layers(), type),
        ("weight", model.weights, copy.weights, lambda weight: (tuple(weight.shape), weight.dtype)),
    ):
        for own, other in itertools.zip_longest(ours, theirs):
            if own is None or other is None or form(own) != form(other):
                odd = other if own is None else own
                raise ValueError(
                    f"model cannot be rebuilt from what Keras saves of it, since its {what} "
                    f"{odd.path or odd.name!r} would differ; make and share its layers and weights in a "
                    "constructor or in build, and not afterwards"
                )


def _check_calls(layer: Any) -> None:
    call = inspect.unwrap(layer.call)
    is_replaced = inspect.unwrap(getattr(call, "__func__", call)) is not inspect.unwrap(type(layer).call)
    if is_replaced or any(vars(layer).get(name) for name in _TORCH_HOOKS):
        raise ValueError(
            f"the layer {layer.name!r} has {'a replaced call' if is_replaced else 'a torch hook'}, which "
            "Keras does not save; put that code in the call of a subclass"
        )


def _attributes(layer: Any, other: Any) -> Iterator[tuple[str, Any]]:
    """Yield those that a user may have set. The config of one of Keras's own layers shows any such change."""
    is_own = configs.is_keras_own(type(layer))
    if is_own and not isinstance(layer, keras.Model) and _settings(layer) == _settings(other):
        return
    for name, value in vars(layer).items():
        is_private = name.startswith("_") and (is_own or name not in vars(other))
        is_rebuilt = is_own and isinstance(layer, keras.Model) and name in vars(other)
        if not (is_private or is_rebuilt or name in _of_keras()):
            yield name, value


def _settings(layer: Any) -> Any:
    config = layer.get_config()
    return {
        name: value for name, value in config.items() if name != "name" and not isinstance(value, np.ndarray)
    }


@functools.cache
def _of_keras() -> set[str]:
    """Return the attributes that Keras keeps on any kind of model that has been called."""

    class Blank(keras.Model):
        def call(self, x: Any) -> Any:
            return x

    blank = Blank(name="blank")
    blank(np.zeros((1, 1), "float32"))
    graph = keras.Model(x := keras.Input((1,), name="x"), Blank(name="inner")(x), name="graph")
    return {*vars(blank), *vars(graph), *vars(keras.Sequential(name="chain")), *_OF_TRAINING}


class _Digests:
    """Values are compared by their pickles, in which a model's parts are known by position."""

    def __init__(self, model: Any) -> None:
        self._keys = pickler.keys_of(model)

    def of(self, value: Any, with_state: bool = False) -> bytes | None:
        """Return None for what cannot travel. A metric or an optimizer can only `with_state`."""

        def key_of(obj: Any) -> pickler.Key | None:
            if id(obj) not in self._keys and isinstance(obj, refused):
                raise TypeError("it stays with its layer")
            return self._keys.get(id(obj))

        refused: tuple[type, ...] = (
            keras.Variable,
            keras.Layer,
            keras.KerasTensor,
            keras.random.SeedGenerator,
        )
        refused += () if with_state else (keras.metrics.Metric, keras.optimizers.Optimizer)
        try:
            pickler.Pickler(file := io.BytesIO(), key_of).dump(value)
        except Exception:  # such as an open file: the copy keeps what its constructor made
            return None
        return file.getvalue()

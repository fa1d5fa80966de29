"""How the inputs in a batch become the arguments of `forward`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from roundel._fit.tensors import LENGTHS, TensorSpec, is_lengths


class Arguments(NamedTuple):
    args: list[Any]
    keywords: dict[str, Any]

    def to(self, device: Any) -> "Arguments":
        return self.map(lambda each: each.to(device))

    def map(self, function: Callable[[Tensor], Any]) -> "Arguments":
        def changed(value: Any) -> Any:
            return function(value) if isinstance(value, Tensor) else value

        return Arguments(list(map(changed, self.args)), {k: changed(v) for k, v in self.keywords.items()})


def parameters_of(model: nn.Module) -> tuple[list[str], bool]:
    """Return the names that `forward` takes, and whether it takes any others."""
    forward = getattr(model, "_orig_mod", model).forward
    if schema := getattr(forward, "schema", None):  # TorchScript
        return [argument.name for argument in schema.arguments[1:]], False
    try:
        found = inspect.signature(forward).parameters.values()
    except ValueError:
        return [], True
    named = [each.name for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return named, any(each.kind is each.VAR_KEYWORD for each in found)


def _takes_only(model: nn.Module, names: Sequence[str]) -> bool:
    if hasattr(model.forward, "schema"):
        return set(names) <= set(parameters_of(model)[0])
    signature = inspect.signature(model.forward)
    try:
        signature.bind_partial(**dict.fromkeys(names))
    except TypeError:
        return False
    required = {name for name, each in signature.parameters.items() if each.default is each.empty}
    kinds = {name: each.kind for name, each in signature.parameters.items()}
    others = [name for name in required - set(names) if not name.endswith(LENGTHS)]
    return all(kinds[name] is inspect.Parameter.VAR_KEYWORD for name in others)


class Call:
    """Features go by position or by their keywords, and what functions made by its own keys."""

    def __init__(
        self,
        model: nn.Module,
        features: Sequence[TensorSpec],
        has_functions: bool,
        prefers_names: bool = False,
    ) -> None:
        """With `prefers_names`, a list of features goes by its columns' names if `forward` takes those."""
        self._names, self._takes_any = parameters_of(model)
        self._has_functions = has_functions
        self._keys = {} if has_functions else {spec.key: spec.name for spec in features}
        self._by_keyword = has_functions or features[0].keyword is not None
        self._by_keyword |= prefers_names and _takes_only(model, [spec.name for spec in features])
        given = [spec.name for spec in features] if self._by_keyword else self._names[: len(features)]
        self._lengths = {  # the key of the feature for each such parameter
            name: spec.key
            for spec in (() if has_functions else features)
            if (name := spec.name + LENGTHS) in self._names and name not in given and spec.shape is None
        }

    def bind(self, inputs: Mapping[str, Any]) -> Arguments:
        lengths = {name: _lengths_of(key, inputs) for name, key in self._lengths.items()}
        if empty := [key for key in self._keys if key + LENGTHS in inputs and not inputs[key].shape[1]]:
            # Layers refuse a width of 0, which only these rows' neighbours would have prevented.
            inputs = {
                **inputs,
                **{key: inputs[key].new_zeros(len(inputs[key]), 1, *inputs[key].shape[2:]) for key in empty},
            }
        if not self._by_keyword:
            return Arguments([inputs[key] for key in self._keys], lengths)
        if self._has_functions:
            keywords = {key: value for key, value in inputs.items() if not self._is_spare(key, inputs)}
        else:
            keywords = {name: inputs[key] for key, name in self._keys.items()}
        if len(keywords) == 1 and not self._takes_any and not keywords.keys() <= set(self._names):
            return Arguments([*keywords.values()], lengths)  # as for a Sequential, which calls it `input`
        return Arguments([], keywords | lengths)

    def _is_spare(self, key: str, inputs: Mapping[str, Any]) -> bool:
        return is_lengths(key, inputs) and key not in self._names and not self._takes_any


def _lengths_of(key: str, inputs: Mapping[str, Any]) -> Tensor:
    """A loader gives none for lists that are all as long."""
    if (lengths := inputs.get(key + LENGTHS)) is None:
        values = inputs[key]
        lengths = torch.full((len(values),), values.shape[1], device=values.device)
    return lengths

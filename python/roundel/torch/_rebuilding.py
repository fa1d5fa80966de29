"""Rebuilding torch's objects from a pickle. Saved files name these functions, so they cannot move."""

import functools
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer


def call(function: Callable[..., Any], argument: Any) -> Any:
    return function(argument)


def memory(contents: bytearray, device: torch.device) -> torch.UntypedStorage:
    """The copy is aligned as torch's own memory is, and can grow."""
    data = torch.frombuffer(contents, dtype=torch.uint8) if contents else torch.empty(0, dtype=torch.uint8)
    return data.to(device, copy=True).untyped_storage()


def view(base: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """Gradients flow through a view that was taken once, such as a weight's transpose."""
    with torch.enable_grad():
        return base.as_strided(shape, stride, offset)


def tensor(kind: type[Tensor], data: Tensor, requires_grad: bool) -> Tensor:
    return Tensor._make_subclass(kind, data, requires_grad)


def set_attributes(obj: Any, attributes: Mapping[str, Any]) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        for name, value in attributes.items():
            object.__setattr__(obj, name, value)


def script(saved: bytes, weights: Mapping[str, Tensor]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        loaded = torch.jit.load(io.BytesIO(saved), "cpu")
    set_weights(loaded, weights)
    return loaded


def set_weights(module: Any, weights: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        *path, last = name.split(".")
        setattr(functools.reduce(getattr, path, module), last, weight)


def parametrized(kind: type[nn.Module], names: Sequence[str]) -> nn.Module:
    module = object.__new__(kind)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def set_compiled(wrapper: Any, state: tuple[nn.Module, Any, dict[str, Any]]) -> None:
    module, compiler, hooks = state
    training = module.training
    wrapper.__init__(module, compiler)
    vars(wrapper).update(hooks)
    module.training = training


def set_and_compile(module: nn.Module, state: tuple[Any, Any]) -> None:
    attributes, compiler = state
    module.__setstate__(attributes)
    module._compiled_call_impl = compiler(module._call_impl)


def is_initialized(optimizer: Optimizer) -> bool:
    """One that wraps another often never calls `Optimizer.__init__`, and lacks what torch's methods need."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def set_optimizer(optimizer: Optimizer, attributes: Mapping[str, Any]) -> None:
    vars(optimizer).update(attributes)
    if is_initialized(optimizer):
        optimizer._patch_step_function()  # which makes the class run hooks

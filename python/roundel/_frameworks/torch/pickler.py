"""Pickling torch's objects whole. Their own ways drop hooks, gradients, classes and shared memory."""

import collections
import copyreg
import ctypes
import functools
import inspect
import io
import operator
import pickle
import warnings
import weakref
from types import FunctionType, MethodType
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptFunction, ScriptModule
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from roundel import _pickling
from roundel._comm.channel import MAPPED_BYTES
from roundel._pickling import Lent, Reducing
from roundel.torch import _rebuilding

Reduction = tuple[Any, ...]

_DYNAMO = "torch._dynamo.eval_frame"


class Pickler(_pickling.Pickler):
    """Each block of memory goes once, however many tensors view it."""

    device: torch.device | None = None  # where all tensors go; by default, where each is

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._blocks: dict[Any, torch.UntypedStorage] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)  # not `isinstance`, which a proxy would answer for its target
        if issubclass(kind, Tensor):
            return _reduce_tensor(obj)
        if issubclass(kind, torch.TypedStorage):
            block = obj._untyped_storage
            return functools.partial(kind, wrap_storage=block, dtype=obj.dtype, _internal=True), ()
        if kind is torch.UntypedStorage:
            block = self._blocks.setdefault(memory_key(obj), obj)
            return self.reduce_memory(obj) if block is obj else same_as(block)
        if issubclass(kind, ScriptModule | ScriptFunction):
            return _reduce_script(obj)
        if issubclass(kind, nn.Module):
            return _reduce_module(obj)
        if issubclass(kind, Optimizer):
            return _reduce_optimizer(obj)
        if kind is weakref.ref:
            return weakref.ref, (set() if (target := obj()) is None else target,)
        reduced = super().reducer_override(obj)
        if kind is FunctionType and reduced is not NotImplemented and (compiler := _compiler_of(obj)):
            return _rebuilding.call, (compiler, obj._torchdynamo_orig_callable)
        return reduced

    def reduce_memory(self, block: torch.UntypedStorage) -> Reduction:
        contents = bytearray(block.nbytes())  # not through `numpy()`, after which a tensor cannot be resized
        if contents:
            torch.frombuffer(contents, dtype=torch.uint8).copy_(flat(block, torch.uint8))
        return _rebuilding.memory, (contents, self.device or block.device)


class LendingPickler(Pickler):
    """For a `Pickled`. Large blocks are not copied, so they must stay as they are until it has been sent."""

    def reduce_memory(self, block: torch.UntypedStorage) -> Reduction:
        if block.nbytes() < MAPPED_BYTES or block.device.type == "meta":
            return super().reduce_memory(block)
        return _borrowed, (Lent(_bytes_of(block.cpu())), self.device or block.device)


def _bytes_of(block: torch.UntypedStorage) -> Any:
    memory: Any = (ctypes.c_ubyte * block.nbytes()).from_address(block.data_ptr())
    memory.owner = block
    return memory


def _borrowed(lent: Lent, device: torch.device) -> torch.UntypedStorage:
    block = torch.UntypedStorage(len(lent.memory))
    lent.move_into(memoryview(_bytes_of(block)).cast("B"))
    return flat(block, torch.uint8).to(device).untyped_storage()


def memory_key(storage: torch.UntypedStorage) -> Any:
    """Return what is equal for storages of the same memory, as two that were made from one array are."""
    return (storage.device, storage.data_ptr(), storage.nbytes()) if storage.nbytes() else storage._cdata


def flat(block: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """Return a tensor that views all of `block`."""
    return torch.empty(0, dtype=dtype, device=block.device).set_(block)


def same_as(other: Any) -> Reduction:
    """Return the reduction of an object that `other` stands for."""
    return operator.getitem, ((other,), 0)


def _reduce_tensor(tensor: Tensor) -> Any:
    kind = type(tensor)
    if nn.parameter.is_lazy(tensor):
        return functools.partial(kind, dtype=tensor.dtype), (tensor.requires_grad,)
    with torch._C.DisableTorchFunctionSubclass():
        base = tensor._base
        if not tensor.is_leaf and base is not None and base.is_leaf and base.dtype == tensor.dtype:
            return _rebuilding.view, (base, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        extras: dict[str, Any] = {}
        if tensor.is_leaf:
            extras |= hooks_of(tensor) | ({} if tensor.grad is None else {"grad": tensor.grad})
        if kind in (Tensor, nn.Parameter) and not extras and not vars(tensor):
            return NotImplemented
        if not _pickles_itself(kind):
            slots = [name for name in copyreg._slotnames(kind) if hasattr(tensor, name)]  # type: ignore[attr-defined]
            extras |= vars(tensor) | {name: getattr(tensor, name) for name in slots}
            return (
                _rebuilding.tensor,
                (kind, tensor.detach(), tensor.requires_grad),
                extras,
                None,
                None,
                _rebuilding.set_attributes,
            )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward hook .* will not be serialized")
        own: Any = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return (*same_as(Reducing(own)), extras, None, None, _rebuilding.set_attributes) if extras else own


def hooks_of(tensor: Tensor) -> dict[str, dict[int, Any]]:
    """Return the user's hooks on a tensor, by the attribute that holds them."""
    found = {}
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := _users(getattr(tensor, name) or {}):
            found[name] = hooks
    return found


def _users(hooks: dict[int, Any]) -> dict[int, Any]:
    """Leave out those of a `DistributedOptimizer`. If there are none, the user's handles keep their dict."""
    kept = collections.OrderedDict(
        (number, hook)
        for number, hook in hooks.items()
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("roundel.torch.")
    )
    return hooks if len(kept) == len(hooks) else kept


def _pickles_itself(kind: type[Tensor]) -> bool:
    """A subclass may have its own way, or wrap other tensors and have no memory itself."""
    return (
        kind.__reduce_ex__ not in (Tensor.__reduce_ex__, nn.Parameter.__reduce_ex__)
        or kind.__setstate__ is not Tensor.__setstate__
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def _reduce_script(script: Any) -> Reduction:
    """The weights go beside the script, since other objects may hold them too."""
    saved = _saved(script)
    weights: dict[str, Tensor] = {}
    if isinstance(script, ScriptModule):
        weights |= script.named_parameters(remove_duplicate=False)
        weights |= script.named_buffers(remove_duplicate=False)
        saved = _saved(_rebuilding.script(saved, dict.fromkeys(weights, torch.empty(0))))
    return _rebuilding.script, (saved, {}), weights, None, None, _rebuilding.set_weights


def _saved(script: Any) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.jit.save(script, file)
    return file.getvalue()


def _reduce_module(module: nn.Module) -> Any:
    kind: Any = type(module)
    if kind.__module__ == _DYNAMO:  # what `torch.compile` returns
        hooks = {name: value for name, value in vars(module).items() if "hook" in name}
        state = (module._orig_mod, module.dynamo_ctx, hooks)
        return object.__new__, (kind,), state, None, None, _rebuilding.set_compiled
    # `register_parametrization` makes a class for the one module, which refuses to be pickled.
    is_parametrized = getattr(vars(kind).get("__getstate__"), "__module__", None) == parametrize.__name__
    compiled = vars(module).get("_compiled_call_impl")
    if is_parametrized:
        names = [name for name, member in vars(kind).items() if isinstance(member, property)]
        reduced = _rebuilding.parametrized, (kind.__base__, names), kind.__base__.__getstate__(module)
    elif compiled is not None:
        reduced = module.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[assignment]
    else:
        return NotImplemented
    if compiled is None or len(reduced) < 3:
        return reduced
    return *reduced[:2], (reduced[2], _compiler_of(compiled)), None, None, _rebuilding.set_and_compile


def _compiler_of(function: Any) -> Any:
    """Return the decorator, if `torch.compile` or `torch.compiler.disable` made this function."""
    if function.__globals__.get("__name__") != _DYNAMO or not hasattr(function, "_torchdynamo_orig_callable"):
        return None
    return function.__closure__[function.__code__.co_freevars.index("self")].cell_contents


def _reduce_optimizer(optimizer: Optimizer) -> Reduction:
    kind, attributes = type(optimizer), dict(vars(optimizer))
    if hooks := attributes.get(name := "_optimizer_load_state_dict_post_hooks"):
        attributes[name] = _users(hooks)
    # A scheduler puts a wrapper in place of `step`, which is tied to the original.
    if hasattr(step := attributes.get("step"), "_wrapped_by_lr_sched"):
        del attributes["step"]
        if inspect.unwrap(step) is not inspect.unwrap(kind.step):  # type: ignore[arg-type]
            attributes["step"] = MethodType(step.__wrapped__, optimizer)  # type: ignore[union-attr]
    if _rebuilding.is_initialized(optimizer) and kind.__setstate__.__module__.startswith("torch."):
        return object.__new__, (kind,), attributes
    return object.__new__, (kind,), attributes, None, None, _rebuilding.set_optimizer

"""Making an optimizer average its gradients across ranks."""

import collections
import functools
import warnings
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from roundel._comm import member, session
from roundel._comm.calls import Call, Kind
from roundel._comm.compression import Compression, Compressor
from roundel._comm.ops import Adasum, Average, choose_op
from roundel._comm.process_sets import ProcessSet, global_process_set, refuse
from roundel.torch._gradients import Gradients
from roundel.torch._optimizer import Adasumming, Distributed, Sharded, checked_passes
from roundel.torch._reducer import Reducer
from roundel.torch._shares import ELEMENTWISE, Shares

__all__ = ["DistributedOptimizer"]

_Groups = int | Sequence[Sequence[torch.Tensor]] | None


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: _Groups = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    sharded: bool = False,
) -> Distributed:
    """Return an optimizer of the same class that reduces the gradients across ranks before each step.

    It shares the state and parameter groups of `optimizer`. It neither scales the learning rate nor
    broadcasts the weights. If it is `sharded`, each rank updates a share of the weights and holds only its
    state. All ranks then call `consolidate_state_dict()` before any calls `state_dict()`.
    """
    if isinstance(optimizer, Distributed):
        raise ValueError("this optimizer is a DistributedOptimizer already")
    checked_passes(backward_passes_per_step)
    factor = gradient_predivide_factor
    if factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor works only with op=Average")
    if factor == 0:
        raise ValueError("gradient_predivide_factor must not be 0")
    if num_groups != 0:
        warnings.warn("num_groups is deprecated: use groups", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    _check_groups(groups)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    names = _names_of(params, named_parameters)
    current = session.current()
    if process_set.process_set_id is None:
        refuse(process_set)
    op = choose_op(op, None, process_set)

    reduces = process_set.included() and (len(process_set.ranks) > 1 or member.current() is not None)
    if sharded:
        _check_sharding(optimizer, op)
    wrapped = _wrap(
        optimizer, Sharded if sharded else Adasumming if reduces and op == Adasum else Distributed
    )
    wrapped.backward_passes_per_step = backward_passes_per_step
    wrapped._parameter_names = names
    if not reduces:
        return wrapped
    # Optimizers are numbered among those of like shapes, so one that only some ranks make disturbs no other.
    family = f"optimizer.{zlib.crc32(repr([tuple(param.shape) for param in params]).encode()):08x}"
    current.made[family, tuple(process_set.ranks)] += 1
    name = f"{family}.{current.made[family, tuple(process_set.ranks)]}"
    call = Call(
        Kind.ALLREDUCE, (), name, process_set, in_place=True, op=op, prescale=1 / factor, postscale=factor
    )
    wrapped._call = call
    wrapped._step_supports_amp_scaling = True
    if isinstance(wrapped, Adasumming):
        wrapped._compression = compression
    else:
        reducer = Reducer(call, compression, sparse_as_dense)
        wrapped._gradients = Gradients(reducer, names, groups, backward_passes_per_step)
        wrapped._gradients.follow(optimizer.param_groups)
    if isinstance(wrapped, Sharded):
        wrapped._shares = Shares(type(optimizer), name, process_set)
    return wrapped


def _check_sharding(optimizer: torch.optim.Optimizer, op: int) -> None:
    if type(optimizer) not in ELEMENTWISE:
        names = ", ".join(kind.__name__ for kind in ELEMENTWISE)
        raise ValueError(
            f"sharded=True needs an optimizer that updates each element by itself, which "
            f"{type(optimizer).__name__} is not known to do. These of torch's do: {names}"
        )
    if optimizer.defaults.get("differentiable"):
        raise ValueError("sharded=True cannot be used with differentiable=True")
    if op == Adasum:
        raise ValueError("sharded=True cannot be used with op=Adasum, which combines whole steps")
    if member.current() is not None:
        raise ValueError(
            "sharded=True cannot be used in an elastic job: a lost rank would take its share along"
        )


def _wrap(optimizer: torch.optim.Optimizer, mixin: type) -> Distributed:
    # An optimizer that wraps another may have no hooks, or only the inner one's.
    has_hooks = "_optimizer_load_state_dict_post_hooks" in vars(optimizer)
    base: type = type(optimizer)
    wrapped: Distributed = object.__new__(_subclass(base, mixin, has_hooks))
    # A scheduler puts a `step` on the instance, which is bound to the original.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    vars(wrapped)["_original"] = optimizer
    if has_hooks:
        optimizer.register_load_state_dict_post_hook(functools.partial(_share_loaded, weakref.ref(wrapped)))
    return wrapped


def _share_loaded(owner: "weakref.ref[Distributed]", loaded: torch.optim.Optimizer) -> None:
    """Loading replaces the state and the groups. The two optimizers share their hooks, so either may have."""
    if wrapped := owner():
        for each in (wrapped, wrapped._original):
            each.param_groups, each.state = loaded.param_groups, loaded.state
        wrapped._forget()


@functools.lru_cache(maxsize=64)
def _subclass(base: type, mixin: type, has_hooks: bool) -> Any:
    members: dict[str, Any] = {"__module__": base.__module__, "__doc__": base.__doc__}
    if not has_hooks:
        members |= {name: _of_original(name) for name in ("param_groups", "state")}
    # A class that is no Optimizer still comes before it.
    return type(base.__name__, tuple(dict.fromkeys([mixin, base, torch.optim.Optimizer])), members)


def _of_original(name: str) -> property:
    return property(
        lambda self: getattr(self._original, name), lambda self, value: setattr(self._original, name, value)
    )


def _names_of(
    params: list[torch.Tensor], named: Iterable[tuple[str, torch.Tensor]] | None
) -> dict[torch.Tensor, str]:
    if named is None:
        return {param: f"parameter {position}" for position, param in enumerate(params)}
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) tuples, as model.named_parameters() does"
        )
    if repeated := [
        name for name, uses in collections.Counter(name for name, _ in pairs).items() if uses > 1
    ]:
        raise ValueError(f"named_parameters repeats the names {repeated}")
    given = {param: name for name, param in pairs}
    if nameless := [position for position, param in enumerate(params) if param not in given]:
        raise ValueError(f"named_parameters lacks the optimizer's parameters at positions {nameless}")
    return {param: given[param] for param in params}


def _check_groups(groups: _Groups) -> None:
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list | tuple) or not all(
        isinstance(group, list | tuple) and all(isinstance(param, torch.Tensor) for param in group)
        for group in groups
    ):
        raise ValueError(f"groups must be a positive number or a list of lists of parameters, not {groups!r}")
    members = [param for group in groups for param in group]
    if len(set(members)) != len(members):
        raise ValueError("groups names a parameter more than once")

"""Giving every rank the root's weights and optimizer state."""

import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from roundel._comm import session
from roundel._comm.calls import Call, Kind, run
from roundel._comm.collectives import broadcast_call
from roundel._comm.objects import allgather_object, broadcast_object
from roundel._comm.process_sets import native_of
from roundel._errors import HorovodInternalError
from roundel.common.process_sets import ProcessSet, global_process_set
from roundel.torch._compiling import uncompiled
from roundel.torch._devices import by_device
from roundel.torch._optimizer import Sharded

__all__ = ["allgather_object", "broadcast_object", "broadcast_optimizer_state", "broadcast_parameters"]


@uncompiled
def broadcast_parameters(
    params: Mapping[str, torch.Tensor] | Iterable[torch.Tensor | tuple[str, torch.Tensor]],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrite the tensors with the root's: a `state_dict()`, or tensors with or without their names."""
    if isinstance(params, str | bytes | torch.Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a dict or a list of tensors, not {type(params).__name__}")
    items = params.items() if isinstance(params, Mapping) else params
    named: list[Any] = [
        item if isinstance(item, tuple) and len(item) == 2 else (None, item) for item in items
    ]
    for position, (name, tensor) in enumerate(named):
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"params[{name or position!r}] is of type {type(tensor).__name__}, not a tensor")
    if all(isinstance(name, str) for name, _ in named):
        named.sort(key=lambda item: item[0])
    _require_same("parameter names", [repr(name) for name, _ in named], process_set)
    _broadcast([tensor for _, tensor in named], root_rank, "parameters", process_set)


@uncompiled
def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Make the optimizer's state and options the root's, in place. Weights and gradients are not touched.

    That includes the optimizers that it wraps. `model` is not needed.
    """
    layers = list(_with_inner(optimizer, set()))
    if not layers:
        raise ValueError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    if any(isinstance(each, torch.optim.LBFGS) for each in layers):
        raise ValueError("the state of torch.optim.LBFGS cannot be broadcast")
    for each in layers:
        if isinstance(each, Sharded):
            each.consolidate_state_dict()
    for each in {(id(each.param_groups), id(each.state)): each for each in layers}.values():
        _broadcast_state(each, root_rank, process_set)


def _with_inner(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if hasattr(value, "param_groups") and hasattr(value, "state"):
        yield value
    if hasattr(value, "consolidate_state_dict"):  # it is sharded, so its inner state differs by rank
        return
    for held in getattr(value, "__dict__", {}).values():
        members = (
            held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else [held]
        )
        for member in members:
            if isinstance(member, torch.optim.Optimizer):
                yield from _with_inner(member, seen)


def _broadcast_state(optimizer: torch.optim.Optimizer, root_rank: int, process_set: ProcessSet) -> None:
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    shapes = [
        f"{list(param.shape)} in group {i}" for i, group in enumerate(groups) for param in group["params"]
    ]
    _require_same("optimizer's parameters", [*shapes, f"{len(groups)} groups"], process_set)

    is_root = session.rank() == root_rank
    outline: Any = _outline(optimizer, params) if is_root else None
    options, states, common = broadcast_object(outline, root_rank, "optimizer outline", process_set)
    if not is_root:
        optimizer.state.update(common)
        for group, root_options in zip(groups, options, strict=True):
            group.update({key: _adopt(group.get(key), value) for key, value in root_options.items()})
        for param, state in zip(params, states, strict=True):
            _make_room(optimizer, param, state)
    tensors = [
        optimizer.state[param][key]
        for param, state in zip(params, states, strict=True)
        for key, value in state.items()
        if isinstance(value, _Slot)
    ]
    _broadcast(tensors, root_rank, "optimizer state", process_set)


class _Slot(NamedTuple):
    """Stands for a tensor of the state, which travels apart from the pickle."""

    shape: torch.Size
    dtype: torch.dtype
    beside_parameter: bool  # step counts stay on the CPU


def _broadcast(tensors: list[torch.Tensor], root_rank: int, name: str, process_set: ProcessSet) -> None:
    for group in by_device(tensors):
        run(broadcast_call(group, root_rank, name, process_set, in_place=True))


def _outline(
    optimizer: torch.optim.Optimizer, params: list[torch.Tensor]
) -> tuple[list[Any], list[Any], Any]:
    def outlined(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (
            _Slot(value.shape, value.dtype, not value.is_cpu)
            if value.layout is torch.strided
            else value.cpu()
        )

    options = [
        {key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups
    ]
    states = [
        {key: outlined(value) for key, value in optimizer.state.get(param, {}).items()} for param in params
    ]
    # Some optimizers keep a count, or the like, beside the parameters' entries.
    return options, states, {key: value for key, value in optimizer.state.items() if isinstance(key, str)}


def _adopt(mine: Any, roots: Any) -> Any:
    if isinstance(mine, torch.Tensor) and isinstance(roots, torch.Tensor) and mine.shape == roots.shape:
        mine.detach().copy_(roots)
        return mine
    return roots


def _make_room(optimizer: torch.optim.Optimizer, param: torch.Tensor, outline: dict[str, Any]) -> None:
    before = optimizer.state.pop(param, {})
    for key, value in outline.items():
        if isinstance(value, _Slot):
            device = param.device if value.beside_parameter else torch.device("cpu")
            mine = before.get(key)
            if isinstance(mine, torch.Tensor) and (mine.shape, mine.dtype, mine.device, mine.layout) == (
                *value[:2],
                device,
                torch.strided,
            ):
                value = mine
            elif value.shape == param.shape:  # fused optimizers need the parameter's memory layout
                value = torch.empty_like(param, dtype=value.dtype, device=device)
            else:
                value = torch.empty(value.shape, dtype=value.dtype, device=device)
        elif isinstance(value, torch.Tensor):
            value = value.to(param.device)
        optimizer.state.setdefault(param, {})[key] = value


def _require_same(what: str, items: list[str], process_set: ProcessSet) -> None:
    """Raise on every member, with each rank's first differing item. A rank that has joined has no say."""
    text = json.dumps(items).encode()
    try:
        run(Call(Kind.ALLREDUCE, [torch.empty(0, zlib.crc32(text), device="cpu")], what, process_set))
    except HorovodInternalError as error:
        if not error._disagreement:
            raise
        mine = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        (everyones,), sizes = run(Call(Kind.ALLGATHER, [mine], what, process_set))
        parts = zip(native_of(process_set).ranks, everyones.split(sizes), strict=True)
        lists = {rank: json.loads(bytes(part.tolist())) for rank, part in parts if len(part)}
        row = next(
            row for row in itertools.zip_longest(*lists.values(), fillvalue="no more") if len(set(row)) > 1
        )
        found = "; ".join(f"rank {rank}: {item}" for rank, item in zip(lists, row, strict=True))
        raise HorovodInternalError(f"ranks disagree on the {what} ({found})") from None

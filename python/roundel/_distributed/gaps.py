"""What torch does for Gloo, but not for a group that is written in Python.

These are filled when a program makes its first Roundel group. Other groups behave as before.
"""

import datetime
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

NAME = "roundel"
_C10D: Any = torch._C._distributed_c10d
_LIBRARY = torch.library.Library("_c10d_functional", "IMPL")  # its kernels last as long as it does
_FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}

_Merge = Callable[[list[torch.Tensor]], torch.Tensor]


@functools.cache
def device_types() -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]


@functools.cache
def fill() -> None:
    dist.Backend.backend_capability[NAME] = device_types()  # or a ShardedTensor would look for a GPU
    for key in device_types():
        _LIBRARY.impl("all_gather_into_tensor_out", _all_gather_out, key.upper())
        if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
            _LIBRARY.impl("batch_p2p_ops", _batch_of_messages, key.upper())
    if torch.__version__ < "2.14":
        dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = _allowing(dist.monitored_barrier)


def _all_gather_out(tensor: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> torch.Tensor:
    """torch's kernel calls a method that its C++ does not look for in Python."""
    group = _C10D._resolve_process_group(name) if isinstance(name, str) else name
    if group.name() == NAME:
        _C10D._register_work(out, group.all_gather_single(out, tensor))
    else:
        operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default
        operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, tensor, size, name, out=out)
    return out


def _batch_of_messages(
    kinds: list[str], peers: list[int], tags: list[int], tensors: list[torch.Tensor], name: Any
) -> list[torch.Tensor]:
    """torch's kernel looks for a C++ backend."""
    group = _C10D._resolve_process_group(name) if isinstance(name, str) else name
    if group.name() != NAME:
        operator = torch.ops._c10d_functional.batch_p2p_ops.default
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        return list(operator._op_dk(key, kinds, peers, tags, tensors, name))
    results = []
    for kind, peer, tag, tensor in zip(kinds, peers, tags, tensors, strict=True):
        call = {"isend": group.send, "irecv": group.recv}[kind]
        results.append(tensor.new_empty(0) if kind == "isend" else tensor)
        _C10D._register_work(results[-1], call([tensor], peer, tag))
    return results


def for_several(action: Callable[[], Any], tensors: list[torch.Tensor], merge: _Merge) -> Callable[[], None]:
    """Gloo takes a rank's several tensors as if each were a rank's. `action` works on the first."""

    @torch.no_grad()
    def merged() -> None:
        tensors[0].copy_(merge(tensors))
        action()
        for other in tensors[1:]:
            other.copy_(tensors[0])

    return merged


def fold_of(op: Any) -> _Merge:
    for name, combine in _FOLDS.items():
        if op == getattr(dist.ReduceOp, name):
            return functools.partial(functools.reduce, combine)
    raise ValueError(f"an allreduce of several tensors from each rank takes one of {list(_FOLDS)}")


def _allowing(original: Any) -> Any:
    """torch's `monitored_barrier` refuses any backend that is not named "gloo"."""

    @functools.wraps(original)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        chosen: Any = dist.group.WORLD if group is None else group
        if not (isinstance(chosen, dist.ProcessGroup) and chosen.name() == NAME):
            return original(group, timeout, wait_all_ranks)
        timeout = datetime.timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        return chosen.monitored_barrier(timeout, wait_all_ranks)  # type: ignore[attr-defined]

    return monitored_barrier

"""What torch does for Gloo, but not for a group that is written in Python.

These are filled when a program makes its first Roundel group. Other groups behave as before.
"""

import datetime
import functools
from typing import Any

import torch
import torch.distributed as dist

from roundel._distributed import NAME

_C10D: Any = torch._C._distributed_c10d
_LIBRARY = torch.library.Library("_c10d_functional", "IMPL")  # its kernels last as long as it does


@functools.cache
def device_types() -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]


@functools.cache
def fill() -> None:
    dist.Backend.backend_capability[NAME] = device_types()  # or a ShardedTensor would look for a GPU
    for key in device_types():
        _LIBRARY.impl("all_gather_into_tensor_out", _all_gather_out, key.upper())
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

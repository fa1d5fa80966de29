"""The adapter for torch."""

from typing import Any

import torch

from roundel import _core
from roundel._comm.calls import Adapter, Call, HostTransfer, Outcome, Transfer, run
from roundel.torch._autograd import run_recorded
from roundel.torch._gpu.transfer import GpuTransfer

_CODES = {getattr(torch, name): code for code, name in enumerate(_core.DTYPE_NAMES)}
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def require_supported(tensor: torch.Tensor) -> None:
    if tensor.dtype not in _CODES:
        raise ValueError(f"collectives do not support the dtype {tensor.dtype}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError(
            f"collectives take dense tensors, not {tensor.layout}; see sparse_allreduce_async for sparse ones"
        )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Such a tensor, like the result of a tensor-parallel layer, may have no memory of its own."""
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


def unwrapped(wrapper: torch.Tensor) -> torch.Tensor:
    """Return a plain copy of its values."""
    values = torch.empty(wrapper.shape, dtype=wrapper.dtype, device=wrapper.device)
    try:
        values.copy_(wrapper.detach())
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"a collective cannot read a {type(wrapper).__name__}; pass the plain tensor that it holds"
        ) from error
    if is_wrapper(values):
        raise ValueError(f"a collective cannot be traced with a {type(values).__name__}")
    return values


class _TorchAdapter(Adapter):
    def plain(self, tensor: torch.Tensor) -> torch.Tensor:
        require_supported(tensor)
        if is_wrapper(tensor):
            return unwrapped(tensor)
        if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided:
            require_supported(tensor)
        if tensor.is_contiguous():
            return torch.empty_like(tensor)  # a keyword would add a third to the time
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)

    def describe(self, plain: torch.Tensor) -> tuple[int, int, torch.Size]:
        return plain.data_ptr(), _CODES[plain.dtype], plain.shape

    def from_bytes(self, data: memoryview, like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if not data.nbytes:
            return torch.empty(shape, dtype=like.dtype, device="cpu")
        # Unlike view(), this gives a tensor that autograd lets the caller change in place.
        return torch.frombuffer(data, dtype=like.dtype).resize_(shape)

    def assign(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if 0 in target.stride():  # an expanded tensor has one element for a whole dimension
            first = tuple(slice(None if stride else 1) for stride in target.stride())
            target, source = target[first], source[first]
        target.detach().copy_(source)

    def int32_vector(self, values: list[int], beside: Any) -> torch.Tensor:
        return torch.tensor(
            values, dtype=torch.int32, device=beside.device if torch.is_tensor(beside) else "cpu"
        )

    def transfer(self, call: Call, native: _core.ProcessSet) -> Transfer:
        if all(tensor.is_cpu for tensor in call.tensors):
            return HostTransfer(self, call)
        return GpuTransfer(self, call, native)

    def run_differentiably(self, call: Call) -> Outcome:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors):
            return run_recorded(call)
        return run(call)


ADAPTER = _TorchAdapter()

_core.register_tensor_type(torch.Tensor)
_core.register_tensor_type(torch.nn.Parameter)

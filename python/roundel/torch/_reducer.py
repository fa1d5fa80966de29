"""Reducing the gradients of a list of parameters, on the calling thread.

A vector of flags travels with the gradients, in the same collective, and says which of them any rank has.
Only a rank that lacks one needs to read it.
"""

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from roundel._comm.calls import Call, Kind, run
from roundel._comm.compression import Compressor, NoneCompressor
from roundel._comm.ops import Max, Min, Product
from roundel._comm.process_sets import native_of
from roundel._errors import HorovodInternalError
from roundel.torch._compiling import uncompiled
from roundel.torch._devices import by_device
from roundel.torch._sparse import sparse_allreduce_async

Parameters = Sequence[torch.Tensor]

# The flags for a missing gradient and for one that is there. The first survives the op only if all have it.
_FLAGS = {Min: (0, -1), Product: (1, 0)}
_USUAL_FLAGS = (0, 1)


class Packed(NamedTuple):
    """The gradients of parameters on one device, ready to travel."""

    params: Parameters
    dense: Parameters  # those of them whose gradients are in `tensors`
    tensors: list[torch.Tensor]  # the flags come after the gradients
    contexts: list[Any]  # for decompression


class Reducer:
    def __init__(self, call: Call, compression: Compressor, sparse_as_dense: bool) -> None:
        self.call = call  # an allreduce in place, lacking only its tensors
        self._compression = compression
        self._sparse_as_dense = sparse_as_dense
        self._sparse_dims: dict[torch.Tensor, int] = {}  # of the parameters whose gradients are sparse
        self._missing, self._present = _FLAGS.get(call.op, _USUAL_FLAGS)
        self._full_flags = functools.cache(functools.partial(_full_flags, self._present))

    @uncompiled
    def reduce(self, params: Parameters, divided: int = 0) -> None:
        """Leave the reduced gradient in each `.grad`. A missing one counts as zeros, unless all lack it.

        Of the first `divided` gradients, only this rank's share need be right.
        """
        try:
            self._reduce(params, divided)
        except HorovodInternalError as error:
            # A rank that has never used an embedding does not know that its gradient is sparse.
            if not (error._disagreement and self._share_sparsity(params)):
                raise
            self._reduce(params, divided)

    def is_sparse(self, param: torch.Tensor) -> bool:
        if param.grad is not None and param.grad.is_sparse:
            self._sparse_dims.setdefault(param, param.grad.sparse_dim() or 1)
        return param in self._sparse_dims

    def pack(self, params: Parameters) -> Packed:
        dense = [param for param in params if self._sparse_as_dense or param not in self._sparse_dims]
        pairs = [self._compression.compress(_dense_gradient(param)) for param in dense]
        tensors = [tensor for tensor, _ in pairs]
        full, _ = self._full_flags(len(params), tensors[0].dtype if tensors else None, params[0].device)
        values = [self._missing if param.grad is None else self._present for param in params]
        flags = full.new_tensor(values) if self._missing in values else full.clone()
        return Packed(params, dense, [*tensors, flags], [context for _, context in pairs])

    def unpack(self, packed: Packed, reduced: Sequence[torch.Tensor]) -> set[torch.Tensor]:
        """Write the reduction of the packed's tensors. Return the parameters that no rank has used."""
        unused = set()
        if any(param.grad is None for param in packed.params):
            flags = zip(packed.params, reduced[len(packed.dense)].tolist(), strict=True)
            unused = {param for param, flag in flags if flag == self._missing}
        with torch.no_grad():
            for param, tensor, context in zip(packed.dense, reduced, packed.contexts, strict=False):
                if param in unused:
                    continue
                values = self._compression.decompress(tensor, context)
                if param in self._sparse_dims:
                    param.grad = values.to_sparse(self._sparse_dims[param])
                elif param.grad is None:  # fused optimizers need the parameter's memory layout
                    fits = values.stride() == param.stride()
                    param.grad = values if fits else _dense_gradient(param).copy_(values)
                elif values is not param.grad:
                    param.grad.copy_(values)
        return unused

    def _reduce(self, params: Parameters, divided: int) -> None:
        call = self.call
        if self._compression is NoneCompressor and not self._sparse_dims:
            call = call._replace(divided=divided) if divided else call
            grads = [param.grad for param in params]
            if grads and grads[0] is not None:
                flags, unread = self._full_flags(len(grads), grads[0].dtype)
                native = native_of(self.call.process_set)
                if native.run(call, [*grads, flags], [*grads, unread], None) is not None:
                    return
        with torch.no_grad():
            sparse = [i for i, param in enumerate(params) if self.is_sparse(param)]
            # This shape says which gradients are sparse, so ranks that differ disagree.
            shapes = [(0, zlib.crc32(repr(sparse).encode()))] if sparse else []
            unused: set[torch.Tensor] = set()
            for group in by_device(params):
                packed = self.pack(group)
                marker = [torch.empty(shape, device=group[0].device) for shape in shapes]
                run((self.call if sparse else call)._replace(tensors=packed.tensors + marker))
                unused |= self.unpack(packed, packed.tensors)
            for i in sparse if not self._sparse_as_dense else ():
                if params[i] not in unused:
                    self._gather_sparse(params[i])

    def _gather_sparse(self, param: torch.Tensor) -> None:
        grad, dims = param.grad, self._sparse_dims[param]
        if grad is None:
            indices = param.new_empty(dims, 0, dtype=torch.int64)
            values = param.new_empty(0, *param.shape[dims:])
            grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
        elif not grad.is_sparse:
            grad = grad.to_sparse(dims)
        param.grad = sparse_allreduce_async(grad, self.call.name, self.call.op, self.call.process_set)()

    def _share_sparsity(self, params: Parameters) -> bool:
        """Return whether the ranks differed on which gradients are sparse. They no longer do."""
        mine = torch.tensor([self._sparse_dims.get(param, 0) for param in params], device="cpu")
        both = torch.stack([mine, -mine])
        try:
            run(Call(Kind.ALLREDUCE, [both], self.call.name, self.call.process_set, in_place=True, op=Max))
        except HorovodInternalError:
            return False
        self._sparse_dims |= {
            param: dims for param, dims in zip(params, both[0].tolist(), strict=True) if dims
        }
        return not torch.equal(both[0], -both[1])


def _full_flags(
    present: int, count: int, like: torch.dtype | None, device: torch.device | str = "cpu"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the flags of a rank that has every gradient, and room for their reduction.

    In the dtype of the gradients, they share a message with the small ones.
    """
    dtype = like if like is not None and like.is_floating_point else torch.float32
    flags = torch.full((count,), present, dtype=dtype, device=device)
    return flags, torch.empty_like(flags)


def _dense_gradient(param: torch.Tensor) -> torch.Tensor:
    grad = param.grad
    if grad is None:
        return torch.zeros_like(param, dtype=param.grad_dtype)
    return grad.to_dense() if grad.is_sparse else grad

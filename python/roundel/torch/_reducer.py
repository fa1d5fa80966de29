"""Reducing the gradients of a list of parameters, on the calling thread."""

import zlib
from collections.abc import Sequence

import torch

from roundel._errors import HorovodInternalError
from roundel._runtime.calls import Call, Kind, run
from roundel._runtime.compression import Compressor, NoneCompressor
from roundel._runtime.ops import Max
from roundel._runtime.process_sets import native_of
from roundel.torch._devices import by_device
from roundel.torch._sparse import sparse_allreduce_async

Parameters = Sequence[torch.Tensor]


class Reducer:
    def __init__(self, call: Call, compression: Compressor, sparse_as_dense: bool) -> None:
        self.call = call  # an allreduce in place, lacking only its tensors
        self.compression = compression
        self._sparse_as_dense = sparse_as_dense
        self._sparse_dims: dict[torch.Tensor, int] = {}  # of the parameters whose gradients are sparse

    def reduce(self, params: Parameters) -> None:
        """Leave the reduced gradient in each `.grad`. A missing one counts as zeros."""
        try:
            self._reduce(params)
        except HorovodInternalError as error:
            # A rank that has never used an embedding does not know that its gradient is sparse.
            if not (error._disagreement and self._share_sparsity(params)):
                raise
            self._reduce(params)

    def is_sparse(self, param: torch.Tensor) -> bool:
        if param.grad is not None and param.grad.is_sparse:
            self._sparse_dims.setdefault(param, param.grad.sparse_dim() or 1)
        return param in self._sparse_dims

    def _reduce(self, params: Parameters) -> None:
        if self.compression is NoneCompressor and not self._sparse_dims:
            grads = [param.grad for param in params]
            if native_of(self.call.process_set).run(self.call, grads, grads, None) is not None:
                return
        with torch.no_grad():
            sparse = [i for i, param in enumerate(params) if self.is_sparse(param)]
            marker = zlib.crc32(repr(sparse).encode()) if sparse else None
            for group in by_device(params):
                self._reduce_dense(
                    [each for each in group if self._sparse_as_dense or each not in self._sparse_dims],
                    marker,
                    group[0].device,
                )
            for i in sparse if not self._sparse_as_dense else ():
                self._gather_sparse(params[i])

    def _reduce_dense(self, params: Parameters, marker: int | None, device: torch.device) -> None:
        grads = [dense_gradient(param) for param in params]
        pairs = [self.compression.compress(grad) for grad in grads]
        tensors = [tensor for tensor, _ in pairs]
        if marker is not None:  # this shape says which gradients are sparse, so ranks that differ disagree
            tensors.append(torch.empty(0, marker, device=device))
        run(self.call._replace(tensors=tensors))
        for param, grad, pair in zip(params, grads, pairs, strict=True):
            reduced = self.compression.decompress(*pair)
            if param in self._sparse_dims:
                param.grad = reduced.to_sparse(self._sparse_dims[param])
            elif reduced is not grad:
                grad.copy_(reduced)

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


def dense_gradient(param: torch.Tensor) -> torch.Tensor:
    if param.grad is None:
        param.grad = torch.zeros_like(param)
    return param.grad.to_dense() if param.grad.is_sparse else param.grad

"""Reducing sparse tensors, by gathering every rank's entries."""

import functools
from collections.abc import Callable

import torch

from roundel._comm.calls import Call, Kind, Submitted
from roundel._comm.ops import Adasum, Average, Max, Min, Product, Sum, choose_op
from roundel._comm.process_sets import ProcessSet, global_process_set, native_of
from roundel.torch._compiling import uncompiled

_FOLDS: dict[int, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    Average: torch.add,
    Min: torch.minimum,
    Max: torch.maximum,
    Product: torch.mul,
}


@uncompiled
def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Start reducing a COO tensor. Calling the result waits, and gives what the dense reduction would.

    It is sparse, and may be uncoalesced. An entry that a rank lacks is a zero.
    """
    if tensor.layout is not torch.sparse_coo:
        raise ValueError(f"sparse_allreduce_async takes a sparse COO tensor, not {tensor.layout}")
    if op == Adasum:
        raise ValueError("sparse_allreduce_async does not take op=Adasum; reduce tensor.to_dense() instead")
    op = choose_op(op, None, process_set)
    if op in (Min, Max) and tensor.is_complex():
        raise ValueError(f"Min and Max are not defined for {tensor.dtype}")
    size = len(native_of(process_set).ranks)
    shape = tensor.shape
    adds_up = op == Sum or (op == Average and (tensor.is_floating_point() or tensor.is_complex()))
    tensor = tensor.detach() if adds_up else tensor.detach().coalesce()
    # The third tensor holds nothing. Ranks must agree on its shape, and one that has joined has no row of it.
    parts = [tensor._indices().T, tensor._values(), tensor._indices().new_empty(1, 0, *shape)]
    submitted = Submitted(Call(Kind.ALLGATHER, parts, name and f"{name}.sparse", process_set, op=op))

    @uncompiled
    def result() -> torch.Tensor:
        if not done:
            (indices, values, _), rows = submitted.wait()
            if not adds_up:
                counts = [count for count, there in zip(rows[:size], rows[-size:], strict=True) if there]
                indices, values = _fold(indices, values, counts, op, size)
            elif op == Average:
                values = values / size
            done.append(torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=False))
        return done[0]

    done: list[torch.Tensor] = []
    return result


def _fold(
    indices: torch.Tensor, values: torch.Tensor, counts: list[int], op: int, size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Combine the members' entries, `counts` of them each, over the places where any member has one."""
    if not indices.numel():  # no entries, or no sparse dimension and so one place
        places, where = indices[:1], indices.new_zeros(len(indices))
    else:
        places, where = indices.unique(dim=0, return_inverse=True)
    wide = torch.int64 if op == Average else values.dtype
    if values.is_floating_point():
        wide = torch.promote_types(wide, torch.float32)

    def spread(rows: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(places), *values.shape[1:], dtype=wide).index_put_((rows,), part.to(wide))

    total = functools.reduce(_FOLDS[op], map(spread, where.split(counts), values.split(counts)))
    return places, (total.div(size, rounding_mode="trunc") if op == Average else total).to(values.dtype)

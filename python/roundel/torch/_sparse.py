"""Reducing sparse tensors, by gathering every rank's entries."""

import functools
from collections.abc import Callable

import torch

from roundel._runtime.calls import Call, Kind, Submitted
from roundel._runtime.ops import Average
from roundel._runtime.process_sets import ProcessSet, global_process_set, native_of


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Start gathering a COO tensor's entries. Calling the result waits, and gives an uncoalesced tensor.

    Its values are divided by the number of members for Average; any other op acts as Sum.
    """
    if tensor.layout is not torch.sparse_coo:
        raise ValueError(f"sparse_allreduce_async takes a sparse COO tensor, not {tensor.layout}")
    size = len(native_of(process_set).ranks)
    shape = tensor.shape
    tensor = tensor.detach()
    # The third tensor has no rows. It makes ranks that disagree on the shape fail.
    parts = [tensor._indices().T, tensor._values(), tensor._indices().new_empty(0, *shape)]
    submitted = Submitted(Call(Kind.ALLGATHER, parts, name and f"{name}.sparse", process_set))

    @functools.cache
    def result() -> torch.Tensor:
        indices, values, _ = submitted.wait().tensors
        if op == Average:
            whole = not (values.is_floating_point() or values.is_complex())
            values = values.div(size, rounding_mode="trunc" if whole else None)
        return torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=False)

    return result

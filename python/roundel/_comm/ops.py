"""The reductions."""

import warnings

from roundel._comm.process_sets import ProcessSet

Average = 0
"""The `op` that gives the mean."""
Sum = 1
"""The `op` that gives the sum."""
Adasum = 2
"""The `op` that sums orthogonal tensors and averages parallel ones. It needs a power of two of ranks."""
Min = 3
"""The `op` that gives each element's least value."""
Max = 4
"""The `op` that gives each element's greatest value."""
Product = 5
"""The `op` that gives the product."""


def choose_op(op: int | None, average: bool | None, process_set: ProcessSet) -> int:
    """Settle a public function's `op` and its older spelling, `average`."""
    if average is not None:
        if op is not None:
            raise ValueError("give either op or average, not both; op replaces average")
        warnings.warn("average is deprecated: use op=Average or op=Sum", DeprecationWarning, stacklevel=3)
        return Average if average else Sum
    if op is None:
        return Average
    if op not in range(Product + 1):
        raise ValueError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    if op == Adasum and process_set.process_set_id != 0:
        raise NotImplementedError("Adasum works only on the global process set")
    if op == Adasum and len(process_set.ranks).bit_count() > 1:
        raise NotImplementedError(f"Adasum needs a power of two of ranks, not {len(process_set.ranks)}")
    return int(op)

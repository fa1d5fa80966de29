"""The reductions."""

import warnings

from roundel._runtime.process_sets import ProcessSet

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5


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

"""The core's scaling and reductions, in torch, so that a GPU tensor gets what a CPU tensor would."""

import torch

from roundel._comm import ops

HALVES = (torch.float16, torch.bfloat16)


def scale_into(out: torch.Tensor, values: torch.Tensor, factor: float, divisor: int = 1) -> None:
    """Write `values * factor / divisor`. Whole numbers, which have no divisor, are truncated and saturate."""
    if factor == 1 and divisor == 1:
        if out.data_ptr() != values.data_ptr():
            out.copy_(values)
    elif values.dtype is torch.bool:
        out.copy_(values) if abs(factor) >= 1 else out.zero_()
    elif values.is_complex():
        torch.mul(torch.view_as_real(values), factor / divisor, out=torch.view_as_real(out))
    elif values.is_floating_point():
        torch.mul(values, factor / divisor, out=out)
    else:
        limits = torch.iinfo(values.dtype)
        exact = values.double() * factor
        high, inside = exact >= float(limits.max), exact > float(limits.min)
        out.copy_(exact.masked_fill_(high | ~inside, 0))
        out.masked_fill_(high, limits.max).masked_fill_(~inside, limits.min)


def fold(rows: torch.Tensor, op: int) -> torch.Tensor:
    """Reduce floats over the first dimension, half types in float32. Min and Max pass a NaN on."""
    if op in (ops.Min, ops.Max):
        return rows.amin(0) if op == ops.Min else rows.amax(0)
    wide = torch.promote_types(rows.dtype, torch.float32)
    return rows.prod(0, dtype=wide) if op == ops.Product else rows.sum(0, dtype=wide)

"""Finding the rows of a batch that have made its loss infinite or NaN."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Rows = Mapping[str, Any]
LossOf = Callable[[dict[str, Any]], float]  # of a batch of one row, with the weights that the step began with

_SHOWN = 3


def describe(batch: Rows, rows: int, loss_of: LossOf | None) -> str:
    """Say which rows are to blame, with their values as the model gets them."""
    batch = batch if isinstance(batch, Mapping) else {}
    by_row = {
        name: values for name, values in batch.items() if hasattr(values, "__len__") and _has(values, rows)
    }
    arrays = {name: _as_array(values) for name, values in by_row.items()}
    if not arrays:
        return "its rows cannot be told apart"
    numbers = [each.reshape(rows, -1) for each in arrays.values() if each.dtype.kind == "f" and each.size]
    largest = np.max([np.zeros(rows), *(np.abs(each).max(axis=1) for each in numbers)], axis=0)
    blamed, verdict = np.flatnonzero(~np.isfinite(largest)).tolist(), "are not finite"
    if not blamed and loss_of is not None:
        with contextlib.suppress(Exception):  # the model may need more than one row
            alone = (
                {**batch, **{name: each[i : i + 1] for name, each in by_row.items()}} for i in range(rows)
            )
            blamed = [i for i, row in enumerate(alone) if not math.isfinite(loss_of(row))]
        verdict = "give such a loss by themselves"
    if 1 < len(blamed) == rows and np.isfinite(largest).all():
        return "every row of its batch gives such a loss, so the weights may have grown too large"
    said = f"{len(blamed)} of its batch's {rows} rows {verdict}"
    if not blamed:
        blamed, said = [int(largest.argmax())], "all its batch's values are finite, and the largest is in"
    shown = (", ".join(f"{name}={_text(each[i])}" for name, each in arrays.items()) for i in blamed[:_SHOWN])
    return f"{said}: " + " and ".join(f"({each})" for each in shown)


def _has(values: Any, rows: int) -> bool:
    return getattr(values, "ndim", 1) > 0 and len(values) == rows and not isinstance(values, Mapping | str)


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu().to_dense()
        return np.asarray(
            values.float() if values.is_floating_point() and values.element_size() < 4 else values
        )
    return values if isinstance(values, np.ndarray) else np.fromiter(values, object, len(values))


def _text(value: Any) -> str:
    if not isinstance(value, np.ndarray | np.generic):
        return repr(value)[:80]
    flat = value.ravel()
    text = np.array2string(flat, 1000, separator=", ", threshold=24, formatter={"all": str})
    return text if flat.size != 1 else str(flat[0])

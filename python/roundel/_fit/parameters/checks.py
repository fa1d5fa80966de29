"""Checks of parameter values. Each returns the value in its plain form, or raises naming the parameter."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Number, Real
from typing import Any

import numpy as np


def whole(name: str, value: Any, minimum: int | None = 1) -> int:
    """Check an integer."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
    return int(value)


def optional_whole(name: str, value: Any) -> int | None:
    """Check a positive integer, or None."""
    return None if value is None else whole(name, value)


def workers(num_proc: Any, virtual_workers: Any) -> tuple[int | None, bool]:
    """Check these two parameters. Return the second with its default, and whether the fit is elastic."""
    count = optional_whole("virtual_workers", virtual_workers)
    if is_elastic := isinstance(num_proc, list | tuple):
        if len(num_proc) != 2 or whole("num_proc[0]", num_proc[0]) > whole("num_proc[1]", num_proc[1]):
            raise ValueError(
                f"num_proc must be a number, or the least and the most as a pair, not {num_proc!r}"
            )
        count = count or int(num_proc[1])
    most = num_proc[1] if is_elastic else optional_whole("num_proc", num_proc)
    if count and most and most > count:
        raise ValueError(
            f"virtual_workers is {count}, so num_proc cannot be {num_proc!r}: each process needs one"
        )
    return count, is_elastic


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    """Check one of some words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def function(name: str, value: Any) -> Callable[..., Any] | None:
    """Check a function, or None."""
    if value is not None and not callable(value):
        raise ValueError(f"{name} must be a function, not {value!r}")
    return value  # type: ignore[no-any-return]


def function_list(name: str, value: Any) -> list[Callable[..., Any]]:
    """Check a function, or a list of any number."""
    given = list(value) if isinstance(value, list | tuple) else [value]
    if not all(map(callable, given)):
        raise ValueError(f"{name} must be a function or a list of functions, not {value!r}")
    return given


def names(name: str, value: Any) -> list[str]:
    """Check a required list of column names. pandas also numbers its columns."""
    given = value if isinstance(value, list | tuple) else []
    if not given or not all(
        isinstance(item, str | Integral) and not isinstance(item, bool) for item in given
    ):
        raise ValueError(f"{name} must be a list of one or more column names, as strings, not {value!r}")
    return [str(item) for item in given]


def one_each(name: str, value: Any, columns: Sequence[str]) -> list[Any]:
    """Check a list that has an entry for each of `columns`."""
    if not isinstance(value, list | tuple) or len(value) != len(columns):
        raise ValueError(
            f"{name} must be a list with one entry for each of the {len(columns)} columns "
            f"{list(columns)}, not {value!r}"
        )
    return list(value)


def some_of(name: str, value: Any, columns: Sequence[str]) -> list[Any]:
    """Check None, a list with an entry for each of `columns`, or a dict for some. Return one for each."""
    if not isinstance(value, Mapping | None):
        return one_each(name, value, columns)
    if unknown := [key for key in value or () if key not in columns]:
        raise ValueError(f"{name} has {unknown[0]!r}, which is not one of {list(columns)}")
    return [(value or {}).get(column) for column in columns]


def positive(name: str, value: Any, may_be_zero: bool = False) -> float | None:
    """Check a finite number above zero, or None."""
    if value is None:
        return None
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not (0 < float(value) < math.inf or (may_be_zero and value == 0)):
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def functions(name: str, value: Any, labels: Sequence[str]) -> list[Callable[..., Any]]:
    """Check one function for all labels, or one for each. Return one for each."""
    given = function_list(name, value)
    return given * len(labels) if len(given) == 1 else one_each(name, given, labels)


def shape(name: str, value: Any) -> tuple[int, ...]:
    """Check a shape, and return it with -1 first for the batch. One without -1 is the shape of a row."""
    if isinstance(value, list | tuple) and all(isinstance(size, Integral) for size in value):
        row = [int(size) for size in (value[1:] if value and value[0] == -1 else value)]
        if all(size > 0 for size in row):
            return (-1, *row)
    raise ValueError(f"{name} must be a shape such as [-1, 28, 28], with -1 for the batch, not {value!r}")


def dtype(name: str, value: Any) -> str:
    """Check a numeric dtype given as text or as NumPy's or torch's object, and return NumPy's name for it."""
    wrong = ValueError(f"{name} must be a numeric dtype such as 'float32' or 'int64', not {value!r}")
    try:
        found = np.dtype(value if isinstance(value, type) else str(value).removeprefix("torch."))
    except TypeError:
        raise wrong from None
    if found.kind not in "biuf":
        raise wrong
    return str(found.name)


def is_frame(value: Any) -> bool:
    """Return whether `validation` is a second frame. A string is a column's name, and not a path."""
    return not isinstance(value, str | bytes | Number | None) and not isinstance(value, np.generic)


def validation(value: Any) -> str | float | None:
    """Check a column name or a fraction. A fraction of zero means no validation."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ValueError(
            f"validation must be a column name, as a string, a fraction in [0, 1) or a frame, not {value!r}"
        )
    return float(value) or None

"""Checks of the arguments that every engine takes."""

import math
import numbers
import os
from collections.abc import Iterable

NO_ELASTIC = "elastic training is not built yet; give a fixed number of processes instead"


def check_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def resolve_timeout(name: str, value: float | None, variable: str, default: float) -> float:
    """Return the argument `name` in seconds, or else the environment's `variable`, or else the default."""
    given = os.environ.get(variable) or default if value is None else value
    try:
        seconds = float(given)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        source = variable if value is None else name
        raise ValueError(f"{source} must be a positive number of seconds, not {given!r}")
    return seconds


def interface_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Accept a comma-separated list or any collection of names."""
    listed = names.split(",") if isinstance(names, str) else names or ()
    return tuple(name.strip() for name in listed if name.strip())


def refuse_elastic(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name}: {NO_ELASTIC}")


def check_one_controller(use_gloo: bool | None, use_mpi: bool | None) -> None:
    if use_gloo and use_mpi:
        raise ValueError("use_gloo and use_mpi exclude each other (and neither has any effect)")

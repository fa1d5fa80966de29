"""Checks of the arguments that every engine takes."""

import math
import numbers
from collections.abc import Iterable, Mapping

from roundel._comm.settings import LONGEST_WAIT


def check_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def check_positive(name: str, value: object, what: str = "number") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive {what}, not {value!r}")
    return float(value)


def check_timeout(value: object) -> float:
    return min(check_positive("start_timeout", value, "number of seconds"), LONGEST_WAIT)


def interface_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Accept a comma-separated list or any collection of names."""
    listed = names.split(",") if isinstance(names, str) else names or ()
    return tuple(name.strip() for name in listed if name.strip())


def check_one_controller(use_gloo: bool | None, use_mpi: bool | None) -> None:
    if use_gloo and use_mpi:
        raise ValueError("use_gloo and use_mpi exclude each other (and neither has any effect)")


def check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env must map strings to strings, but its {name!r} is {type(value).__name__}")
    return dict(env or {})

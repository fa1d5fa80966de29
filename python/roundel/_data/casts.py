"""Element types, and which conversions between them lose nothing that matters."""

import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from roundel._core.data import DTYPES
from roundel._data.profile import Profile, significant_bits

# The significant bits and the largest value of each float type.
_FLOATS = {
    "float16": (11, 65504.0),
    "bfloat16": (8, 255 * 2.0**120),
    "float32": (24, float(np.finfo(np.float32).max)),
    "float64": (53, float(np.finfo(np.float64).max)),
}


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or torch dtype, or of anything that NumPy takes for one."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = ""
    if name not in DTYPES:
        raise ValueError(f"dtypes has {dtype!r}, which is not one of {', '.join(DTYPES)}")
    return name


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def common_dtype(names: Iterable[str]) -> str:
    return np.result_type(*set(names)).name


def check_cast(what: str, profile: Profile, dtype: str, hint: str | None = None) -> None:
    """Floats may be rounded. Nothing else may change: no overflow, no lost fraction, no rounded integer."""
    extreme = max(profile.lowest, profile.highest, key=abs)
    if dtype in _FLOATS:
        bits, largest = _FLOATS[dtype]
        if profile.magnitude > largest:
            raise ValueError(
                f"{what} has a value of size {profile.magnitude:g}, which is too large for {dtype}"
            )
        if significant_bits(profile.hardest) <= bits and abs(extreme) <= largest:
            return
        value = profile.hardest if abs(extreme) <= largest else extreme
        hint = hint or "choose a wider type in dtypes"
        raise ValueError(f"{what} has the integer {value}, which {dtype} cannot hold exactly; {hint}")
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if profile.fraction is not None:
        raise ValueError(f"{what} has the value {profile.fraction:g}, which {dtype} cannot hold")
    if profile.lowest < low or profile.highest > high:
        value = profile.lowest if profile.lowest < low else profile.highest
        raise ValueError(f"{what} has the value {value}, which {dtype} cannot hold")


def scalar_for(what: str, value: Any, dtype: str) -> float:
    """A user's number, checked to fit `dtype`."""
    if not isinstance(value, Real | np.bool_):
        raise ValueError(f"{what} must be a number, not {value!r}")
    try:
        number: float = int(value) if isinstance(value, np.bool_) else operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = float(value)
    check_cast(what, Profile.of_number(number), dtype)
    return float(number) if dtype in _FLOATS else int(number)

"""Keras variables as NumPy arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray


def to_array(tensor: Any) -> NDArray[Any]:
    """Return a copy. bfloat16 and its like become float32, which holds them exactly and NumPy can store."""
    array = np.array(keras.ops.convert_to_numpy(tensor))
    return array.astype(np.float32) if array.dtype.kind == "V" or "float8" in array.dtype.name else array


def values_of(variables: Iterable[Any]) -> list[NDArray[Any]]:
    return [to_array(variable) for variable in variables]


def shapes_match(variables: Sequence[Any], values: Sequence[NDArray[Any]]) -> bool:
    return [tuple(variable.shape) for variable in variables] == [value.shape for value in values]


def assign(variables: Sequence[Any], values: Sequence[NDArray[Any]], owner: str = "model") -> None:
    """Set variables to stored values, or raise saying where the two differ."""
    if len(variables) != len(values):
        raise ValueError(f"its {owner} has {len(values)} variables, not {len(variables)}")
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) != value.shape:
            raise ValueError(
                f"its {owner} has shape {list(value.shape)} for {variable.path}, not {list(variable.shape)}"
            )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)

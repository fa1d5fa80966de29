"""The adapter for NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel import _core
from roundel._comm.calls import Adapter, Call, Transfer

_BFLOAT16 = _core.DTYPE_NAMES.index("bfloat16")


class _NumPyAdapter(Adapter):
    def plain(self, tensor: Any) -> NDArray[Any]:
        dtype = tensor.dtype
        if dtype.name not in _core.DTYPE_NAMES:
            raise ValueError(f"collectives do not support the dtype {dtype}")
        return np.asarray(tensor, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")

    def empty_like(self, tensor: Any) -> NDArray[Any]:
        return np.empty(tensor.shape, tensor.dtype)

    def describe(self, plain: Any) -> Any:
        """The bfloat16 of `ml_dtypes` is unknown to the buffer protocol."""
        return (plain.ctypes.data, _BFLOAT16, plain.shape) if plain.dtype.kind == "V" else plain

    def from_bytes(self, data: memoryview, like: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.ndarray(shape, like.dtype, data)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def int32_vector(self, values: list[int], beside: Any) -> NDArray[np.int32]:
        return np.array(values, np.int32)

    def transfer(self, call: Call, native: _core.ProcessSet) -> Transfer:
        if call.in_place and not all(
            isinstance(each, np.ndarray) and each.flags.writeable for each in call.tensors
        ):
            raise ValueError("an in-place collective needs a writable array")
        return super().transfer(call, native)


ADAPTER = _NumPyAdapter()

_core.register_array_type(
    np.ndarray, tuple(None if name == "bfloat16" else np.dtype(name) for name in _core.DTYPE_NAMES)
)

"""The adapter for NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundel import _core
from roundel._comm.calls import Adapter, Call, Transfer


class _NumPyAdapter(Adapter):
    def plain(self, tensor: Any) -> NDArray[Any]:
        dtype = tensor.dtype
        if dtype.kind not in "biufc" or dtype.name not in _core.DTYPE_NAMES:
            raise ValueError(f"collectives do not support the dtype {dtype}")
        return np.asarray(tensor, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")

    def empty_like(self, tensor: Any) -> NDArray[Any]:
        return np.empty(tensor.shape, tensor.dtype)

    def describe(self, plain: Any) -> Any:
        return plain

    def from_bytes(self, data: memoryview, like: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.ndarray(shape, like.dtype, data)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def int32_vector(self, values: list[int], beside: Any) -> NDArray[np.int32]:
        return np.array(values, np.int32)

    def to_half(self, tensor: Any) -> Any:
        return tensor.astype(np.float16, copy=False) if tensor.dtype.kind == "f" else tensor

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tensor.astype(dtype, copy=False)

    def transfer(self, call: Call, native: _core.ProcessSet) -> Transfer:
        if call.in_place and not all(
            isinstance(each, np.ndarray) and each.flags.writeable for each in call.tensors
        ):
            raise ValueError("an in-place collective needs a writable array")
        return super().transfer(call, native)


ADAPTER = _NumPyAdapter()

"""The array libraries and devices that batches come in. torch is imported only when it is asked for."""

import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._core import data as core
from roundel._data.casts import check_cast
from roundel._data.profile import Profile

ADOPTING = ("jax", "tensorflow")  # their tensors take over the memory of NumPy arrays
_ALIGNMENT = 64  # which they need for that


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError("format='torch' needs PyTorch: install torch, or pass format='numpy'") from error
    return torch


def check_format(format: str, dtypes: list[str]) -> None:
    if format not in ("torch", "numpy", *ADOPTING):
        raise ValueError(f"format must be 'torch', 'numpy', 'jax' or 'tensorflow', not {format!r}")
    if format == "numpy" and "bfloat16" in dtypes:
        raise ValueError("dtypes has bfloat16, which NumPy lacks: use format='torch'")


def array_maker(format: str, pinned: bool = False) -> core.ArrayMaker:
    if format == "numpy":
        return core.ArrayMaker([partial(np.empty, dtype=name) for name in core.DTYPES], None)
    if format in ADOPTING:
        return core.ArrayMaker([partial(_aligned, name) for name in core.DTYPES], None)
    torch = import_torch()
    empty = partial(torch.empty, device="cpu", pin_memory=pinned)
    exchange = None if pinned else torch.Tensor.__dlpack_c_exchange_api__
    return core.ArrayMaker([partial(empty, dtype=getattr(torch, name)) for name in core.DTYPES], exchange)


def _aligned(dtype: str, shape: list[int]) -> Any:
    """The buffer protocol lacks bfloat16, so until it is adopted that is two bytes of no type."""
    kind = np.dtype("V2" if dtype == "bfloat16" else dtype)
    memory = np.empty(math.prod(shape) * kind.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, kind, memory, -memory.__array_interface__["data"][0] % _ALIGNMENT)


class Adopter:
    """Turns the NumPy arrays in a batch into JAX's or TensorFlow's, over the same memory."""

    def __init__(self, format: str) -> None:
        try:
            self._library = importlib.import_module(format)
        except ImportError as error:
            raise ImportError(
                f"format={format!r} needs {format}: install it, or pass format='numpy'"
            ) from error
        self._is_jax = format == "jax"
        self._bfloat16 = importlib.import_module("ml_dtypes").bfloat16
        self._map = self._library.tree.map if self._is_jax else self._library.nest.map_structure

    def held_as(self, dtype: str) -> str:
        """Unless it is told otherwise, JAX has no type of 64 bits."""
        return (
            str(self._library.dtypes.canonicalize_dtype(dtype)) if self._is_jax and "64" in dtype else dtype
        )

    def deliver(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            yield (
                {key: self._adopt(each, key) for key, each in batch.items()}
                if type(batch) is dict
                else self._adopt(batch, "")
            )

    def _adopt(self, value: Any, name: str) -> Any:
        if isinstance(value, dict | list | tuple):
            return self._map(lambda each: self._adopt(each, name), value)
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufV":
            return value
        is_bfloat16 = value.dtype.kind == "V"
        if self._is_jax:
            if (held := self.held_as(value.dtype.name)) != value.dtype.name:
                check_cast(repr(name), Profile.of_array(pa.array(value.ravel())), held, None)
                value = value.astype(held)
            return self._library.device_put(
                value.view(self._bfloat16) if is_bfloat16 else value, may_alias=True
            )
        tf = self._library
        plain = value.view(np.uint16) if is_bfloat16 else value
        is_shareable = plain.flags.carray and plain.size and plain.dtype.kind != "b"
        if is_shareable and plain.__array_interface__["data"][0] % _ALIGNMENT == 0:
            tensor = tf.experimental.dlpack.from_dlpack(plain.__dlpack__())
        else:
            tensor = tf.convert_to_tensor(plain)
        return tf.bitcast(tensor, tf.bfloat16) if is_bfloat16 else tensor


class Destination:
    def __init__(self, device: Any, format: str) -> None:
        if format != "torch":
            raise ValueError(f"device needs format='torch', not {format!r}")
        self._torch = import_torch()
        self._device = self._torch.device(device)
        self.is_gpu: bool = self._device.type == "cuda"
        if self.is_gpu and not self._torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, but torch finds no GPU")

    def deliver(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self.is_gpu:
            return self._copy_ahead(batches)
        return (self._map(lambda tensor: tensor.to(self._device), batch) for batch in batches)

    def _map(self, function: Callable[[Any], Any], value: Any) -> Any:
        """`value` with `function` applied to each tensor in it. A transform can return any structure."""
        if isinstance(value, self._torch.Tensor):
            return function(value)
        if isinstance(value, Mapping):
            return {key: self._map(function, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._map(function, item) for item in value]
            return getattr(value, "_make", type(value))(items)  # A named tuple has _make.
        return value

    def _copy_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Each batch is copied on a stream of its own while the model works on the one before."""
        cuda = self._torch.cuda
        stream = cuda.Stream(self._device)

        def send(tensor: Any) -> Any:
            if tensor.device.type != "cpu":  # A transform made it, on the caller's stream.
                return tensor.to(stream.device)
            with cuda.stream(stream):
                # torch keeps pinned memory from reuse until the copy from it has finished.
                return tensor.pin_memory().to(stream.device, non_blocking=True)

        def hand_over(batch: Any, copied: Any) -> Any:
            current = cuda.current_stream(stream.device)
            current.wait_event(copied)
            # Without this, the copy stream could reuse a freed batch's memory while the model still reads it.
            self._map(lambda tensor: tensor.record_stream(current), batch)
            return batch

        waiting = None
        for batch in batches:
            ready, waiting = waiting, (self._map(send, batch), stream.record_event())
            if ready is not None:
                yield hand_over(*ready)
        if waiting is not None:
            yield hand_over(*waiting)

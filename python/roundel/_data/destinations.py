"""The array libraries and devices that batches come in. torch is imported only when it is asked for."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from roundel._core import data as core


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError("format='torch' needs PyTorch: install torch, or pass format='numpy'") from error
    return torch


def check_format(format: str, dtypes: list[str]) -> None:
    if format not in ("torch", "numpy"):
        raise ValueError(f"format must be 'torch' or 'numpy', not {format!r}")
    if format == "numpy" and "bfloat16" in dtypes:
        raise ValueError("dtypes has bfloat16, which NumPy lacks: use format='torch'")


def array_maker(format: str, pinned: bool = False) -> core.ArrayMaker:
    if format == "numpy":
        return core.ArrayMaker([partial(np.empty, dtype=name) for name in core.DTYPES], None)
    torch = import_torch()
    empty = partial(torch.empty, device="cpu", pin_memory=pinned)
    exchange = None if pinned else torch.Tensor.__dlpack_c_exchange_api__
    return core.ArrayMaker([partial(empty, dtype=getattr(torch, name)) for name in core.DTYPES], exchange)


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

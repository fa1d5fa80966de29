"""The array libraries that batches come in. torch is imported only when it is asked for."""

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

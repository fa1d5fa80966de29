"""Making tensors smaller for a reduction."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

from roundel._comm.calls import Call


class Compressor(Protocol):
    """What the `compression` argument takes."""

    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        """Return the tensor to reduce, and whatever `decompress` will need."""

    def decompress(self, tensor: Any, context: Any, /) -> Any:
        """Return the reduced tensor in its first form."""


class NoneCompressor:
    """Leaves tensors as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Return the tensor, and None."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Return the tensor."""
        return tensor


class FP16Compressor:
    """Sends floating-point tensors as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Return the tensor, as float16 if it is floating-point, and its dtype."""
        return _to_half(tensor, "float16"), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Return the tensor in the dtype `ctx`."""
        return _cast(tensor, ctx)


class BF16Compressor(FP16Compressor):
    """Sends floating-point tensors as bfloat16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Return the tensor, as bfloat16 if it is floating-point, and its dtype."""
        return _to_half(tensor, "bfloat16"), tensor.dtype


class Compression:
    """The built-in compressors."""

    none: Compressor = NoneCompressor
    """Tensors travel as they are."""
    fp16: Compressor = FP16Compressor
    """Floating-point tensors travel as float16."""
    bf16: Compressor = BF16Compressor
    """They travel as bfloat16, which has float32's range and fewer digits. NumPy arrays need `ml_dtypes`."""


# These classes live in a private module, so saved estimators have them by their public names.
BY_PUBLIC_NAME = {f"Compression.{name}": getattr(Compression, name) for name in ("none", "fp16", "bf16")}


def compressed(call: Call, compression: Compressor, run: Callable[[Call], list[Any]]) -> list[Any]:
    """Return what `run` makes of the call, whose tensors travel compressed."""
    if compression is NoneCompressor:
        return run(call)
    pairs = [compression.compress(tensor) for tensor in call.tensors]
    reduced = run(call._replace(tensors=[tensor for tensor, _ in pairs]))
    return [compression.decompress(each, context) for each, (_, context) in zip(reduced, pairs, strict=True)]


def _to_half(tensor: Any, name: str) -> Any:
    dtype = tensor.dtype
    if hasattr(dtype, "is_floating_point"):  # torch's
        return tensor.to(getattr(sys.modules["torch"], name)) if dtype.is_floating_point else tensor
    if hasattr(dtype, "is_floating"):  # TensorFlow's
        return _cast(tensor, name) if dtype.is_floating else tensor
    half = name if name == "float16" else importlib.import_module("ml_dtypes").bfloat16
    return _cast(tensor, half) if dtype.kind == "f" else tensor


def _cast(tensor: Any, dtype: Any) -> Any:
    if hasattr(tensor.dtype, "is_floating"):
        return sys.modules["tensorflow"].cast(tensor, dtype)
    return (
        tensor.to(dtype) if hasattr(tensor.dtype, "is_floating_point") else tensor.astype(dtype, copy=False)
    )


def check_compression(name: str, value: Any) -> Compressor:
    """Return the compressor that the argument `name` asks for. None is `Compression.none`."""
    compression: Compressor = Compression.none if value is None else value
    if not all(callable(getattr(compression, method, None)) for method in ("compress", "decompress")):
        raise ValueError(f"{name} must be such as Compression.fp16, not {value!r}")
    return compression

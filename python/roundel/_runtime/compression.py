"""Making tensors smaller for a reduction."""

from typing import Any, Protocol

from roundel._runtime.calls import adapters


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
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class FP16Compressor:
    """Sends floating-point tensors as float16."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return adapters[type(tensor)].to_half(tensor), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return adapters[type(tensor)].cast(tensor, ctx)


class Compression:
    """The built-in compressors."""

    none: Compressor = NoneCompressor
    fp16: Compressor = FP16Compressor

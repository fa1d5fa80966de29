"""Making tensors smaller for a reduction."""

from typing import Any, Protocol

from roundel._comm.calls import adapters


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
        return adapters[type(tensor)].to_half(tensor), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Return the tensor in the dtype `ctx`."""
        return adapters[type(tensor)].cast(tensor, ctx)


class Compression:
    """The built-in compressors."""

    none: Compressor = NoneCompressor
    """Tensors travel as they are."""
    fp16: Compressor = FP16Compressor
    """Floating-point tensors travel as float16."""


# These classes live in a private module, so saved estimators have them by their public names.
BY_PUBLIC_NAME = {"Compression.none": Compression.none, "Compression.fp16": Compression.fp16}


def check_compression(name: str, value: Any) -> Compressor:
    """Return the compressor that the argument `name` asks for. None is `Compression.none`."""
    compression: Compressor = Compression.none if value is None else value
    if not all(callable(getattr(compression, method, None)) for method in ("compress", "decompress")):
        raise ValueError(f"{name} must be such as Compression.fp16, not {value!r}")
    return compression

"""What the blocking, out-of-place collectives share: autograd and compression."""

from typing import Any

from roundel._comm.calls import Call, Outcome, adapter_of
from roundel._comm.compression import Compressor, NoneCompressor
from roundel._comm.process_sets import native_of


def blocking(call: Call) -> Outcome:
    native_of(call.process_set)
    return adapter_of(call.tensors).run_differentiably(call)


def compressed(call: Call, compression: Compressor) -> list[Any]:
    if compression is NoneCompressor:
        return blocking(call).tensors
    pairs = [compression.compress(tensor) for tensor in call.tensors]
    reduced = blocking(call._replace(tensors=[tensor for tensor, _ in pairs])).tensors
    return [
        compression.decompress(tensor, context) for tensor, (_, context) in zip(reduced, pairs, strict=True)
    ]

"""The torch files of a saved estimator or model. Tensors stay out of the pickle, so they always load."""

import io
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from roundel._comm.compression import BY_PUBLIC_NAME
from roundel._frameworks.torch import container, pickler, pickling

_CODE, _WEIGHTS = "code.pkl", "weights.pt"
_NAMES = {id(value): name for name, value in BY_PUBLIC_NAME.items()}


def freeze(values: Mapping[str, Any], include_optimizer: bool) -> dict[str, bytes]:
    values = {name: value for name, value in values.items() if include_optimizer or name != "optimizer"}
    model = values.get("model")
    dtypes: container.Dtypes = {}
    weights = container.weights_of(model, dtypes, strict=False) if isinstance(model, nn.Module) else {}
    tensors: list[torch.Tensor] = []
    keys: dict[int, int | str] = dict(_NAMES)

    class Pickler(pickler.Pickler):
        def persistent_id(self, obj: Any) -> int | str | None:
            return keys.get(id(obj))

        def reduce_memory(self, block: torch.UntypedStorage) -> pickler.Reduction:
            tensors.append(pickler.flat(block, dtypes.get(pickler.memory_key(block), torch.uint8)))
            keys[id(tensors[-1])] = len(tensors) - 1
            return operator.methodcaller("untyped_storage"), (tensors[-1],)

    code, file = pickling.dumps(values, Pickler), io.BytesIO()
    torch.save({"model": weights, "tensors": tensors}, file)
    return {_CODE: code, _WEIGHTS: file.getvalue()}


def thaw(files: Mapping[str, bytes]) -> dict[str, Any]:
    tensors = torch.load(io.BytesIO(files[_WEIGHTS]), map_location="cpu", weights_only=True)["tensors"]
    return pickling.loads(
        files[_CODE], lambda key: BY_PUBLIC_NAME[key] if isinstance(key, str) else tensors[key]
    )

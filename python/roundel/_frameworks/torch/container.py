"""The checkpoint of a torch model: `torch.save` of tensors and JSON's types, and nothing else."""

import collections
import contextlib
import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from roundel._fit.state import FitState
from roundel._frameworks.torch.pickler import memory_key

Dtypes = dict[Any, torch.dtype]  # that of the first tensor in each block of memory


def weights_of(model: nn.Module, dtypes: Dtypes | None = None, strict: bool = True) -> dict[str, Any]:
    """Return the model's state dict in plain types, sharing its tensors. Lazy ones have no entry yet.

    An entry that has no plain form is an error if `strict`, and is otherwise left out.
    """
    weights, dtypes = model.state_dict(), {} if dtypes is None else dtypes
    found: Any = collections.OrderedDict()
    for name, value in weights.items():
        if not nn.parameter.is_lazy(value):
            with contextlib.nullcontext() if strict else contextlib.suppress(ValueError):
                found[name] = plain(value, f"model.state_dict()[{name!r}]", dtypes)
    found._metadata = plain(getattr(weights, "_metadata", {}), "model.state_dict()._metadata")
    return found  # type: ignore[no-any-return]


def encode(contents: Mapping[str, Any], state: FitState) -> bytes:
    """Return the bytes of a checkpoint."""
    file = io.BytesIO()
    torch.save({"roundel": state.to_json(), **contents}, file)
    return file.getvalue()


def decode(checkpoint: bytes) -> tuple[FitState, dict[str, Any]]:
    """Undo `encode`, or raise saying why that cannot be done."""
    try:
        saved = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError("it is damaged, or holds more than tensors and plain values") from error
    if not isinstance(saved, dict) or "roundel" not in saved:
        raise ValueError("it was not written by Roundel")
    state = FitState.from_json(saved["roundel"])
    if damaged := zipfile.ZipFile(io.BytesIO(checkpoint)).testzip():  # torch does not read its checksums
        raise ValueError(f"it is damaged: the checksum of {damaged} is wrong")
    return state, saved


def plain(value: Any, where: str, dtypes: Dtypes | None = None) -> Any:
    """Return `value` in the types that `weights_only` loads. Learning rates are often NumPy scalars."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor) and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return _plain_tensor(value, dtypes)
    if isinstance(value, Mapping):
        entries = {plain(key, where): plain(item, f"{where}[{key!r}]", dtypes) for key, item in value.items()}
        # MultiStepLR counts its milestones, and calls methods that a dict lacks.
        return collections.Counter(entries) if isinstance(value, collections.Counter) else entries
    if isinstance(value, list | tuple):
        items = [plain(item, where, dtypes) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return value
    raise ValueError(
        f"{where} holds a {type(value).__name__}, but a checkpoint takes only tensors, numbers, text, "
        "and lists and dicts of those"
    )


def _plain_tensor(tensor: torch.Tensor, dtypes: Dtypes | None) -> torch.Tensor:
    """`torch.save` writes a block of memory once, and refuses one that is viewed in two dtypes."""
    with torch._C.DisableTorchFunctionSubclass():
        tensor = tensor.detach().cpu()
    if dtypes is None:
        return tensor
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized
    if is_dense and dtypes.setdefault(memory_key(tensor.untyped_storage()), tensor.dtype) == tensor.dtype:
        return tensor
    return tensor.clone()

"""A fit's checkpoint: Lightning's own, in tensors and plain values, with additions."""

import copy
from collections.abc import Mapping
from typing import Any

from roundel._fit.state import FitState
from roundel._frameworks.torch import container
from roundel._frameworks.torch.codec import Codec

SUFFIX = ".ckpt"
_NEEDED = ("state_dict", "optimizer_states", "lr_schedulers", "loops")
_NOT_RESUMED = "hyper_parameters"  # a fit is given its module


def encode(dumped: Mapping[str, Any], state: FitState, **additions: Any) -> bytes:
    """Return the bytes of a checkpoint, given Lightning's."""
    contents = {"state_dict": plain_weights(dumped["state_dict"])}
    contents |= {key: container.plain(dumped[key], key) for key in _NEEDED if key not in contents}
    if _NOT_RESUMED in dumped:
        contents[_NOT_RESUMED] = divide(dumped[_NOT_RESUMED])[0]
    contents["callbacks"], of_callbacks = divide(dumped.get("callbacks", {}))
    entries, of_hooks = divide({key: value for key, value in dumped.items() if key not in contents})
    objects = {"callbacks": of_callbacks, "entries": of_hooks}
    return container.encode(entries | contents | additions | {"objects": objects}, state)


def decode(checkpoint: bytes) -> tuple[FitState, dict[str, Any]]:
    state, saved = container.decode(checkpoint)
    if not saved.keys() >= set(_NEEDED):
        raise ValueError("it was not written by LightningEstimator")
    return state, saved


def plain_weights(weights: Any) -> Any:
    result = copy.copy(weights)  # keeps the versions that torch attaches
    result.update(container.plain(weights, "state_dict"))
    return result


def divide(entries: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the entries that are plain, and what `revive` needs for the others."""
    plain, objects = {}, {}
    for key, value in entries.items():
        try:
            plain[key] = container.plain(value, key)
        except ValueError:
            try:
                objects[key] = {"value": Codec().dump(value, key)}
            except ValueError as error:  # no reason to end a fit that may never be resumed
                objects[key] = {"refusal": str(error)}
    return plain, objects


def revive(key: str, saved: Mapping[str, Any], live: Any = None) -> Any:
    """Return an entry that was not plain. Any object in it is the one in `live`, with the saved state."""
    if "refusal" in saved:
        raise ValueError(saved["refusal"])
    try:
        return Codec().load(saved["value"], live)
    except ValueError as error:
        raise ValueError(f"its entry {key!r} cannot be restored: {error}") from None

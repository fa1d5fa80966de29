"""The checkpoint of a Keras model: a zip file of JSON and NumPy arrays, with nothing pickled."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from roundel._fit.state import FORMAT, FitState

_POSITION, _INDEX = "roundel.json", "keras.json"
_ARRAY = "$array"  # the only key of the object that stands for an array, whose file it names


def is_storable(value: Any) -> bool:
    """Return whether `encode` can hold `value`, and `decode` gives it back as it was."""
    if type(value) is list:
        return all(map(is_storable, value))
    if type(value) is dict:
        return all(type(key) is str and key != _ARRAY and is_storable(item) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return bool(value.dtype.kind in "biuf")
    return value is None or type(value) in (bool, int, float, str)


def encode(contents: Mapping[str, Any], state: FitState) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:

        def put(value: Any, path: str) -> Any:
            if isinstance(value, np.ndarray):
                with archive.open(f"{path}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, value, allow_pickle=False)
                return {_ARRAY: f"{path}.npy"}
            if isinstance(value, dict):
                return {key: put(item, f"{path}/{i}") for i, (key, item) in enumerate(value.items())}
            if isinstance(value, list):
                return [put(item, f"{path}/{i}") for i, item in enumerate(value)]
            return value.item() if isinstance(value, np.generic) else value

        index = {"format": FORMAT, **{name: put(value, name) for name, value in contents.items()}}
        archive.writestr(_INDEX, json.dumps(index))
        archive.writestr(_POSITION, state.to_json())
    return packed.getvalue()


def decode(checkpoint: bytes) -> tuple[FitState, dict[str, Any]]:
    """Undo `encode`, or raise saying why that cannot be done."""
    try:
        with zipfile.ZipFile(io.BytesIO(checkpoint)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}  # which tests the checksums
    except Exception as error:
        raise ValueError(f"it is damaged, or is not a checkpoint: {error}") from error
    if _POSITION not in files or _INDEX not in files:
        raise ValueError("it was not written by Roundel's KerasEstimator")
    state = FitState.from_json(files[_POSITION].decode())

    def take(item: dict[str, Any]) -> Any:
        return np.load(io.BytesIO(files[item[_ARRAY]]), allow_pickle=False) if _ARRAY in item else item

    return state, json.loads(files[_INDEX], object_hook=take)

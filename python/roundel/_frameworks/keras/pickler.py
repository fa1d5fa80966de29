"""Pickling Keras's objects as calls of its public API, which any backend and later release can repeat."""

from collections.abc import Callable
from typing import IO, Any

import keras

from roundel import _pickling
from roundel._frameworks.keras import arrays, configs

Key = tuple[str, Any]  # stands in a pickle for what the reader has already

_STATEFUL = (keras.optimizers.Optimizer, keras.metrics.Metric)
_CONFIGURED = (
    *(keras.losses.Loss, keras.initializers.Initializer, keras.regularizers.Regularizer),
    *(keras.constraints.Constraint, keras.DTypePolicy),
)


def parts_of(model: Any) -> dict[str, list[Any]]:
    """Return what a pickle refers to by position."""
    return {"layer": model._flatten_layers(), "weight": model.weights, "model": [model]}


def keys_of(model: Any) -> dict[int, Key]:
    return {id(part): (kind, i) for kind, parts in parts_of(model).items() for i, part in enumerate(parts)}


class Pickler(_pickling.Pickler):
    def __init__(self, file: IO[bytes], key_of: Callable[[Any], Key | None]) -> None:
        self.persistent_id = key_of
        super().__init__(file)

    def reducer_override(self, obj: Any) -> Any:
        is_own = configs.is_keras_own(type(obj))
        if isinstance(obj, _STATEFUL) or (is_own and isinstance(obj, _CONFIGURED)):
            with configs.described(obj, {}) as (config, custom_objects):
                # The user's class may have settings that its get_config does not mention.
                settings = None if is_own else _plain_attributes(obj)
                return keras.saving.deserialize_keras_object, (config, custom_objects), settings
        if isinstance(obj, keras.losses.Loss):
            return object.__new__, (type(obj),), vars(obj)
        if isinstance(obj, keras.callbacks.Callback) and getattr(obj, "_model", None) is not None:
            return object.__new__, (type(obj),), vars(obj) | {"_model": None}  # from an earlier model.fit
        if keras.ops.is_tensor(obj):
            dtype = keras.backend.standardize_dtype(obj.dtype)
            return keras.ops.convert_to_tensor, (arrays.to_array(obj), dtype)
        if type(obj).__module__.startswith(("keras.", "tensorflow.")):  # both wrap a layer's containers
            for kind in (list, dict, set, tuple):
                if isinstance(obj, kind):
                    return kind, (kind(obj),)
        return super().reducer_override(obj)


def _plain_attributes(obj: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(obj).items()
        if type(value) in (bool, int, float, str) and not name.startswith("_") and name != "built"
    }

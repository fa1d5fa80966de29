"""A Keras model and the parameters beside it as files: for saving, for the workers, and for private copies.

The model is an ordinary `.keras` file. What is pickled is the user's code, and calls of Keras's public API.
"""

import dataclasses
import io
import tempfile
import types
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from roundel import _pickling
from roundel._comm.compression import BY_PUBLIC_NAME
from roundel._frameworks.keras import arrays, configs, optimizers, pickler, randomness, repairs

_CODE, _MODEL = "code.pkl", "model.keras"
_COMPILED, _PATCHES = "compiled", "patches"


@dataclasses.dataclass
class Opened:
    """New objects, with the model not yet compiled."""

    values: dict[str, Any]  # by parameter
    compiled: dict[str, Any] | None  # the arguments that had reached Keras's own `compile`


@dataclasses.dataclass(frozen=True)
class Frozen:
    files: Mapping[str, bytes]

    def open(self, model: Any = None) -> Opened:
        """`model` is one that has been loaded from these files already."""
        known: dict[str, Any] = {"named": BY_PUBLIC_NAME}

        class Reader(_pickling.Unpickler):
            def persistent_load(self, pid: Any) -> Any:
                return known[pid[0]][pid[1]]

        reader = Reader(io.BytesIO(self.files[_CODE]))
        details = reader.load()
        if details is None:
            return Opened(reader.load(), None)
        model = _load_model(self.files[_MODEL], details) if model is None else model
        known |= pickler.parts_of(model)
        values = reader.load()
        repairs.apply(values.pop(_PATCHES, []))
        compiled = values.pop(_COMPILED)
        for name, optimizer in _optimizers_in(values, compiled).items():
            file = self.files.get(f"{name}.npz")
            state = None if file is None else list(np.load(io.BytesIO(file)).values())
            optimizers.exclude(optimizer, model, details["no_weight_decay"][name])
            optimizers.resume(optimizer, model, details.get("optimized", {}).get(name), state)
        return Opened(values | {"model": model}, compiled)


class Freezer:
    """Takes the weights once, and loads them again to see what Keras's file has lost."""

    def __init__(self, values: Mapping[str, Any], compiled: bool = True, has_state: bool = True) -> None:
        """Without `has_state`, optimizers come back as new."""
        self._has_state = has_state
        self.copy: Any = None  # of the model, for `Frozen.open`
        self._values = dict(values)
        self._files: dict[str, bytes] = {}
        self._details: dict[str, Any] | None = None
        self._keys: dict[int, pickler.Key] = {}
        if isinstance(model := values.get("model"), keras.Model):
            self._values[_COMPILED] = compile_arguments(model) if compiled else None
            with randomness.unrelated():  # so that what a constructor draws shows as a difference
                self._take(self._values.pop("model"), values.get("custom_objects") or {})
            self._keys = pickler.keys_of(model)

    def _take(self, model: Any, custom_objects: Mapping[str, Any]) -> None:
        self._files[_MODEL], custom_objects = _save_model(model, custom_objects)
        used = _optimizers_in(self._values, self._values[_COMPILED])
        self._details = {
            "custom_objects": custom_objects,
            "no_weight_decay": {name: optimizers.exclusions_of(each, model) for name, each in used.items()},
            "optimized": {name: optimizers.places_of(each, model) for name, each in used.items()},
            **repairs.describe(model),
        }
        try:
            self.copy = _load_model(self._files[_MODEL], self._details)
        except ValueError:
            # Without a get_config of its own, a subclassed model is made with its constructor's defaults.
            self._details["sizes"] = keras.saving.get_registered_name(type(model)), repairs.sizes_of(model)
            self.copy = _load_model(self._files[_MODEL], self._details)
        self._values[_PATCHES] = repairs.find(model, self.copy)
        for name, optimizer in used.items():
            if optimizer.built and self._has_state:
                np.savez(file := io.BytesIO(), *arrays.values_of(optimizer.variables))
                self._files[f"{name}.npz"] = file.getvalue()

    def freeze(self) -> Frozen:
        try:
            return Frozen(self._files | {_CODE: self._pickle(self._details, self._values)})
        except Exception:
            for name, value in {"model": self._details, **self._values}.items():
                try:
                    self._pickle(None, value)
                except Exception as error:
                    culprit = {_COMPILED: "what the model was compiled with", _PATCHES: "model"}.get(
                        name, name
                    )
                    raise ValueError(f"{culprit} cannot be pickled: {error}") from error
            raise

    def _pickle(self, details: Any, values: Any) -> bytes:
        """Two pickles: what rebuilds the model, and then the rest, which may refer to that model."""
        keys: dict[int, pickler.Key] = {id(value): ("named", name) for name, value in BY_PUBLIC_NAME.items()}
        writer = pickler.Pickler(file := io.BytesIO(), lambda obj: keys.get(id(obj)))
        writer.dump(details)
        keys |= self._keys
        writer.dump(values)
        return file.getvalue()


def compile_arguments(model: Any) -> dict[str, Any] | None:
    """Return the objects that `model.compile` was given. Keras offers only their configs."""
    if not model.compiled:
        return None
    given = {name: value for name, value in model._compile_config.config.items() if value is not None}
    return given | {"optimizer": model.optimizer, "jit_compile": model.jit_compile}


def _optimizers_in(values: Mapping[str, Any], compiled: Mapping[str, Any] | None) -> dict[str, Any]:
    found = {"optimizer": values.get("optimizer"), "compiled-optimizer": (compiled or {}).get("optimizer")}
    if found["optimizer"] is found["compiled-optimizer"]:
        del found["optimizer"]
    return {name: each for name, each in found.items() if isinstance(each, keras.optimizers.Optimizer)}


def _save_model(model: Any, given: Mapping[str, Any]) -> tuple[bytes, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
        try:
            with configs.described(model, given) as (_, custom_objects):
                keras.saving.save_model(model, path := Path(folder, _MODEL))
        except Exception as error:
            raise ValueError(f"model cannot be saved by Keras: {error}") from error
        return path.read_bytes(), custom_objects


def _load_model(file: bytes, details: Mapping[str, Any]) -> Any:
    custom_objects = dict(details["custom_objects"])
    name, sizes = details.get("sizes", (None, None))
    if kind := custom_objects.get(name):
        custom_objects[name] = types.SimpleNamespace(
            from_config=lambda config: repairs.set_sizes(kind.from_config(config), sizes)
        )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, _MODEL)).write_bytes(file)
        try:
            model = keras.saving.load_model(path, custom_objects, compile=False, safe_mode=False)
        except Exception as error:
            raise ValueError(
                "model cannot be rebuilt from what Keras saves of it; its own classes may need get_config "
                f"or build, or belong in custom_objects. The cause: {error}"
            ) from error
    repairs.prepare(model, details)
    return model


def freeze(values: Mapping[str, Any], include_optimizer: bool = True) -> dict[str, bytes]:
    return dict(Freezer(values, has_state=include_optimizer).freeze().files)


def thaw(files: Mapping[str, bytes]) -> dict[str, Any]:
    opened = Frozen(files).open()
    if opened.compiled is not None:
        keras.Model.compile(opened.values["model"], **opened.compiled)
    return opened.values

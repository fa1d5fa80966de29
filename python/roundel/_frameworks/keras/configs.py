"""Keras objects as their configs, with the user's classes and functions that those configs name."""

import collections
import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import keras

# Describing an object changes it for a moment, and Spark ML fits one estimator on several threads.
_lock = threading.RLock()


def is_keras_own(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] == "keras"


@contextlib.contextmanager
def described(root: Any, given: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the config of `root`, and the custom objects that rebuild it. Those `given` come first.

    Within the context, Keras saves a model with that same config, which leaves out how it was compiled.
    """
    with _lock, contextlib.ExitStack() as undo:
        parts = _parts_of(root)
        for model in (part for part in parts if isinstance(part, keras.Model)):
            undo.enter_context(_shadowed(model, get_compile_config=lambda: None, optimizer=None))
        code = [part if isinstance(part, FunctionType) else type(part) for part in parts]
        code = [each for each in dict.fromkeys(code) if not is_keras_own(each)]
        names = collections.Counter(each.__name__ for each in code)
        for number, each in enumerate(code):
            # A config has only a function's name, or a lambda's byte code without its globals.
            if isinstance(each, FunctionType) and (each.__name__ == "<lambda>" or names[each.__name__] > 1):
                undo.callback(setattr, each, "__name__", each.__name__)
                each.__name__ = f"{each.__name__.strip('<>')}_{number}"
        config = keras.saving.serialize_keras_object(root)
        _make_portable(config)
        found = keras.saving.get_custom_objects() | {keras.saving.get_registered_name(c): c for c in code}
        text = json.dumps(config, default=repr)
        yield config, {name: each for name, each in found.items() if json.dumps(name) in text} | dict(given)


def _make_portable(config: Any) -> None:
    """On torch, Keras swaps each optimizer's class for a private one, which other backends cannot import."""
    if isinstance(config, dict):
        if str(config.get("module")).startswith("keras.src.backend.torch.optimizers."):
            config.update(module="keras.optimizers", registered_name=None)
        for value in config.values():
            _make_portable(value)


def _parts_of(root: Any) -> list[Any]:
    """Return all that has a config, and the functions, which `root` holds."""
    parts, seen, waiting = [], set(), [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType):
            parts.append(item)
        elif callable(getattr(type(item), "get_config", None)):
            parts.append(item)
            waiting += getattr(item, "__dict__", {}).values()
        elif isinstance(item, list | tuple | dict):
            waiting += item.values() if isinstance(item, dict) else item
    return parts


@contextlib.contextmanager
def _shadowed(target: Any, **attributes: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)

"""What training does differently on each Keras backend. Only the one in use is imported."""

import importlib

from roundel._frameworks.keras.backends.base import Backend, Step
from roundel.keras._backend import NAME

__all__ = ["Step", "backend"]

_CLASSES = {"torch": "Torch", "tensorflow": "TensorFlow", "jax": "Jax"}

backend: Backend = getattr(importlib.import_module(f"{__name__}.{NAME}"), _CLASSES[NAME])()

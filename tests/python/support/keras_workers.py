"""Processes for one Keras backend, which cannot import the framework of the other.

A process has one Keras backend, so the tests take that of KERAS_BACKEND, by default torch.
"""

import os

from support import forked_workers

BACKEND = os.environ.setdefault("KERAS_BACKEND", "torch")
_OTHERS = {"torch": "tensorflow", "tensorflow": "torch", "jax": "torch"}
OTHER = _OTHERS[BACKEND]
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def use(monkeypatch):
    """Make this test's local jobs fork their workers from a process that has imported Keras."""
    forked_workers.use(monkeypatch, ("roundel._frameworks.keras.estimator",), absent=OTHER)


def environment(folder, backend=BACKEND):
    """Return the variables for a process on `backend`, in which torch or TensorFlow cannot be imported."""
    for other in {"torch", "tensorflow"} - {backend}:
        forked_workers.hide(other, folder)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": path}

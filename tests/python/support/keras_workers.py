"""Processes for one Keras backend, which cannot import the framework of the other.

A process has one Keras backend, so the tests take that of KERAS_BACKEND, by default torch.
"""

import os

from support import forked_workers

BACKEND = os.environ.setdefault("KERAS_BACKEND", "torch")
_OTHERS = {"torch": "tensorflow", "tensorflow": "torch"}
OTHER = _OTHERS[BACKEND]
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def use(monkeypatch):
    """Make this test's local jobs fork their workers from a process that has imported Keras."""
    forked_workers.use(monkeypatch, ("roundel._frameworks.keras.estimator",), absent=OTHER)


def environment(folder, backend=BACKEND):
    """Return the variables for a process on `backend`, in which the other framework is as good as absent."""
    forked_workers.hide(_OTHERS[backend], folder)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": path}

"""Giving a worker the driver's Keras backend, which is settled once and for all by importing Keras."""

import contextlib
import dataclasses
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from roundel import _pickling


@dataclasses.dataclass(frozen=True)
class Choice:
    """The driver's backend, and the global settings that new layers take."""

    backend: str
    floatx: str
    epsilon: float
    image_data_format: str
    dtype_policy: str
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def here(cls, env: Mapping[str, str] | None = None) -> "Choice":
        import keras

        config = keras.config
        settings = config.floatx(), config.epsilon(), config.image_data_format(), config.dtype_policy().name
        return cls(keras.backend.backend(), *settings, env or {})

    def import_keras(self) -> None:
        """Import Keras with this backend, or raise if this process has it with another."""
        os.environ.update(self.env)
        os.environ["KERAS_BACKEND"] = self.backend
        # This is the worker's share. TensorFlow and XLA would take all.
        if threads := os.environ.get("OMP_NUM_THREADS"):
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", threads)
            if self.backend == "jax":
                os.environ.setdefault("NPROC", threads)
        import keras

        if (found := keras.backend.backend()) != self.backend:
            raise RuntimeError(
                f"this worker process has already imported Keras with the {found} backend, but the driver "
                f"uses {self.backend}: start the workers with KERAS_BACKEND={self.backend} (on Spark, set "
                f"spark.executorEnv.KERAS_BACKEND, or spark.python.worker.reuse=false)"
            )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Use these settings, and then put back those of the process, which an engine may reuse."""
        before = Choice.here()
        self._apply()
        try:
            yield
        finally:
            before._apply()

    def _apply(self) -> None:
        config = sys.modules["keras"].config
        config.set_floatx(self.floatx)
        config.set_epsilon(self.epsilon)
        config.set_image_data_format(self.image_data_format)
        config.set_dtype_policy(self.dtype_policy)

    def reduction(self, make: Any, *arguments: Any) -> tuple[Any, ...]:
        """Return what `__reduce__` should, for an object that `make(*arguments)` makes after the import."""
        return _load, (self, _pickling.dumps((make, arguments)))


def _load(choice: Choice, pickled: bytes) -> Any:
    choice.import_keras()
    make, arguments = pickle.loads(pickled)
    return make(*arguments)

"""Keras on TensorFlow."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras

from roundel._frameworks.keras.backends.base import Backend, Step
from roundel._job.failure import InputError


class TensorFlow(Backend):
    def __init__(self) -> None:
        self._tf = sys.modules["tensorflow"]
        # Once it has started, it accepts only the count that it was told in this way.
        with contextlib.suppress(KeyError, ValueError, RuntimeError):
            self._tf.config.threading.set_intra_op_parallelism_threads(
                int(os.environ["TF_NUM_INTRAOP_THREADS"])
            )

    def gpus(self) -> int:
        return len(self._tf.config.list_physical_devices("GPU"))

    @contextlib.contextmanager
    def on(self, gpu: int | None) -> Iterator[None]:
        """Work on a GPU or the CPU. Left alone, TensorFlow takes nearly all the memory of every GPU."""
        config = self._tf.config
        if not (gpus := config.list_physical_devices("GPU")):
            yield
            return
        with contextlib.suppress(RuntimeError, ValueError):  # a reused worker has opened its devices
            for each in gpus:
                config.experimental.set_memory_growth(each, True)
        with self._tf.device("/CPU:0" if gpu is None else f"/GPU:{gpu}"):
            yield

    def tensors(self, data: Any) -> Any:
        return keras.tree.map_structure(self._tf.convert_to_tensor, data)

    def steps(self, model: Any, outputs: int) -> tuple[Step, Step]:
        model.jit_compile = False  # XLA cannot compile the call into the core
        return self.compiled(model, model.train_step, outputs), self.compiled(model, model.test_step, outputs)

    @contextlib.contextmanager
    def threads(self, count: int) -> Iterator[None]:
        if count:
            try:
                self._tf.config.threading.set_intra_op_parallelism_threads(count)
            except RuntimeError:
                raise InputError(
                    f"virtual_workers needs TensorFlow with {count} thread(s), but this worker has started "
                    "it already with others: use fresh workers"
                ) from None
        yield

    def compiled(self, model: Any, step: Callable[[Any], Any], outputs: int) -> Callable[[Any], Any]:
        tf = self._tf
        if not model.run_eagerly:
            # In a graph for any batch size, Keras does not weigh each output's own loss by its rows.
            step = tf.function(tf.autograph.experimental.do_not_convert(step), reduce_retracing=outputs <= 1)
        return lambda data: step(self.tensors(data))

    def seed(self, seed: int) -> None:
        """A graph keeps the seed that it was made with, and its operations keep their state out of reach."""
        self._tf.random.set_seed(seed)

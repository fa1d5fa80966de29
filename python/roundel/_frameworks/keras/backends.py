"""What training does differently on each Keras backend. Only the one in use is imported."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from roundel._job.failure import InputError
from roundel.keras._backend import NAME

Step = Callable[[tuple[Any, ...]], dict[str, Any]]


class _Torch:
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def gpus(self) -> int:
        return int(self._torch.cuda.device_count()) if self._torch.cuda.is_available() else 0

    @contextlib.contextmanager
    def on(self, gpu: int | None) -> Iterator[None]:
        """Work on a GPU or the CPU, and put the generators back afterwards."""
        torch = self._torch
        with (
            keras.device("cpu" if gpu is None else f"cuda:{gpu}"),
            contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu),
            torch.random.fork_rng([] if gpu is None else [gpu]),
        ):
            yield

    def tensors(self, data: Any) -> Any:
        return keras.tree.map_structure(keras.ops.convert_to_tensor, data)

    def steps(self, model: Any, outputs: int) -> tuple[Step, Step]:
        model.make_train_function(force=True)
        model.make_test_function(force=True)
        return (
            lambda data: model.train_function([self.tensors(data)]),
            lambda data: model.test_function([self.tensors(data)]),
        )

    def compiled(self, model: Any, function: Callable[[Any], Any], outputs: int) -> Callable[[Any], Any]:
        return lambda data: function(self.tensors(data))

    def without_gradients(self) -> Any:
        return self._torch.no_grad()

    def reseed(self, seed: int) -> None:
        self._torch.default_generator.manual_seed(seed)
        if self._torch.cuda.is_initialized():
            self._torch.cuda.manual_seed(seed)

    @contextlib.contextmanager
    def threads(self, count: int) -> Iterator[None]:
        before = self._torch.get_num_threads()
        self._torch.set_num_threads(count or before)
        try:
            yield
        finally:
            self._torch.set_num_threads(before)

    def set_training(self, model: Any, training: bool) -> None:
        model.train(training)  # for torch modules among the layers

    def seed(self, seed: int) -> None:
        self._torch.manual_seed(seed)

    def random_state(self, gpu: int | None) -> list[NDArray[Any]]:
        states = [self._torch.get_rng_state(), *([] if gpu is None else [self._torch.cuda.get_rng_state()])]
        return [state.numpy() for state in states]

    def set_random_state(self, states: list[NDArray[Any]], gpu: int | None) -> None:
        setters = [self._torch.set_rng_state, *([] if gpu is None else [self._torch.cuda.set_rng_state])]
        for put, state in zip(setters, states, strict=False):
            put(self._torch.from_numpy(np.array(state)))


class _TensorFlow:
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
            step = tf.function(tf.autograph.experimental.do_not_convert(step), reduce_retracing=outputs == 1)
        return lambda data: step(self.tensors(data))

    def set_training(self, model: Any, training: bool) -> None:
        pass

    def seed(self, seed: int) -> None:
        self._tf.random.set_seed(seed)

    def without_gradients(self) -> Any:
        return contextlib.nullcontext()

    def reseed(self, seed: int) -> None:
        pass  # a graph has kept the seed that it was made with

    def random_state(self, gpu: int | None) -> list[NDArray[Any]]:
        return []  # tf.random's own operations keep their state out of reach

    def set_random_state(self, states: list[NDArray[Any]], gpu: int | None) -> None:
        pass


backend = _Torch() if NAME == "torch" else _TensorFlow()

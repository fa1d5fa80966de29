"""Keras on torch."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from roundel._frameworks.keras.backends.base import Backend, Step


class Torch(Backend):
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

    def apply(self, optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
        with self._torch.no_grad():
            optimizer.apply(gradients, variables)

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

"""What a fit asks of a Keras backend."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

Step = Callable[[tuple[Any, ...]], dict[str, Any]]


class Backend(abc.ABC):
    @abc.abstractmethod
    def gpus(self) -> int:
        """Return how many it can train on."""

    @abc.abstractmethod
    def on(self, gpu: int | None) -> contextlib.AbstractContextManager[None]:
        """Work on a GPU, or on the CPU."""

    @abc.abstractmethod
    def threads(self, count: int) -> contextlib.AbstractContextManager[None]:
        """Compute with exactly so many, unless it is 0."""

    @abc.abstractmethod
    def tensors(self, data: Any) -> Any:
        """Return a structure of arrays as the model takes it."""

    @abc.abstractmethod
    def steps(self, model: Any, outputs: int) -> tuple[Step, Step]:
        """Return the model's training step and its test step, which change its variables."""

    @abc.abstractmethod
    def compiled(self, model: Any, function: Callable[[Any], Any], outputs: int) -> Callable[[Any], Any]:
        """Compile a function of a batch for so many `outputs`, or with 0 of other arrays, as a step is."""

    def train_step(self, model: Any, data: Any) -> Any:
        """Within `compiled`, take the model's own step, and return its logs."""
        return model.train_step(data)

    def apply(self, optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
        """Within `compiled`, update these variables."""
        optimizer.apply(gradients, variables)

    # The rest is for a backend that has modes or generators besides Keras's own.

    def set_training(self, model: Any, training: bool) -> None:
        return None

    def seed(self, seed: int) -> None:
        return None

    def reseed(self, seed: int) -> None:
        """As `seed`, between steps."""
        return

    def random_state(self, gpu: int | None) -> list[NDArray[Any]]:
        return []

    def set_random_state(self, states: list[NDArray[Any]], gpu: int | None) -> None:
        return None

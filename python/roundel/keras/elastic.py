"""Horovod's elastic training for Keras."""

from typing import Any

import keras
import numpy as np

from roundel._comm.objects import broadcast_object
from roundel._comm.place import rank
from roundel.common.elastic import ObjectState, run
from roundel.keras._backend import NAME
from roundel.keras._collectives import broadcast_variables

__all__ = ["CommitStateCallback", "KerasState", "UpdateBatchStateCallback", "UpdateEpochStateCallback", "run"]

_Logs = dict[str, Any] | None


class KerasState(ObjectState):
    """Keeps the variables of a built model and of an optimizer, by default the model's, and each keyword."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("the model must be built before its state is kept: call it, or its build()")
        self.model, self.optimizer = (
            model,
            getattr(model, "optimizer", None) if optimizer is None else optimizer,
        )
        if self.optimizer is not None and not self.optimizer.built:  # it is on the workers that have trained
            self.optimizer.build(model.trainable_variables)
        super().__init__(broadcast_object, rank, **kwargs)
        self.save()

    def save(self) -> None:
        """Keep a copy in memory."""
        if NAME == "jax":  # during an epoch, Keras holds the values apart from the variables
            _sync(self.model)
        self._saved_variables = [np.array(keras.ops.convert_to_numpy(each)) for each in self._variables()]
        super().save()

    def restore(self) -> None:
        """Go back to the last copy."""
        if NAME == "jax":
            self.model._jax_state = None
        for variable, value in zip(self._variables(), self._saved_variables, strict=True):
            variable.assign(value)
        super().restore()

    def sync(self) -> None:
        """Give every rank the state of rank 0, and save it. Collective."""
        broadcast_variables(self._variables(), 0)
        super().sync()

    def reset(self) -> None:
        """Drop the model's training graph, which was made for the old number of ranks."""
        self.model.train_function = None

    def _variables(self) -> list[Any]:
        return [*self.model.weights, *(() if self.optimizer is None else self.optimizer.variables)]


def _sync(model: Any) -> None:
    (getattr(model, "state_sync", None) or model.jax_state_sync)()


class CommitStateCallback(keras.callbacks.Callback):
    """Commits after so many batches, and after each epoch. It goes after those that update the state."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state, self.batches_per_commit = state, batches_per_commit

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(keras.callbacks.Callback):
    """Counts the epoch's finished batches in `state.batch`. A `fit` that starts again passes over so many."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._train = None

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        if batch < self.state.batch:
            self._train, self.model.train_function = self.model.train_function, self._skip

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self.state.batch = max(self.state.batch, batch + 1)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.batch = 0

    def _skip(self, *given: Any) -> Any:
        self.model.train_function, batches = self._train, given[-1]
        if NAME == "jax":
            next(batches)
            return {}, given[0]
        for _ in range(self.model.steps_per_execution if NAME == "tensorflow" else 0):
            batches.get_next_as_optional()
        return {}


class UpdateEpochStateCallback(keras.callbacks.Callback):
    """Counts the finished epochs in `state.epoch`, whichever number `fit` starts at."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.epoch += 1

"""Horovod's Keras callbacks."""

import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import keras
import numpy as np

from roundel._comm.objects import allgather_object
from roundel._comm.place import rank, size
from roundel._comm.process_sets import global_process_set
from roundel.keras import _backend
from roundel.keras._collectives import broadcast_variables, state_of
from roundel.keras._hook import hook_of, identity

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

_Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the root's weights and optimizer state, before the first batch.

    A model that its first batch builds is sent after that batch. `local_variables`, and those that the
    optimizer treats as local, are left out. `device` has no effect.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local: list[Any] = []
        for variable in [] if local_variables is None else keras.tree.flatten(local_variables):
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leave a variable as it is on each rank."""
        if not hasattr(var, "assign"):
            raise ValueError(f"a local variable must be a variable, not {var!r}")
        self._local.append(var)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # With a GPU, Keras turns XLA on unasked. This runs before fit makes its training function.
        hook = hook_of(getattr(model, "optimizer", None))
        if _backend.NAME == "tensorflow" and hook and model.jit_compile and not hook.reducer.is_alone():
            warnings.warn("XLA cannot compile a collective, so jit_compile is now False", stacklevel=2)
            model.jit_compile, model.train_function = False, None

    def on_train_begin(self, logs: _Logs = None) -> None:
        is_built = all(layer.built for layer in self.model._flatten_layers())
        if not self.broadcast_done and all(allgather_object(is_built, "keras.built")):
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()

    def _broadcast(self) -> None:
        hook = hook_of(self.model.optimizer)
        local = set(map(identity, self._local)) | (hook.local_ids() if hook else set())
        # An optimizer names the state that it keeps for a variable after that variable's path.
        slots = tuple(w.path.replace("/", "_") + "_" for w in self.model.weights if identity(w) in local)
        shared = [
            v for v in state_of(self.model) if identity(v) not in local and not v.name.startswith(slots)
        ]
        broadcast_variables(shared, self.root_rank, global_process_set)
        self.broadcast_done = True


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages each epoch's logs over the ranks, for the callbacks after it. `device` has no effect."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        logs = {} if logs is None else logs
        arrays = {
            name: keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
            for name, value in logs.items()
        }
        numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
        by_rank = allgather_object(numeric, "keras.logs")
        for name in sorted(set().union(*by_rank)):  # only some ranks may have validated
            mean = np.mean([each[name] for each in by_rank if name in each], axis=0, dtype=np.float64)
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, from `start_epoch` until `end_epoch`.

    Args:
        multiplier: a function of the epoch, or a number `m`, which stands for `m ** (epoch - start_epoch)`.
        staircase: change the rate once an epoch. Otherwise it changes every batch, with a fractional epoch.
        momentum_correction: scale the optimizer's velocity with the rate, so that a change acts at once.
        steps_per_epoch: needed without `staircase`, if Keras cannot count the batches.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required")
        if not callable(multiplier) and not isinstance(multiplier, Real):
            raise ValueError(f"multiplier must be a number or a function of the epoch, not {multiplier!r}")
        self.initial_lr = initial_lr
        self.multiplier = multiplier
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    def on_train_begin(self, logs: _Logs = None) -> None:
        if not self.staircase:
            self._steps()

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / self._steps())
        elif batch == 0:
            self._set_rate(epoch)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _steps(self) -> int:
        steps: int | None = self.steps_per_epoch or (self.params or {}).get("steps")
        if not steps:
            raise ValueError(f"Keras cannot count the batches: give steps_per_epoch to {type(self).__name__}")
        return steps

    def _factor(self, epoch: float) -> float:
        given = self.multiplier
        return float(given(epoch) if callable(given) else given ** (epoch - self.start_epoch))

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _set_rate(self, epoch: float) -> None:
        optimizer, old = self.model.optimizer, self._rate()
        optimizer.learning_rate = float(self.initial_lr) * self._factor(epoch)
        new, inner = self._rate(), getattr(optimizer, "inner_optimizer", optimizer)
        if self.momentum_correction and old and new != old and getattr(inner, "momentum", 0):
            # A graph has the momentum as a constant. These sums of past updates hold the old rate.
            for velocity in getattr(inner, "momentums", None) or getattr(inner, "_momentums", ()):
                if velocity is not None:
                    velocity.assign(velocity * (new / old))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate batch by batch, from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(initial_lr, 1.0, 0, warmup_epochs, False, momentum_correction, steps_per_epoch)
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and self.end_epoch and epoch < self.end_epoch <= epoch + 1 and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the warm-up has reached a learning rate of {self._rate():g}.")

    def _factor(self, epoch: float) -> float:
        assert self.end_epoch
        done = min((epoch + 1 / self._steps()) / self.end_epoch, 1.0)  # the last batch has the whole rate
        return (1 + done * (size() - 1)) / size()


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """As `KerasEstimator`'s `checkpoint_callback`, makes the best epoch's weights the result.

    Elsewhere it is `ModelCheckpoint(save_best_only=True)`, once its `filepath` has been set.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        save_weights_only: bool = False,
    ) -> None:
        name = "best.weights.h5" if save_weights_only else "best.keras"  # Keras insists on one
        super().__init__(name, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: str | None = None

    def on_train_begin(self, logs: _Logs = None) -> None:
        if self.filepath is None:
            raise ValueError(
                "BestModelCheckpoint has no filepath: set one, or give it to KerasEstimator as "
                "checkpoint_callback"
            )
        super().on_train_begin(logs)

"""The user's callbacks on a worker: which ranks run them, and what a checkpoint keeps of them."""

import collections
import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from roundel._comm import collectives
from roundel._comm.session import rank
from roundel._fit.fit import Fit
from roundel._fit.scratch import Scratch
from roundel._frameworks.keras import arrays, configs, optimizers
from roundel._frameworks.keras.checkpoint import is_storable
from roundel.keras import callbacks as own

_KERAS = keras.callbacks
# These write files or print, which one rank should do for all.
_RANK_0_ONLY = (_KERAS.ModelCheckpoint, _KERAS.CSVLogger, _KERAS.TensorBoard, _KERAS.ProgbarLogger)
_DONE_BY_FIT = (own.BroadcastGlobalVariablesCallback, own.MetricAverageCallback)
_BATCH_HOOKS = [f"on_{side}batch_{end}" for side in ("", "train_", "test_") for end in ("begin", "end")]
# What Keras's own callbacks learn as they go. The rest of their attributes are settings, or open files.
_OF_THE_BEST = ("best", "best_epoch", "best_weights", "wait")
_KERAS_STATE = {
    *(*_OF_THE_BEST, "cooldown_counter", "_ema_weights_in_model"),
    *("_batches_seen_since_last_saving", "_last_batch_seen"),
}
_OF_SCHEDULERS = ("factor", "patience", "cooldown", "min_lr", "start_epoch", "end_epoch")
# Keras changes the sign of min_delta when it chooses the comparison, which a new callback does again.
_NEVER_STATE = {"params", "min_delta", "stopped_epoch"}


def check(callbacks: Any, checkpoint_callback: Any, validates: bool) -> None:
    """Check these two parameters."""
    if not isinstance(callbacks, list | tuple) or not all(isinstance(c, _KERAS.Callback) for c in callbacks):
        raise ValueError(f"callbacks must be a list of keras.callbacks.Callback, not {callbacks!r}")
    if not isinstance(checkpoint_callback, _KERAS.ModelCheckpoint | None):
        raise ValueError(
            "checkpoint_callback must be a BestModelCheckpoint or a keras.callbacks.ModelCheckpoint, "
            f"not {checkpoint_callback!r}"
        )
    judged_by = checkpoint_callback and checkpoint_callback.save_best_only and checkpoint_callback.monitor
    if judged_by and judged_by.startswith("val_") and not validates:
        raise ValueError(f"checkpoint_callback monitors {judged_by!r}, but validation is not set")
    for callback in callbacks:
        if isinstance(callback, _KERAS.BackupAndRestore):
            raise ValueError("callbacks cannot have BackupAndRestore: give store and run_id, or max_restarts")
        is_best = isinstance(callback, own.BestModelCheckpoint) and callback is not checkpoint_callback
        if is_best and callback.filepath is None:
            raise ValueError("give BestModelCheckpoint as checkpoint_callback, not in callbacks")


class _Keeper:
    """Stands for the model in `checkpoint_callback`, and keeps in memory what that would save."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.kept: list[Any] | None = None

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.kept = arrays.values_of(self._model.weights)

    save_weights = save

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _SavedByLeader(_Keeper):
    """Every process of an elastic fit follows a `ModelCheckpoint`'s best figure, as any may come to lead."""

    def __init__(self, model: Any, fit: Fit) -> None:
        super().__init__(model)
        for name in ("save", "save_weights"):
            write = getattr(model, name)
            vars(self)[name] = lambda *args, write=write, **kwargs: fit.leads and write(*args, **kwargs)


class Callbacks:
    """`hooks` is the list to call. All ranks give it the same logs at the end of an epoch."""

    def __init__(self, values: Mapping[str, Any], model: Any, fit: Fit, scratch: Scratch) -> None:
        chooser = values.get("checkpoint_callback")
        given = [
            c for c in values.get("callbacks", ()) if c is not chooser and not isinstance(c, _DONE_BY_FIT)
        ]
        given += [] if chooser is None else [chooser]
        self.watch_batches = any(map(_watches_batches, given))
        self.logs: dict[str, Any] = {}  # the latest epoch's, with what the callbacks added
        self._model = model
        self._by_name = _named(given)
        self._begun: dict[str, dict[str, Any]] = {}
        self._keeper = _Keeper(model)

        for callback in given:
            if isinstance(callback, own.LearningRateScheduleCallback):  # as in Horovod
                callback.initial_lr = optimizers.rate_of(model.optimizer)
            elif isinstance(callback, _KERAS.LearningRateScheduler) and fit.lr_scale != 1:
                callback.schedule = functools.partial(_scheduled, callback.schedule, fit.lr_scale)
            elif isinstance(callback, _KERAS.ReduceLROnPlateau):
                callback.min_lr *= fit.lr_scale
            elif isinstance(callback, _KERAS.TensorBoard) and scratch.is_kept:
                callback.log_dir = scratch.logs
            elif isinstance(callback, _KERAS.CSVLogger) and fit.plan.is_restart:
                callback.append = True
        writers = [c for c in given if isinstance(c, (*_RANK_0_ONLY, _KERAS.RemoteMonitor))]
        judges = [c for c in given if isinstance(c, _KERAS.ModelCheckpoint) and fit.plan.is_elastic]
        self._fit, self._given, self._idle = fit, given, []
        if not fit.leads:
            self._idle = [c for c in writers if c not in judges and (c is not chooser or rank() != 0)]
        here = [c for c in given if c not in self._idle]
        recorder = _KERAS.LambdaCallback(on_epoch_end=lambda epoch, logs: setattr(self, "logs", dict(logs)))
        self.hooks = _KERAS.CallbackList(
            [*here, recorder],
            add_history=True,
            model=model,
            verbose=0,
            epochs=fit.plan.first_epoch + fit.plan.epochs,
            steps=fit.training.steps,
        )
        for judge in judges:
            judge.set_model(_SavedByLeader(model, fit))
        if chooser is not None:
            chooser.filepath = "the result"
            chooser.set_model(self._keeper)

    def begin(self) -> None:
        self._model.stop_training = False
        self.hooks.on_train_begin()
        self._begun = {name: copy.deepcopy(_attributes(each)) for name, each in self._by_name.items()}

    def follow_leader(self) -> None:
        """A process of an elastic fit that has come to lead takes on the callbacks that write."""
        while self._idle and self._fit.leads:
            callback = self._idle.pop(0)
            self.hooks.callbacks.insert(self._given.index(callback), callback)
            vars(callback).update({"append": True} if isinstance(callback, _KERAS.CSVLogger) else {})
            callback.set_model(self._model)
            callback.set_params(self.hooks.params)
            callback.on_train_begin()
            callback.on_epoch_begin(self._fit.plan.first_epoch + len(self._fit.outcome.history))

    def agree_to_stop(self) -> bool:
        """Return whether a callback on any rank has asked to stop. Collective."""
        asked = np.array([bool(self._model.stop_training)], np.int32)
        self._model.stop_training = stops = bool(collectives.allreduce_(asked, op=collectives.Max)[0])
        return stops

    def chosen_weights(self) -> list[Any] | None:
        """Return, on rank 0, the weights that `checkpoint_callback` last saved."""
        return self._keeper.kept

    def state(self) -> dict[str, Any]:
        """Return the attributes that training has changed. The others follow the next fit's settings."""
        changed = {
            name: {
                key: copy.deepcopy(value)
                for key, value in _attributes(callback).items()
                if key not in self._begun[name] or not _same(value, self._begun[name][key])
            }
            for name, callback in self._by_name.items()
        }
        return {"attributes": changed, "chosen": self._keeper.kept}

    def load(self, state: Mapping[str, Any], keeps_best: bool) -> None:
        for name, callback in self._by_name.items():
            own = state["attributes"].get(name, {})
            vars(callback).update(
                {k: copy.deepcopy(own[k]) for k in own if keeps_best or k not in _OF_THE_BEST}
            )
            if callback.model is self._keeper and name in state["attributes"] and keeps_best:
                self._keeper.kept = state["chosen"]


def describe(callbacks: Sequence[Any]) -> list[dict[str, Any]]:
    """Return those that schedule the learning rate, with their settings, for `Fit.identify`."""
    kinds = _KERAS.LearningRateScheduler, _KERAS.ReduceLROnPlateau, own.LearningRateScheduleCallback
    return [
        {"class": type(each).__name__}
        | {name: value for name in _OF_SCHEDULERS if isinstance(value := vars(each).get(name), int | float)}
        for each in callbacks
        if isinstance(each, kinds)
    ]


def _scheduled(schedule: Any, scale: int, epoch: int, *rate: float) -> Any:
    """The user's schedule is in terms of the user's rate. Keras tries it with the rate, and then without."""
    return schedule(epoch, *(each / scale for each in rate)) * scale


def _named(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Return each callback under a name that its like has in the next fit."""
    named, counts = {}, collections.Counter[str]()
    for callback in callbacks:
        kind = " ".join([type(callback).__name__, str(getattr(callback, "monitor", ""))]).strip()
        counts[kind] += 1
        named[f"{kind} {counts[kind]}"] = callback
    return named


def _attributes(callback: Any) -> dict[str, Any]:
    is_known = configs.is_keras_own(type(callback))
    return {
        name: value
        for name, value in vars(callback).items()
        if (name in _KERAS_STATE if is_known else name not in _NEVER_STATE) and is_storable(value)
    }


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(np.array_equal(a, b))


def _watches_batches(callback: Any) -> bool:
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(_KERAS.Callback, hook)
        for hook in _BATCH_HOOKS
    )

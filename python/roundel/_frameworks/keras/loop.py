"""One rank's training loop. The steps are the model's own `train_step` and `test_step`."""

import functools
import zlib
from typing import Any

import numpy as np

from roundel._comm.compression import Compression
from roundel._comm.objects import allgather_object
from roundel._comm.session import rank, size
from roundel._fit import culprits
from roundel._fit.epochs import Batch, Passes
from roundel._fit.fit import Fit, Learnt
from roundel._fit.scratch import Scratch
from roundel._fit.state import FitState
from roundel._frameworks.keras import arrays, checkpoint, randomness
from roundel._frameworks.keras.backends import Step, backend
from roundel._frameworks.keras.callbacks import Callbacks
from roundel._frameworks.keras.figures import Figures, refuse_unsummable, summarize
from roundel._frameworks.keras.learner import Learner
from roundel._graphs.calls import own_errors
from roundel.keras import DistributedOptimizer, broadcast_variables
from roundel.keras._hook import hook_of


class KerasLoop:
    def __init__(self, fit: Fit, learner: Learner, scratch: Scratch, gpu: int | None) -> None:
        self._fit, self._learner, self._scratch, self._gpu = fit, learner, scratch, gpu
        self._model = model = learner.model
        learner.scale_rate(fit.lr_scale)
        self._callbacks = Callbacks(learner.values, model, fit, scratch)
        self._saved = fit.restore(learner.load, lambda saved: learner.set_weights(saved["model"]))
        self._goes_on_within_epoch, self._breaks_off = fit.steps > 0, False
        self._make_steps()
        self._stand_in: Any = fit.training.stand_in()
        if size() > 1 or fit.plan.virtual_workers:
            refuse_unsummable(
                model,
                lambda: learner.data_of(self._stand_in or fit.training.peek()),
                learner.made_up_outputs,
            )
        self._loss: float | None = None  # in this epoch
        fit.begin(self)
        fit.outcome.output_sizes = learner.output_sizes()

    def run(self) -> None:
        fit, callbacks = self._fit, self._callbacks
        callbacks.begin()
        if self._saved and not fit.saved_step:
            self._resume(again=fit.plan.is_restart)
        for epoch in fit.epochs():
            number = fit.plan.first_epoch + epoch  # so that a schedule goes on over the run's fits
            callbacks.hooks.on_epoch_begin(number)
            logs = self._train_epoch()
            self._share_buffers()
            if fit.validation is not None:
                validated = self._validate(fit.validation)
                logs |= {f"val_{name}": value for name, value in validated.items()}
            callbacks.follow_leader()
            callbacks.hooks.on_epoch_end(number, logs)
            stops = callbacks.agree_to_stop()
            self._scratch.publish()
            summary = summarize(callbacks.logs, fit.validation is not None)
            if fit.end_epoch(summary, stops):
                break
        # These may change the weights, for the result but not for a fit that goes on from the checkpoint.
        self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
        callbacks.hooks.on_train_end(callbacks.logs or fit.outcome.history[-1]["logs"])
        if chosen := callbacks.chosen_weights():
            self._learner.set_weights(chosen)
        self._scratch.publish()

    def learn(self, batch: Batch) -> Learnt:
        fit, callbacks = self._fit, self._callbacks
        if self._goes_on_within_epoch:
            self._goes_on_within_epoch = False
            self._resume_within_epoch(batch)
        if callbacks.watch_batches:
            callbacks.hooks.on_train_batch_begin(fit.steps)
        logs = self._train(batch)
        if callbacks.watch_batches:
            callbacks.hooks.on_train_batch_end(fit.steps, logs)
            self._breaks_off = callbacks.agree_to_stop()
        return Learnt(self._loss, not self._breaks_off)

    def spoilt_weights(self) -> list[str]:
        weights = self._model.weights
        return [
            f"the weight {each.path!r}" for each in weights if not np.isfinite(arrays.to_array(each)).all()
        ]

    def digest(self) -> object:
        return [zlib.crc32(arrays.to_array(each).tobytes()) for each in self._model.weights]

    def dump(self, state: FitState) -> bytes | None:
        own: dict[str, Any] = {}
        if state.epoch_step:
            own = {"figures": self._figures.state(), "buffers": arrays.values_of(self._learner.buffers())}
        by_rank = allgather_object(own | {"random": randomness.state_of(self._model, self._gpu)})
        if rank() != 0:
            return None
        shared = self._learner.state() | {"callbacks": self._callbacks.state()}
        return checkpoint.encode(shared | {"ranks": by_rank}, state)

    def _make_steps(self) -> None:
        compression = self._learner.values.get("gradient_compression", Compression.none)
        hook = hook_of(DistributedOptimizer(self._model.optimizer, compression=compression))
        assert hook
        self._hook = hook
        self._train_step, self._test_step = backend.steps(self._model, len(self._fit.plan.labels))

    def _train(self, batch: Batch) -> dict[str, Any]:
        """Take a step, and return its logs."""
        data = self._learner.data_of(batch.data if batch.rows else self._stand_in)
        self._hook.reducer.weigh(batch.weight)
        if batch.rows:
            logs = self._take(self._train_step, data)
            self._loss = self._figures.add(logs, batch.rows)
            self._fit.check_loss(
                self._loss, self._fit.steps + 1, functools.partial(self._blame, batch, False)
            )
        else:
            logs = self._take_without_trace(data)
        if not self._hook.was_reached:
            raise ValueError("the model's train_step must update the weights through self.optimizer")
        return logs

    def _measure(self, step: int, batch: Batch, figures: Figures) -> dict[str, Any]:
        logs = self._test_step(self._learner.data_of(batch.data))
        self._fit.check_loss(
            figures.add(logs, batch.rows), step, functools.partial(self._blame, batch, True), False
        )
        return logs

    def _blame(self, batch: Batch, has_weights: bool) -> str:
        """Rows can be tried one by one only while the model `has_weights` that no bad update has spoilt."""

        def loss_of(row: dict[str, Any]) -> float:
            return Figures(self._model, "test_step").add(self._test_step(self._learner.data_of(row)), 1)

        return culprits.describe(batch.data, batch.rows, loss_of if has_weights else None)

    def _train_epoch(self) -> dict[str, Any]:
        fit, self._figures = self._fit, Figures(self._model, "train_step")
        self._loss = None
        backend.set_training(self._model, True)
        for batch in fit.training.epoch():
            fit.step(batch)
            if self._breaks_off:
                break
        fit.check_weights()
        return self._figures.over_all_ranks()

    def _take(self, step: Step, data: tuple[Any, ...]) -> dict[str, Any]:
        with own_errors():
            return step(data)

    def _take_without_trace(self, data: tuple[Any, ...]) -> dict[str, Any]:
        """Only `train_step` knows how it updates, so a rank without rows takes it too, at weight 0."""
        buffers, figures = self._learner.buffers(), self._figures
        before, values = figures.state(), arrays.values_of(buffers)
        logs = self._take(self._train_step, data)
        figures.load(before)
        arrays.assign(buffers, values)
        return logs

    def _validate(self, validation: Passes) -> dict[str, Any]:
        callbacks, figures = self._callbacks, Figures(self._model, "test_step")
        backend.set_training(self._model, False)
        callbacks.hooks.on_test_begin()
        for step, batch in enumerate(validation.epoch(), 1):
            if callbacks.watch_batches:
                callbacks.hooks.on_test_batch_begin(step - 1)
            logs = self._measure(step, batch, figures) if batch.rows else {}
            if callbacks.watch_batches:
                callbacks.hooks.on_test_batch_end(step - 1, logs)
        logs = figures.over_all_ranks()
        callbacks.hooks.on_test_end(logs)
        return logs

    def _share_buffers(self) -> None:
        """Copy them from the rank with the most rows. Not every buffer can be averaged."""
        if buffers := self._learner.buffers():
            rows = allgather_object(sum(self._fit.training.rows_by_step))
            broadcast_variables(buffers, rows.index(max(rows)))

    def _resume(self, again: bool) -> None:
        """Called once the callbacks have begun, which resets them. `again` undoes what they did in that."""
        if again:
            self._learner.load(self._saved)
        self._callbacks.load(self._saved["callbacks"], self._fit.plan.keeps_best)
        if self._fit.keeps_generators and len(self._saved["ranks"]) == size():
            randomness.restore(self._saved["ranks"][rank()]["random"], self._model, self._gpu)

    def _resume_within_epoch(self, batch: Batch) -> None:
        data = self._learner.data_of(batch.data if batch.rows else self._stand_in)
        self._hook.reducer.weigh(0.0)
        self._take(self._train_step, data)  # which makes the metrics' variables; all else is put back
        self._resume(again=True)
        own = self._saved["ranks"][rank()]
        self._figures.load(own["figures"])
        arrays.assign(self._learner.buffers(), own["buffers"])

"""One rank's training loop. The steps are the model's own `train_step` and `test_step`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from roundel._estimator.guards import check_finite
from roundel._estimator.keras import arrays, checkpoint, randomness
from roundel._estimator.keras.backends import Step, backend
from roundel._estimator.keras.callbacks import Callbacks
from roundel._estimator.keras.figures import Figures, refuse_unsummable, summarize
from roundel._estimator.keras.learner import Learner
from roundel._estimator.passes import Passes
from roundel._estimator.position import Position
from roundel._estimator.procedure import Session
from roundel._estimator.scratch import Scratch
from roundel._runtime.collectives import barrier
from roundel._runtime.compression import Compression
from roundel._runtime.objects import allgather_object
from roundel._runtime.session import rank, size
from roundel.keras import DistributedOptimizer, broadcast_variables
from roundel.keras._hook import hook_of


class Run:
    def __init__(self, session: Session, learner: Learner, scratch: Scratch, gpu: int | None) -> None:
        self._session, self._learner, self._scratch, self._gpu = session, learner, scratch, gpu
        self._model = model = learner.model
        learner.scale_rate(session.lr_scale)
        self._callbacks = Callbacks(learner.values, model, session, scratch)
        self._saved = self._load()
        compression = learner.values.get("gradient_compression", Compression.none)
        hook = hook_of(DistributedOptimizer(model.optimizer, compression=compression))
        assert hook
        self._hook = hook
        self._train_step, self._test_step = backend.steps(model, len(session.plan.labels))
        self._stand_in: Any = session.training.stand_in()
        if size() > 1:
            refuse_unsummable(
                model,
                lambda: learner.data_of(self._stand_in or session.training.peek()),
                learner.made_up_outputs,
            )
        self._finite = self._finite_weights()
        session.outcome.output_sizes = learner.output_sizes()

    def train(self) -> None:
        session, callbacks = self._session, self._callbacks
        callbacks.begin()
        if self._saved and not session.saved_step:
            self._resume(again=session.plan.is_restart)
        for epoch in session.epochs():
            number = session.plan.first_epoch + epoch  # so that a schedule goes on over the run's fits
            callbacks.hooks.on_epoch_begin(number)
            logs = self._train_epoch(epoch)
            self._share_buffers()
            if session.validation is not None:
                validated = self._validate(session.validation, epoch)
                logs |= {f"val_{name}": value for name, value in validated.items()}
            callbacks.hooks.on_epoch_end(number, logs)
            stops = callbacks.agree_to_stop()
            self._scratch.publish()
            summary = summarize(callbacks.logs, session.validation is not None)
            session.end_epoch(summary, self._checkpoint, stops or epoch + 1 == session.plan.epochs)
            if stops:
                break
        # These may change the weights, for the result but not for a fit that goes on from the checkpoint.
        self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
        callbacks.hooks.on_train_end(callbacks.logs or session.outcome.history[-1]["logs"])
        if chosen := callbacks.chosen_weights():
            self._learner.set_weights(chosen)
        self._scratch.publish()

    def _load(self) -> Mapping[str, Any]:
        """Return the checkpoint to go on from, less the ranks' own parts unless those still apply."""
        plan = self._session.plan
        if (packed := plan.resume_from or plan.weights_from) is None:
            return {}
        with self._session.resuming():
            position, saved = checkpoint.decode(packed)
            if plan.resume_from is None:
                self._learner.set_weights(saved["model"])
                return {}
            self._learner.load(saved)
        if len(saved["ranks"]) != size() or position.seed != plan.start.seed:
            del saved["ranks"]
        return saved

    def _train_epoch(self, epoch: int) -> dict[str, Any]:
        session, callbacks, figures = self._session, self._callbacks, Figures(self._model, "train_step")
        backend.set_training(self._model, True)
        workers, loss, first = size(), 0.0, session.saved_step + 1
        for step, (batch, rows, share) in enumerate(session.training.epoch(), first):
            data = self._learner.data_of(batch if rows else self._stand_in)
            if step == first > 1:
                self._resume_within_epoch(figures, data)
            if callbacks.watch_batches:
                callbacks.hooks.on_train_batch_begin(step - 1)
            self._hook.reducer.weight = share * workers
            if rows:
                logs = self._take(self._train_step, data)
                check_finite(loss := figures.add(logs, rows), "loss", step, epoch)
            else:
                logs = self._take_without_trace(figures, data)
            if not self._hook.was_reached:
                raise ValueError("the model's train_step must update the weights through self.optimizer")
            session.stepped(step, loss * figures.rows, figures.rows)
            if callbacks.watch_batches:
                callbacks.hooks.on_train_batch_end(step - 1, logs)
                if callbacks.agree_to_stop():
                    break
            if session.checkpoint_is_due(step):
                self._check_weights(step, epoch)
                own = {"figures": figures.state(), "buffers": arrays.values_of(self._learner.buffers())}
                session.save_step(step, functools.partial(self._checkpoint, own=own))
        self._check_weights(step, epoch)
        return figures.over_all_ranks()

    def _take(self, step: Step, data: tuple[Any, ...]) -> dict[str, Any]:
        try:
            return step(data)
        except Exception:
            if (failure := self._hook.reducer.failure) is not None:
                raise failure from None  # as it was raised, so that a lost peer gets the blame
            raise

    def _take_without_trace(self, figures: Figures, data: tuple[Any, ...]) -> dict[str, Any]:
        """Only `train_step` knows how it updates, so a rank without rows takes it too, at weight 0."""
        buffers = self._learner.buffers()
        before, values = figures.state(), arrays.values_of(buffers)
        logs = self._take(self._train_step, data)
        figures.load(before)
        arrays.assign(buffers, values)
        return logs

    def _validate(self, validation: Passes, epoch: int) -> dict[str, Any]:
        callbacks, figures = self._callbacks, Figures(self._model, "test_step")
        backend.set_training(self._model, False)
        callbacks.hooks.on_test_begin()
        for step, (batch, rows, _) in enumerate(validation.epoch(), 1):
            logs: dict[str, Any] = {}
            if callbacks.watch_batches:
                callbacks.hooks.on_test_batch_begin(step - 1)
            if rows:
                logs = self._test_step(self._learner.data_of(batch))
                check_finite(figures.add(logs, rows), "validation loss", step, epoch)
            if callbacks.watch_batches:
                callbacks.hooks.on_test_batch_end(step - 1, logs)
        logs = figures.over_all_ranks()
        callbacks.hooks.on_test_end(logs)
        return logs

    def _share_buffers(self) -> None:
        """Copy them from the rank with the most rows. Not every buffer can be averaged."""
        if buffers := self._learner.buffers():
            rows = allgather_object(sum(self._session.training.rows_by_step))
            broadcast_variables(buffers, rows.index(max(rows)))

    def _checkpoint(self, position: Position, own: Mapping[str, Any] | None = None) -> bytes | None:
        by_rank = allgather_object({**(own or {}), "random": randomness.state_of(self._model, self._gpu)})
        if rank() != 0:
            return None
        state = self._learner.state() | {"callbacks": self._callbacks.state(), "ranks": by_rank}
        return checkpoint.encode(state, position)

    def _resume(self, again: bool) -> None:
        """Called once the callbacks have begun, which resets them. `again` undoes what they did in that."""
        if again:
            self._learner.load(self._saved)
        self._callbacks.load(self._saved["callbacks"], self._session.plan.keeps_best)
        if "ranks" in self._saved:
            randomness.restore(self._saved["ranks"][rank()]["random"], self._model, self._gpu)

    def _resume_within_epoch(self, figures: Figures, data: tuple[Any, ...]) -> None:
        self._hook.reducer.weight = 0.0
        self._take(self._train_step, data)  # which makes the metrics' variables; all else is put back
        self._resume(again=True)
        own = self._saved["ranks"][rank()]
        figures.load(own["figures"])
        arrays.assign(self._learner.buffers(), own["buffers"])

    def _finite_weights(self) -> set[int]:
        """Return the positions of those that are finite throughout. Some keep infinities on purpose."""
        return {i for i, each in enumerate(self._model.weights) if np.isfinite(arrays.to_array(each)).all()}

    def _check_weights(self, step: int, epoch: int) -> None:
        barrier()  # a rank whose loss has spoilt every rank's weights says so, and does not arrive
        if spoilt := self._finite - self._finite_weights():
            path = self._model.weights[min(spoilt)].path
            raise FloatingPointError(
                f"the weight {path!r} is not finite after step {step} of epoch {epoch + 1}"
            )

"""The training loop for a torch module."""

import dataclasses
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._estimator.checkpoint import Position
from roundel._estimator.passes import Passes
from roundel._estimator.procedure import Session
from roundel._estimator.torch import modules, pickling, ranks, state
from roundel._estimator.torch.monitor import Monitor
from roundel._estimator.torch.objective import Objective
from roundel._estimator.torch.rates import Rates
from roundel._estimator.torch.updates import CustomUpdates, Updates, find_stand_in
from roundel._runtime.compression import Compressor
from roundel._runtime.state import rank, size
from roundel.torch import DistributedOptimizer


@dataclasses.dataclass(kw_only=True)
class TorchTrainer:
    """A model with all that trains it. Every rank unpickles the same one, so they start equal."""

    model: nn.Module
    optimizer: Optimizer
    objective: Objective
    monitor: Monitor
    scheduler: LRScheduler | None
    scheduler_interval: str
    batches_per_update: int
    minibatch_fn: Callable[..., Any] | None
    compression: Compressor
    callbacks: Sequence[Callable[..., Any]]
    use_gpu: bool | None
    random_states: Sequence[torch.Tensor] = ()  # by rank, from the checkpoint being resumed
    random_seed: int | None = None  # what those states came from

    def copy(self) -> "TorchTrainer":
        return _assemble(pickling.clone(self.model, vars(self)))

    def restore(self, checkpoint: bytes) -> Position:
        position, saved = state.restore(checkpoint, self.model, self.optimizer, self.scheduler)
        self.random_states, self.random_seed = saved["random_states"], position.seed
        self.monitor.resume(saved.get("best"))
        return position

    def check(self, session: Session) -> None:
        ranks.check_device(self.use_gpu)
        modules.check_batch_norm(self.model.train(), session.training.rows_by_step, session.plan.batch_size)

    def train(self, session: Session) -> None:
        with torch.random.fork_rng(devices=[]):  # Spark reuses its workers
            torch.manual_seed(session.plan.start.seed)  # whatever a loss constructor draws, all ranks do
            updates = self._prepare(session)
            rates = Rates(self.optimizer, session.lr_scale, self.scheduler, self.scheduler_interval)
            finite = modules.finite_parameters(self.model)
            ranks.seed(session.plan, self.random_states, self.random_seed)
            for epoch in range(session.plan.epochs):
                rates.start_epoch()
                summary = {"train": self._train_epoch(session, updates, rates)}
                if spoilt := finite - modules.finite_parameters(self.model):
                    raise FloatingPointError(
                        f"the parameter {min(spoilt)!r} is not finite after step {session.training.steps} "
                        f"of epoch {epoch + 1}"
                    )
                ranks.synchronize_buffers(self.model, sum(session.training.rows_by_step))
                if session.validation is not None:
                    summary["validation"] = self._validate(session, session.validation)
                rates.end_epoch(self.monitor.value(summary))
                stops = self.monitor.judge(summary, session.position().epochs, self.model, rank() == 0)
                for callback in self.callbacks:
                    callback(self.model, {"epoch": epoch, **summary})
                session.end_epoch(summary, self._checkpoint(session))
                if stops:
                    break
        session.outcome.output_sizes = self.objective.output_sizes

    def _prepare(self, session: Session) -> Updates:
        named, each = self.model.named_parameters(), self.batches_per_update
        optimizer = DistributedOptimizer(self.optimizer, named, self.compression, each)
        self.objective.construct(
            model=self.model,
            optimizer=optimizer,
            label_columns=self.objective.labels,
            batch_size=session.plan.batch_size,
            epochs=session.plan.epochs,
        )
        if self.minibatch_fn is None:
            return Updates(self.model, optimizer, self.objective, each)
        stand_in = find_stand_in(session.training)
        return CustomUpdates(self.model, optimizer, self.objective, each, self.minibatch_fn, stand_in)

    def _train_epoch(self, session: Session, updates: Updates, rates: Rates) -> dict[str, Any]:
        self.model.train()
        sums, seen, workers, last = self.objective.new_sums(), 0, size(), session.training.steps
        for step, (batch, rows, share) in enumerate(session.training.epoch(), 1):
            if taken := updates.take(step - 1, batch, share * workers):
                _check_finite(taken[2], "loss", step, session)
                self.objective.record(*taken, rows, sums)
                seen += rows
            if step % self.batches_per_update == 0 or step == last:
                updates.update(step == last)
                rates.updated()
            session.stepped(step, sums[0], seen)
        return self.objective.summarize(session.means(sums, seen))

    @torch.no_grad()
    def _validate(self, session: Session, validation: Passes) -> dict[str, Any]:
        self.model.eval()
        objective, sums, seen = self.objective, self.objective.new_sums(), 0
        for step, (batch, rows, _) in enumerate(validation.epoch(), 1):
            if rows:
                inputs, labels, sample_weights = objective.unpack(batch)
                outputs, labels = objective.align(self.model(*inputs), labels)
                loss = float(objective.loss(outputs, labels, sample_weights))
                _check_finite(loss, "validation loss", step, session)
                objective.record(outputs, labels, loss, rows, sums)
                seen += rows
        return objective.summarize(session.means(sums, seen))

    def _checkpoint(self, session: Session) -> bytes | None:
        random_states = ranks.random_states()
        if rank() != 0:
            return None
        contents = state.state_of(self.model, self.optimizer, self.scheduler)
        contents["random_states"] = random_states
        if self.monitor.best is not None:
            contents["best"] = self.monitor.best
        return state.encode(contents, session.position())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (pickling.dumps(self.model, vars(self)),)


def _check_finite(loss: float, what: str, step: int, session: Session) -> None:
    if not math.isfinite(loss):
        epoch = len(session.outcome.history) + 1
        raise FloatingPointError(f"the {what} is {loss} at step {step} of epoch {epoch}")


def _unpickle(pickled: bytes) -> TorchTrainer:
    return _assemble(pickle.loads(pickled))


def _assemble(copied: dict[str, Any]) -> TorchTrainer:
    trainer = TorchTrainer(**copied)
    modules.bind(trainer.optimizer, trainer.model)
    return trainer

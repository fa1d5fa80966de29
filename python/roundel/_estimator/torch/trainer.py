"""The training loop for a torch module."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._data.device import Destination
from roundel._engine.failure import InputError
from roundel._estimator import stateful_metrics
from roundel._estimator.guards import check_finite
from roundel._estimator.passes import Passes
from roundel._estimator.position import Position
from roundel._estimator.procedure import Session
from roundel._estimator.torch import agreement, changes, metrics, modules, optimizers, pickling, ranks, state
from roundel._estimator.torch.keeping import Keeper
from roundel._estimator.torch.monitor import Monitor
from roundel._estimator.torch.objective import Objective
from roundel._estimator.torch.rates import Rates
from roundel._estimator.torch.updates import ClosureUpdates, CustomUpdates, Updates
from roundel._runtime.compression import Compressor
from roundel._runtime.state import rank, size


@dataclasses.dataclass(kw_only=True)
class Parts:
    """A model with all that trains it. Every rank unpickles the same, so they start equal."""

    model: nn.Module
    optimizer: Optimizer
    loss: Any  # as it was given
    objective: Objective
    monitor: Monitor
    scheduler: LRScheduler | None
    scheduler_interval: str
    batches_per_update: int
    minibatch_fn: Callable[..., Any] | None
    compression: Compressor
    callbacks: Sequence[Callable[..., Any]]

    @property
    def users(self) -> tuple[Any, ...]:
        """The user's code that is called while the model trains."""
        objective = self.objective
        return objective.losses, objective.constructors, self.minibatch_fn, self.callbacks


@dataclasses.dataclass
class TorchTrainer:
    """The driver's handle on the parts, which a worker opens."""

    shipment: pickling.Shipment

    @functools.cached_property
    def _parts(self) -> Parts:
        parts = Parts(**self.shipment.open())
        modules.bind(parts.optimizer, parts.model, *parts.users)
        modules.start_training(parts.model)
        return parts

    def count_gpus(self) -> int:
        return torch.cuda.device_count()

    def position_of(self, checkpoint: bytes) -> Position:
        return state.decode(checkpoint)[0]

    def check(self, session: Session) -> None:
        parts = self._parts
        modules.check_batch_norm(parts.model, session.training.rows_by_step, session.plan.batch_size)
        if parts.minibatch_fn is not None and (tables := agreement.renormed_tables(parts.model)):
            raise ValueError(
                f"the embedding {min(tables)!r} has max_norm, which train_minibatch_fn cannot apply "
                "alike on several workers; use one worker, or Roundel's own training step"
            )

    def train(self, session: Session) -> bytes | None:
        device = ranks.choose_device(session.plan.use_gpu)
        with ranks.borrowing(device), stateful_metrics.over_all_ranks():
            torch.manual_seed(session.plan.start.seed)  # whatever a loss constructor draws, all ranks do
            fit = _Fit(self._parts, self.shipment, session, device)
            fit.run()
            return fit.result()


class _Fit:
    """One rank's training."""

    def __init__(
        self, parts: Parts, shipment: pickling.Shipment, session: Session, device: torch.device
    ) -> None:
        self._parts, self._shipment, self._session, self._device = parts, shipment, session, device
        self._model, self._objective, self._monitor = parts.model, parts.objective, parts.monitor
        model, optimizer, plan = parts.model, parts.optimizer, session.plan
        session.identify(**optimizers.describe(model, [optimizer], filter(None, [parts.scheduler])))
        session.identify(lr_scheduler_interval=parts.scheduler and parts.scheduler_interval)
        if device.type != "cpu":
            self._move()
        self._objective.construct(
            device,
            model=model,
            optimizer=optimizer,
            label_columns=self._objective.labels,
            batch_size=plan.batch_size,
            epochs=plan.epochs,
        )
        self._losses = nn.ModuleList(loss for loss in self._objective.losses if isinstance(loss, nn.Module))
        self._metrics = metrics.held_by(model, *parts.users)
        metrics.count_given_state_once(self._metrics)
        self._keeper = Keeper(model, optimizer, parts.scheduler, self._losses, self._metrics, device)
        self._best: nn.Module | None = None  # on rank 0, with keep_best
        self._saved = self._load()
        self._shape_lazy_layers()
        self._rates = Rates(optimizer, session.lr_scale, parts.scheduler, parts.scheduler_interval)
        self._updates = self._make_updates()
        ranks.start_generators(session, self._saved, device)

    def run(self) -> None:
        session, monitor = self._session, self._monitor
        for epoch in session.epochs():
            summary = {"train": self._train_epoch()}
            for module in (self._model, *([self._losses] if self._losses else [])):
                ranks.synchronize_buffers(module, sum(session.training.rows_by_step))
            if session.validation is not None:
                summary["validation"] = self._validate(session.validation)
            self._rates.end_epoch(monitor.value(summary))
            epochs = session.plan.first_epoch + epoch + 1
            if monitor.improves(summary, epochs) and monitor.keep_best:
                self._keep_best()
            self._call_back({"epoch": epoch, **summary})
            session.outcome.output_sizes = self._objective.output_sizes
            stops = monitor.stops(epochs)
            session.end_epoch(summary, self._checkpoint, stops or epoch + 1 == session.plan.epochs)
            if stops:
                break

    def result(self) -> bytes | None:
        """Return the fitted model's parameters on rank 0. Collective."""
        model, optimizer = self._model, self._parts.optimizer
        with metrics.merged(self._metrics):
            if rank() != 0:
                return None
            trained = optimizers.weights_of(optimizer)
            for weight in (*model.parameters(), *trained):
                weight.grad = None
            result = {"model": model, "optimizer": optimizer}
            if set(trained) - set(model.parameters()):  # so the loss has been trained too
                result["loss"] = self._parts.loss
            if self._best is None:
                return self._shipment.pack(result)
            # The optimizer and the loss refer to the model that is returned.
            best, last = dict(self._best.named_parameters()), model.named_parameters()
            pairs = [
                (each, best[name]) for name, each in last if name in best and best[name].shape == each.shape
            ]
            return self._shipment.pack(result | {"model": self._best}, [(model, self._best), *pairs])

    def _move(self) -> None:
        modules.move(self._model, self._device)
        optimizers.place_state(self._parts.optimizer)
        for passes in (self._session.training, self._session.validation):
            if passes is not None:
                passes.deliver_with(Destination(self._device, "torch").deliver)

    def _load(self) -> Mapping[str, Any]:
        """Return the contents of the checkpoint that this fit goes on from."""
        plan = self._session.plan
        if (checkpoint := plan.resume_from or plan.weights_from) is None:
            return {}
        with self._session.resuming():
            _, saved = state.decode(checkpoint)
            if plan.resume_from is None:
                self._model.load_state_dict(saved["model"])
                return {}
            self._monitor.resume(saved.get("best") if plan.keeps_best else None)
            if (best := self._monitor.best) and "model" in best and rank() == 0:
                self._best = self._shipment.clone({"model": self._model})["model"]
                if "changes" in best:
                    changes.redo(self._best, best["changes"], best["model"], torch.device("cpu"))
                else:
                    self._best.load_state_dict(best["model"])
            self._keeper.load(saved)
        return {key: value for key, value in saved.items() if key not in ("model", "optimizer", "best")}

    def _shape_lazy_layers(self) -> None:
        """Several ranks need the shapes before they average anything. They draw under one seed here."""
        if size() > 1 and any(map(nn.parameter.is_lazy, self._model.parameters())):
            training = self._session.training
            inputs, _, _ = self._objective.unpack(training.stand_in() or training.peek())
            with torch.no_grad(), modules.evaluating(self._model):
                self._model(*(tensor.to(self._device) for tensor in inputs))
            if lazy := [name for name, each in self._model.named_parameters() if nn.parameter.is_lazy(each)]:
                raise InputError(
                    f"the lazy parameter {lazy[0]!r} gets no shape from a call of the model in eval mode; "
                    "pass a batch through its layer first"
                )

    def _make_updates(self) -> Updates:
        parts, training = self._parts, self._session.training
        shared: dict[str, Any] = {
            name: getattr(parts, name)
            for name in ("model", "optimizer", "objective", "compression", "batches_per_update")
        }
        if parts.minibatch_fn is None:
            kind = ClosureUpdates if optimizers.needs_closure(parts.optimizer) else Updates
            return kind(**shared, rates=self._rates)
        if (stand_in := training.stand_in()) is not None:
            stand_in = {key: tensor.to(self._device) for key, tensor in stand_in.items()}
        return CustomUpdates(
            **shared, rates=self._rates, function=parts.minibatch_fn, stand_in=stand_in, steps=training.steps
        )

    def _train_epoch(self) -> dict[str, Any]:
        session, objective, updates, rates = self._session, self._objective, self._updates, self._rates
        workers, last, every = size(), session.training.steps, self._parts.batches_per_update
        sums, seen = self._resume_epoch() if session.saved_step else (objective.new_sums(), 0)
        finite = modules.finite_parameters(self._model)

        def record(step: int, rows: int, outputs: list[Tensor], labels: list[Tensor], loss: float) -> None:
            check_finite(loss, "loss", step, len(session.outcome.history))
            objective.record(outputs, labels, loss, rows, sums)

        updates.start_epoch()
        for step, (batch, rows, share) in enumerate(session.training.epoch(), session.saved_step + 1):
            updates.take(step - 1, batch, share * workers, functools.partial(record, step, rows))
            seen += rows
            if step % every == 0 or step == last:
                updates.update(step == last)
                rates.updated()
                if session.checkpoint_is_due(step):
                    self._check_weights(finite, step)
                    own = {"sums": sums, "rows": seen, "tallies": metrics.dump_tallies(objective.tallies())}
                    rates.divide()
                    session.save_step(step, functools.partial(self._checkpoint, mid_epoch=own))
                    rates.multiply()
            session.stepped(step, sums[0], seen)
        self._check_weights(finite, last)
        return objective.summarize(session.means(sums, seen), "train")

    def _resume_epoch(self) -> tuple[list[float], int]:
        own, sums = self._saved["mid_epoch"][rank()], self._objective.new_sums()
        ranks.load_buffers(self._model, own["buffers"])
        # An earlier fit may have had other metrics.
        if len(own["sums"]) == len(sums) and metrics.load_tallies(
            self._objective.tallies(), own.get("tallies", [])
        ):
            return own["sums"], own["rows"]
        return sums, 0

    @torch.no_grad()
    def _validate(self, validation: Passes) -> dict[str, Any]:
        objective, sums, seen = self._objective, self._objective.new_sums(), 0
        with (
            modules.evaluating(self._model),
            agreement.renorming_alike(agreement.renormed_tables(self._model)),
        ):
            for step, (batch, rows, _) in enumerate(validation.epoch(), 1):
                if rows:
                    inputs, labels, sample_weights = objective.unpack(batch)
                    outputs, labels = objective.align(self._model(*inputs), labels)
                    loss = float(objective.loss(outputs, labels, sample_weights))
                    check_finite(loss, "validation loss", step, len(self._session.outcome.history))
                    objective.record(outputs, labels, loss, rows, sums, "validation")
                    seen += rows
        return objective.summarize(self._session.means(sums, seen), "validation")

    def _keep_best(self) -> None:
        with metrics.merged(self._metrics):
            if rank() == 0:
                self._best = None  # so that there are never two copies
                self._best = best = self._shipment.clone({"model": self._model})["model"]
                best.zero_grad()
                if self._session.takes_checkpoints:
                    assert self._monitor.best is not None
                    self._monitor.best |= {
                        "model": state.weights_of(best),
                        "changes": self._keeper.changes.dump(),
                    }

    def _call_back(self, entry: dict[str, Any]) -> None:
        if not self._parts.callbacks:
            return
        modes = modules.modes_of(self._model)
        for callback in self._parts.callbacks:
            callback(self._model, entry)
        if not self._model.training:  # a callback has evaluated it
            modules.set_modes(modes)
        # What a callback draws, such as a new layer's weights, differs by rank.
        agreement.equalize(agreement.weights_of(self._model, self._parts.optimizer))
        ranks.synchronize_buffers(self._model, 0)

    def _check_weights(self, finite: set[str], step: int) -> None:
        if spoilt := modules.spoilt_parameter(self._model, finite):
            epoch = len(self._session.outcome.history) + 1
            raise FloatingPointError(
                f"the parameter {spoilt!r} is not finite after step {step} of epoch {epoch}"
            )

    def _checkpoint(self, position: Position, mid_epoch: Mapping[str, Any] | None = None) -> bytes | None:
        return self._keeper.encode(position, self._monitor.best, mid_epoch)

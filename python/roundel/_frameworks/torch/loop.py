"""The training loop for a torch module."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._comm.compression import Compressor
from roundel._comm.state import rank, size
from roundel._data.destinations import Destination
from roundel._fit import culprits
from roundel._fit.epochs import Batch, Passes
from roundel._fit.fit import Fit, Learnt, Saved, means
from roundel._fit.plan import Plan
from roundel._fit.state import FitState
from roundel._frameworks.torch import (
    agreement,
    changes,
    container,
    metrics,
    modules,
    optimizers,
    per_rank,
    pickling,
    sharing,
)
from roundel._frameworks.torch.calling import Arguments
from roundel._frameworks.torch.keeper import Keeper
from roundel._frameworks.torch.monitor import Monitor
from roundel._frameworks.torch.objective import Counted, Objective
from roundel._frameworks.torch.precision import Precision
from roundel._frameworks.torch.rates import Rates, takes_figure
from roundel._frameworks.torch.several import Optimizers
from roundel._frameworks.torch.updates import ClosureUpdates, CustomUpdates, Updates
from roundel._frameworks.torch.validation import measure, validate
from roundel._job.failure import InputError
from roundel._pickling import Pickled
from roundel.torch._shares import Shares


@dataclasses.dataclass(kw_only=True)
class Recipe:
    """A model with all that trains it. Every rank unpickles the same, so they start equal.

    Until a worker has built them, the first two and the scheduler may be functions.
    """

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
    precision: str | None
    max_norm: float | None
    compile_options: Mapping[str, Any] | None

    def check_together(self, plan: Plan, error: type[ValueError] = ValueError) -> None:
        """Refuse what this optimizer or this scheduler cannot do."""
        if self.scheduler_interval == "step" and takes_figure(self.scheduler):
            raise error(f"lr_scheduler_interval must be 'epoch' for {type(self.scheduler).__name__}")
        if self.precision == "fp16" and optimizers.needs_closure(self.optimizer):
            raise error(
                "precision='fp16' scales the loss, which an optimizer that takes a closure cannot undo"
            )
        if plan.virtual_workers and optimizers.needs_closure(self.optimizer):
            raise error(
                "virtual_workers cannot be used with an optimizer that takes a closure, such as LBFGS"
            )
        if self.minibatch_fn is not None and isinstance(self.optimizer, Optimizers):
            raise error("train_minibatch_fn takes one optimizer, not a list")

    @property
    def users(self) -> tuple[Any, ...]:
        """The user's code that is called while the model trains."""
        objective = self.objective
        return objective.losses, objective.constructors, self.minibatch_fn, self.callbacks


class TorchLoop:
    """One rank's training."""

    def __init__(self, recipe: Recipe, shipment: pickling.Shipment, fit: Fit, device: torch.device) -> None:
        self._recipe, self._shipment, self._fit, self._device = recipe, shipment, fit, device
        self._model, self._objective, self._monitor = recipe.model, recipe.objective, recipe.monitor
        model, optimizer, plan = recipe.model, recipe.optimizer, fit.plan
        fit.identify(**optimizers.describe(model, [optimizer], filter(None, [recipe.scheduler])))
        fit.identify(lr_scheduler_interval=recipe.scheduler and recipe.scheduler_interval)
        if device.type != "cpu":
            self._move()
        self._objective.construct(device, model, optimizer, plan)
        if recipe.minibatch_fn is None:
            self._objective.count_terms(None if plan.has_functions else fit.label_profiles)
        self._precision = Precision(recipe.precision, recipe.max_norm, device)
        self._losses = nn.ModuleList(loss for loss in self._objective.losses if isinstance(loss, nn.Module))
        self._metrics = metrics.held_by(model, *recipe.users)
        metrics.count_given_state_once(self._metrics)
        self._keeper = Keeper(
            model, optimizer, recipe.scheduler, self._losses, self._metrics, device, self._precision.scaler
        )
        self._best: nn.Module | None = None  # on rank 0, with keep_best
        self._saved = fit.restore(self._resume, lambda saved: model.load_state_dict(saved["model"]))
        self._shape_lazy_layers()
        self._rates = Rates(optimizer, fit.lr_scale, recipe.scheduler, recipe.scheduler_interval)
        self._updates = self._make_updates()
        per_rank.start_generators(fit, self._saved, device)
        fit.begin(self)

    def run(self) -> None:
        fit, monitor = self._fit, self._monitor
        for epoch in fit.epochs():
            summary = {"train": self._train_epoch()}
            for module in (self._model, *([self._losses] if self._losses else [])):
                per_rank.synchronize_buffers(module, sum(fit.training.rows_by_step))
            if fit.validation is not None:
                summary["validation"] = self._validate(fit.validation)
            self._rates.end_epoch(monitor.value(summary))
            epochs = fit.plan.first_epoch + epoch + 1
            if monitor.improves(summary, epochs) and monitor.keep_best:
                self._keep_best()
            self._call_back({"epoch": epoch, **summary})
            fit.outcome.output_sizes = self._objective.output_sizes
            if fit.end_epoch(summary, monitor.stops(epochs)):
                break

    def learn(self, batch: Batch) -> Learnt:
        step = self._fit.steps + 1
        self._take(step, batch)
        self._rows += batch.rows
        is_last = step == self._fit.training.steps
        if is_due := is_last or step % self._recipe.batches_per_update == 0:
            self._updates.update(is_last)
            self._rates.updated()
        return Learnt(self._objective.mean_loss(self._sums, self._rows), is_due)

    def spoilt_weights(self) -> list[str]:
        return modules.spoilt_parameters(self._model)

    def digest(self) -> object:
        return agreement.digests(agreement.weights_of(self._model, self._recipe.optimizer))

    def dump(self, state: FitState) -> bytes | None:
        if not state.epoch_step:
            return self._keeper.encode(state, self._monitor.best)
        self._updates.consolidate()
        tallies = metrics.dump_tallies(self._objective.tallies())
        self._rates.divide()
        own = {"sums": self._sums, "rows": self._rows, "tallies": tallies}
        checkpoint = self._keeper.encode(state, self._monitor.best, own)
        self._rates.multiply()
        return checkpoint

    def result(self) -> Pickled | None:
        """Return the fitted model's parameters on rank 0. Collective."""
        model = self._model
        with metrics.merged(self._metrics):
            if rank() != 0:
                return None
            result = modules.as_fitted(model, [self._recipe.optimizer], self._recipe.loss)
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
        optimizers.place_state(self._recipe.optimizer)
        for passes in (self._fit.training, self._fit.validation):
            if passes is not None:
                passes.deliver_with(Destination(self._device, "torch").deliver)

    def _resume(self, saved: Saved) -> None:
        self._monitor.resume(saved.pop("best", None) if self._fit.plan.keeps_best else None)
        if (best := self._monitor.best) and "model" in best and rank() == 0:
            self._best = self._shipment.clone({"model": self._model})["model"]
            if "changes" in best:
                changes.redo(self._best, best["changes"], best["model"], torch.device("cpu"))
            else:
                self._best.load_state_dict(best["model"])
        self._keeper.load(saved)
        del saved["model"], saved["optimizer"]

    def _shape_lazy_layers(self) -> None:
        """Several ranks need the shapes before they average anything. They draw under one seed here."""
        is_shared = size() > 1 or self._fit.plan.virtual_workers
        if is_shared and any(map(nn.parameter.is_lazy, self._model.parameters())):
            training = self._fit.training
            inputs, _, _ = self._objective.unpack(training.stand_in() or training.peek())
            with torch.no_grad(), modules.evaluating(self._model):
                args, keywords = inputs.to(self._device)
                self._model(*args, **keywords)
            if lazy := [name for name, each in self._model.named_parameters() if nn.parameter.is_lazy(each)]:
                raise InputError(
                    f"the lazy parameter {lazy[0]!r} gets no shape from a call of the model in eval mode; "
                    "pass a batch through its layer first"
                )

    def _make_updates(self) -> Updates:
        recipe, training = self._recipe, self._fit.training
        shared: dict[str, Any] = {
            name: getattr(recipe, name)
            for name in ("model", "optimizer", "objective", "compression", "batches_per_update")
        }
        options = recipe.compile_options
        shared["network"] = recipe.model if options is None else torch.compile(recipe.model, **options)
        shared["precision"] = self._precision
        if recipe.minibatch_fn is None:
            kind = ClosureUpdates if optimizers.needs_closure(recipe.optimizer) else Updates
            return kind(**shared, rates=self._rates)
        if (stand_in := training.stand_in()) is not None:
            stand_in = Arguments([], stand_in).to(self._device).keywords
        return CustomUpdates(
            **shared, rates=self._rates, function=recipe.minibatch_fn, stand_in=stand_in, steps=training.steps
        )

    def _train_epoch(self) -> dict[str, Any]:
        fit, objective = self._fit, self._objective
        self._sums, self._rows = self._resume_epoch() if fit.steps else (objective.new_sums(), 0)
        self._updates.start_epoch()
        self._updates.shares = self._choose_shares()
        for batch in fit.training.epoch():
            fit.step(batch)
        fit.check_weights()
        return objective.summarize(means(self._sums, self._rows), "train")

    def _choose_shares(self) -> Shares | None:
        fit, recipe = self._fit, self._recipe
        steps = min(fit.training.steps, fit.plan.checkpoint_steps or fit.training.steps)
        is_plain = (
            recipe.minibatch_fn is None and recipe.precision != "fp16" and not self._objective.constructors
        )
        if size() == 1 or not is_plain or steps < sharing.FEWEST_UPDATES * recipe.batches_per_update:
            return None
        each_step = recipe.scheduler if recipe.scheduler_interval == "step" else None
        return sharing.shares_for(self._model, recipe.optimizer, each_step)

    def _take(self, step: int, batch: Batch) -> None:
        self._updates.take(step - 1, batch.data, batch.weight, functools.partial(self._record, step, batch))

    def _record(
        self,
        step: int,
        batch: Batch,
        outputs: list[Tensor],
        labels: list[Tensor],
        loss: float,
        counted: Counted,
    ) -> None:
        self._check(step, batch, loss)
        self._objective.record(outputs, labels, loss, batch.rows, self._sums, counted=counted)

    def _check(self, step: int, batch: Batch, loss: float, is_training: bool = True) -> None:
        self._fit.check_loss(
            loss, step, lambda: culprits.describe(batch.data, batch.rows, self._loss_of), is_training
        )

    @torch.no_grad()
    def _loss_of(self, row: dict[str, Any]) -> float:
        with modules.evaluating(self._model):
            return measure(self._model, self._objective, self._precision, Batch(row, 1, 1.0))

    def _resume_epoch(self) -> tuple[list[float], int]:
        own, sums = self._saved["mid_epoch"][rank()], self._objective.new_sums()
        per_rank.load_buffers(self._model, own["buffers"])
        # An earlier fit may have had other metrics.
        if len(own["sums"]) == len(sums) and metrics.load_tallies(
            self._objective.tallies(), own.get("tallies", [])
        ):
            return own["sums"], own["rows"]
        return sums, 0

    def _validate(self, validation: Passes) -> dict[str, Any]:
        check = functools.partial(self._check, is_training=False)
        return validate(self._model, self._objective, validation, self._precision, check)

    def _keep_best(self) -> None:
        with metrics.merged(self._metrics):
            if rank() == 0:
                self._best = None  # so that there are never two copies
                self._best = best = self._shipment.clone({"model": self._model})["model"]
                best.zero_grad()
                if self._fit.plan.takes_checkpoints:
                    assert self._monitor.best is not None
                    self._monitor.best |= {
                        "model": container.weights_of(best),
                        "changes": self._keeper.changes.dump(),
                    }

    def _call_back(self, entry: dict[str, Any]) -> None:
        if not self._recipe.callbacks:
            return
        modes = modules.modes_of(self._model)
        for callback in self._recipe.callbacks:
            callback(self._model, entry)
        if not self._model.training:  # a callback has evaluated it
            modules.set_modes(modes)
        # What a callback draws, such as a new layer's weights, differs by rank.
        agreement.equalize(agreement.weights_of(self._model, self._recipe.optimizer))
        per_rank.synchronize_buffers(self._model, 0)

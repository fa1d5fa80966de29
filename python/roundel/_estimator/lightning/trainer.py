"""A module with all that trains it, on its way to the workers and on each of them."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from roundel._engine.failure import InputError
from roundel._estimator import stateful_metrics
from roundel._estimator.lightning import arguments, checkpoint
from roundel._estimator.lightning.keeping import Keeper, KeepingStrategy
from roundel._estimator.lightning.packages import derive, find, uncompiled
from roundel._estimator.lightning.plain import Caller, PlainModule
from roundel._estimator.lightning.run import Epochs, Run
from roundel._estimator.lightning.strategy import BASE
from roundel._estimator.plan import Plan
from roundel._estimator.position import Position
from roundel._estimator.procedure import Session
from roundel._estimator.scratch import Scratch, scratch_folder
from roundel._estimator.torch import agreement, metrics, modules, optimizers, pickling, ranks
from roundel._estimator.torch.objective import Objective
from roundel._runtime.compression import Compressor


@dataclasses.dataclass(kw_only=True)
class Parts:
    """`optimizer`, `loss` and `objective` come only with a plain module."""

    model: nn.Module
    optimizer: Optimizer | None
    loss: Any
    objective: Objective | None
    trainer_args: Mapping[str, Any]
    compression: Compressor
    terminate_on_nan: bool


@dataclasses.dataclass
class LightningTrainer:
    """The driver's handle on the parts, which a worker opens."""

    package: str
    shipment: pickling.Shipment

    @functools.cached_property
    def _parts(self) -> Parts:
        parts = Parts(**self.shipment.open())
        if parts.optimizer is not None and parts.objective is not None:
            modules.bind(parts.optimizer, parts.model, parts.objective.losses, parts.objective.constructors)
        modules.start_training(parts.model)
        return parts

    def count_gpus(self) -> int:
        return torch.cuda.device_count()

    def position_of(self, contents: bytes) -> Position:
        return checkpoint.decode(contents)[0]

    def check(self, session: Session) -> None:
        model = self._parts.model
        modules.check_batch_norm(model, session.training.rows_by_step, session.plan.batch_size)
        if tables := agreement.renormed_tables(model):
            raise ValueError(
                f"the embedding {min(tables)!r} has max_norm, which Lightning cannot apply alike on "
                "several workers; use one worker, or TorchEstimator"
            )

    def train(self, session: Session) -> bytes | None:
        parts, plan, device = self._parts, session.plan, ranks.choose_device(session.plan.use_gpu)
        with (
            scratch_folder() as folder,
            ranks.borrowing(device),
            self._borrowed_process(plan),
            stateful_metrics.over_all_ranks(),
        ):
            torch.manual_seed(plan.start.seed)  # whatever is drawn while setting up, all ranks draw
            module, scratch = self._make_module(plan, device), Scratch(folder, session)
            held = metrics.held_by(parts.model, parts.trainer_args["callbacks"])
            metrics.count_given_state_once(held)
            keeper = Keeper(session, parts.model if parts.objective else uncompiled(parts.model))
            run = derive(self.package, Run, "Callback")(
                session, scratch, keeper, parts.objective, parts.terminate_on_nan
            )
            trainer = self._make_trainer(plan, run, keeper, scratch, device)
            trainer.fit(module, *Epochs.of(session, trainer, run), ckpt_path=keeper.path)
            scratch.publish()
            if not session.outcome.history and not plan.resume_from:
                raise InputError("trainer_args leave nothing to train: Lightning ran no epoch")
            if parts.objective:
                session.outcome.output_sizes = parts.objective.output_sizes or session.outcome.output_sizes
            with metrics.merged(metrics.held_by(parts.model)):
                return self._result(trainer, keeper) if trainer.is_global_zero else None

    def _result(self, trainer: Any, keeper: Keeper) -> bytes:
        keeper.take_best(trainer)
        model, used = self._parts.model, trainer.optimizers
        trained = [weight for optimizer in used for weight in optimizers.weights_of(optimizer)]
        for weight in (*model.parameters(), *trained):
            weight.grad = None
        result = {"model": model, "optimizer": used[0] if len(used) == 1 else list(used) or None}
        if set(trained) - set(model.parameters()):  # so the loss has been trained too
            result["loss"] = self._parts.loss
        return self.shipment.pack(result)

    def _make_trainer(
        self, plan: Plan, run: Run, keeper: Keeper, scratch: Scratch, device: torch.device
    ) -> Any:
        package = self.package
        kind = derive(package, KeepingStrategy, BASE)
        strategy = kind(scale_lr=plan.scale_lr, compression=self._parts.compression)
        strategy.keeper = keeper
        given = arguments.complete(package, self._parts.trainer_args, scratch, plan, device)
        callbacks = given.pop("callbacks")
        try:
            trainer = find(package, "Trainer")(strategy=strategy, callbacks=[run, *callbacks], **given)
        except (ValueError, find(package, "utilities.exceptions.MisconfigurationException")) as error:
            raise InputError(f"Lightning's Trainer refuses its arguments: {error}") from error
        for name in ("on_init_start", "on_init_end"):  # Lightning 1's
            for callback in callbacks:
                if hook := getattr(callback, name, None):
                    hook(trainer)
        return trainer

    def _make_module(self, plan: Plan, device: torch.device) -> Any:
        model, optimizer, objective = self._parts.model, self._parts.optimizer, self._parts.objective
        if objective is None:
            return model
        objective.construct(
            device,
            model=model,
            optimizer=optimizer,
            label_columns=objective.labels,
            batch_size=plan.batch_size,
            epochs=plan.epochs,
        )
        caller = Caller(model, [feature.column for feature in plan.features])
        return derive(self.package, PlainModule, "LightningModule")(caller, optimizer, objective)

    @contextlib.contextmanager
    def _borrowed_process(self, plan: Plan) -> Iterator[None]:
        """Spark reuses its workers, so what the fit sets for the whole process is put back."""
        rank_zero_only = find(self.package, "utilities.rank_zero_only")
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, rank_zero_only, "rank", rank_zero_only.rank)
            for name in () if plan.show_progress else (self.package, f"{self.package}.utilities.rank_zero"):
                logger = logging.getLogger(name)
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.WARNING)
            yield

"""A module with all that trains it, on the driver and on each worker."""

import contextlib
import dataclasses
import logging
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from roundel._engine.failure import InputError
from roundel._estimator.lightning import arguments, checkpoint
from roundel._estimator.lightning.packages import derive, find
from roundel._estimator.lightning.plain import Caller, PlainModule
from roundel._estimator.lightning.run import Epochs, EstimatorStrategy, Run
from roundel._estimator.lightning.strategy import BASE
from roundel._estimator.plan import Plan
from roundel._estimator.position import Position
from roundel._estimator.procedure import Session
from roundel._estimator.scratch import Scratch, scratch_folder
from roundel._estimator.torch import modules, pickling, ranks
from roundel._estimator.torch.objective import Objective
from roundel._runtime.compression import Compressor


@dataclasses.dataclass(kw_only=True)
class LightningTrainer:
    """`optimizer` and `objective` come only with a plain module."""

    package: str
    model: nn.Module
    optimizer: Optimizer | None
    objective: Objective | None
    trainer_args: Mapping[str, Any]
    compression: Compressor
    terminate_on_nan: bool
    is_result: bool = False  # the driver's copy, which has no Trainer to load a checkpoint for it
    optimizers: list[Optimizer] = dataclasses.field(default_factory=list)  # the result's
    saved: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    saved_seed: int | None = None

    def copy(self) -> "LightningTrainer":
        given = {"model": self.model, "optimizer": self.optimizer}
        copied = pickling.Shipment(given).clone(given)
        return _assemble(vars(self) | copied | {"is_result": True})

    def restore(self, contents: bytes) -> Position:
        position, saved = checkpoint.decode(contents)
        self.saved, self.saved_seed = saved, position.seed
        if self.is_result:
            self._load_weights(saved)
            self.optimizers = [self.optimizer] if self.optimizer else _optimizers_of(self.model)
            if self.optimizers:
                checkpoint.load_optimizers(saved, self.optimizers)
        return position

    def take_result(self) -> None:
        """Give the result the weights that a `ModelCheckpoint` chose, or else training's last."""
        if weights := (self.saved["best"] or {}).get("state_dict"):
            self._load_weights({**self.saved, "state_dict": weights})
        elif not self.saved["best"] and "result" in self.saved:
            self.model.load_state_dict(self.saved["result"], strict=False)

    def check(self, session: Session) -> None:
        if not self.model.training:  # the result of an earlier fit, say; layers frozen one by one stay so
            self.model.train()
        modules.check_batch_norm(self.model, session.training.rows_by_step, session.plan.batch_size)

    def train(self, session: Session) -> None:
        plan, device = session.plan, ranks.choose_device(session.plan.use_gpu)
        with (
            scratch_folder() as folder,
            ranks.borrowing(device),
            self._borrowed_process(plan),
        ):
            torch.manual_seed(plan.start.seed)  # whatever is drawn while setting up, all ranks draw
            scratch = Scratch(folder, session)
            held_out = session.validation and Epochs(session.validation, plan.validation_steps is not None)
            trainer = self._make_trainer(session, scratch, device)
            trainer.fit(
                self._make_module(plan, device),
                Epochs(session.training, runs_on=True),
                held_out,
                ckpt_path=(plan.file.path if plan.file else "the last checkpoint") if self.saved else None,
            )
            trainer.strategy.run.finish()
        if not session.outcome.history and not self.saved:
            raise InputError("trainer_args leave nothing to train: Lightning ran no epoch")
        if self.objective:
            session.outcome.output_sizes = self.objective.output_sizes

    def _make_trainer(self, session: Session, scratch: Scratch, device: torch.device) -> Any:
        package, plan = self.package, session.plan
        kind = derive(package, EstimatorStrategy, BASE)
        strategy = kind(scale_lr=plan.scale_lr, compression=self.compression)
        run = derive(package, Run, "Callback")
        strategy.run = run(session, scratch, self.saved, self.saved_seed, self.terminate_on_nan)
        given = arguments.complete(package, self.trainer_args, scratch, plan, device)
        callbacks = given.pop("callbacks")
        trainer = find(package, "Trainer")(strategy=strategy, callbacks=[strategy.run, *callbacks], **given)
        for name in ("on_init_start", "on_init_end"):  # Lightning 1's
            for callback in callbacks:
                if hook := getattr(callback, name, None):
                    hook(trainer)
        return trainer

    def _make_module(self, plan: Plan, device: torch.device) -> Any:
        if self.objective is None:
            return self.model
        self.objective.construct(
            device,
            model=self.model,
            optimizer=self.optimizer,
            label_columns=self.objective.labels,
            batch_size=plan.batch_size,
            epochs=plan.epochs,
        )
        caller = Caller(self.model, [feature.column for feature in plan.features])
        return derive(self.package, PlainModule, "LightningModule")(caller, self.optimizer, self.objective)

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

    def _load_weights(self, saved: dict[str, Any]) -> None:
        model: Any = self.model
        if self.objective is None:
            model.configure_model()
            if saved["state_dict"].keys() - model.state_dict().keys():
                with contextlib.suppress(RuntimeError):  # it may ask for a Trainer
                    model.setup("fit")
            saved = dict(saved)
            model.on_load_checkpoint(saved)
        model.load_state_dict(saved["state_dict"], strict=getattr(model, "strict_loading", True))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (pickling.dumps(vars(self)),)


def _optimizers_of(module: Any) -> list[Optimizer]:
    """Return the module's optimizers, or none if it cannot make them outside a Trainer."""
    from lightning_utilities.core.apply_func import apply_to_collection

    found: list[Optimizer] = []
    with contextlib.suppress(Exception):  # a real fault shows on the workers, with its traceback
        apply_to_collection(module.configure_optimizers(), Optimizer, found.append)
    return found


def _unpickle(pickled: bytes) -> LightningTrainer:
    return _assemble(pickle.loads(pickled))


def _assemble(copied: dict[str, Any]) -> LightningTrainer:
    trainer = LightningTrainer(**copied)
    if trainer.optimizer is not None:
        modules.bind(trainer.optimizer, trainer.model)
    return trainer

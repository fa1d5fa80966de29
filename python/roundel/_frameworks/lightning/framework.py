"""Lightning as a fit's framework."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from roundel._comm.compression import Compressor
from roundel._comm.state import rank
from roundel._fit.fit import Fit, Saved
from roundel._fit.plan import Plan
from roundel._fit.scratch import Scratch, scratch_folder
from roundel._fit.state import FitState
from roundel._frameworks.lightning import arguments, checkpoint
from roundel._frameworks.lightning.keeper import Keeper, KeepingStrategy
from roundel._frameworks.lightning.loop import Epochs, LightningLoop
from roundel._frameworks.lightning.packages import derive, find, package_of, put_back, uncompiled
from roundel._frameworks.lightning.plain import PlainModule
from roundel._frameworks.lightning.strategy import BASE
from roundel._frameworks.lightning.virtual import VirtualStrategy
from roundel._frameworks.torch import agreement, metrics, modules
from roundel._frameworks.torch.framework import ModuleFramework
from roundel._frameworks.torch.objective import Objective
from roundel._job.failure import InputError
from roundel._pickling import Pickled


@dataclasses.dataclass(kw_only=True)
class Recipe:
    """`optimizer`, `loss` and `objective` come only with a plain module."""

    model: nn.Module
    optimizer: Optimizer | None
    loss: Any
    objective: Objective | None
    trainer_args: Mapping[str, Any]
    compression: Compressor
    terminate_on_nan: bool


@dataclasses.dataclass
class LightningFramework(ModuleFramework):
    package: str

    def libraries(self) -> list[str]:
        return [*super().libraries(), self.package]

    def load(self, contents: bytes, /) -> tuple[FitState, Saved]:
        return checkpoint.decode(contents)

    def _open(self, objects: dict[str, Any], plan: Plan) -> Recipe:
        self._recipe = recipe = Recipe(**objects)
        if (package_of(recipe.model) is None) == (recipe.objective is None):  # a function has made it
            raise InputError(
                "model must give a LightningModule, or else a plain module with optimizer and loss"
            )
        self.package = package_of(recipe.model) or self.package
        if recipe.optimizer is not None and recipe.objective is not None:
            modules.bind(
                recipe.optimizer, recipe.model, recipe.objective.losses, recipe.objective.constructors
            )
        if tables := agreement.renormed_tables(recipe.model):
            raise InputError(
                f"the embedding {min(tables)!r} has max_norm, which Lightning cannot apply alike on "
                "several workers; use one worker, or TorchEstimator"
            )
        return recipe

    def _train(self, recipe: Recipe, fit: Fit, device: torch.device) -> Pickled | None:
        plan = fit.plan
        with scratch_folder() as folder, put_back(self.package, not plan.show_progress):
            module, scratch = self._make_module(fit, device), Scratch(folder, fit)
            metrics.count_given_state_once(
                held := metrics.held_by(recipe.model, recipe.trainer_args["callbacks"])
            )
            keeper = Keeper(fit, recipe.model if recipe.objective else uncompiled(recipe.model))
            loop = derive(self.package, LightningLoop, "Callback")(
                fit, scratch, keeper, recipe.objective, recipe.terminate_on_nan
            )
            trainer = self._make_trainer(plan, loop, keeper, scratch, device)
            trainer.strategy.held, trainer.strategy.on_loss = held, loop.check_loss
            trainer.fit(module, *Epochs.of(fit, trainer, loop), ckpt_path=keeper.path)
            scratch.publish()
            if not fit.outcome.history and not plan.resume_from:
                raise InputError("trainer_args leave nothing to train: Lightning ran no epoch")
            if recipe.objective:
                fit.outcome.output_sizes = recipe.objective.output_sizes or fit.outcome.output_sizes
            with metrics.merged(metrics.held_by(recipe.model)):
                if rank() != 0:
                    return None
                keeper.take_best(trainer)
                return self.shipment.pack(modules.as_fitted(recipe.model, trainer.optimizers, recipe.loss))

    def _make_trainer(
        self, plan: Plan, loop: LightningLoop, keeper: Keeper, scratch: Scratch, device: torch.device
    ) -> Any:
        package = self.package
        kind = derive(package, VirtualStrategy if plan.virtual_workers else KeepingStrategy, BASE)
        strategy = kind(scale_lr=plan.scale_lr, compression=self._recipe.compression)
        strategy.keeper, strategy.learning_rate = keeper, plan.learning_rate
        given = arguments.complete(package, self._recipe.trainer_args, scratch, plan, device)
        callbacks = given.pop("callbacks")
        if plan.virtual_workers and plan.is_restart:  # a newcomer would take those steps alone
            given["num_sanity_val_steps"] = 0
        try:
            trainer = find(package, "Trainer")(strategy=strategy, callbacks=[loop, *callbacks], **given)
        except (ValueError, find(package, "utilities.exceptions.MisconfigurationException")) as error:
            raise InputError(f"Lightning's Trainer refuses its arguments: {error}") from error
        for name in ("on_init_start", "on_init_end"):  # Lightning 1's
            for callback in callbacks:
                if hook := getattr(callback, name, None):
                    hook(trainer)
        return trainer

    def _make_module(self, fit: Fit, device: torch.device) -> Any:
        model, optimizer, objective = self._recipe.model, self._recipe.optimizer, self._recipe.objective
        if objective is None:
            return model
        objective.construct(device, model, optimizer, fit.plan)
        objective.count_terms(None if fit.plan.has_functions else fit.label_profiles)
        kind = derive(self.package, PlainModule, "LightningModule")
        return kind(model, optimizer, objective, bool(fit.plan.virtual_workers))

"""Torch as a fit's framework, and what Lightning shares of that."""

import abc
import dataclasses
from typing import Any

import torch

from roundel._fit import generators
from roundel._fit.fit import Fit, Saved
from roundel._fit.plan import Plan
from roundel._fit.state import FitState
from roundel._frameworks.torch import (
    agreement,
    building,
    container,
    modules,
    per_rank,
    pickling,
    stateful_metrics,
)
from roundel._frameworks.torch.loop import Recipe, TorchLoop
from roundel._frameworks.torch.virtual_loop import VirtualLoop
from roundel._frameworks.torch.virtual_steps import refuse_layers, threads
from roundel._job.failure import InputError
from roundel._pickling import Pickled


@dataclasses.dataclass
class ModuleFramework(abc.ABC):
    """The driver's handle on a module and all that trains it, which a worker opens."""

    shipment: pickling.Shipment

    def libraries(self) -> list[str]:
        # An optimizer imports torch's compiler.
        return ["torch._dynamo", type(self).__module__, "roundel._fit.shell"]

    def count_gpus(self) -> int:
        return torch.cuda.device_count()

    def run(self, fit: Fit) -> Pickled | None:
        objects = self.shipment.open()
        device = per_rank.choose_device(fit.plan.use_gpu)
        with per_rank.using(device), stateful_metrics.over_all_ranks(), threads(fit.plan.start.threads):
            torch.manual_seed(fit.plan.start.seed)  # whatever is drawn while setting up, all ranks draw
            generators.seed(fit.plan.start.seed)
            objects["model"] = model = building.build_model(objects["model"])
            if building.is_function(objects["optimizer"]):
                objects["optimizer"] = building.check_optimizer(objects["optimizer"](model), InputError)
            recipe = self._open(objects, fit.plan)
            del objects
            if fit.plan.virtual_workers:
                refuse_layers(model)
            modules.start_training(model)
            fit.check_batch_norms(modules.batch_norms(model))
            return self._train(recipe, fit, device)

    def fitted(self, result: Pickled, loss: Any) -> dict[str, Any]:
        """On the driver: return the fitted model's parameters, given rank 0's result and the given `loss`."""
        fitted = {"loss": loss} | self.shipment.unpack(result)
        fitted["model"].eval()
        return fitted

    @abc.abstractmethod
    def _open(self, objects: dict[str, Any], plan: Plan) -> Any:
        """Return the recipe, which has the `model`."""

    @abc.abstractmethod
    def _train(self, recipe: Any, fit: Fit, device: torch.device) -> Pickled | None: ...


class TorchFramework(ModuleFramework):
    def load(self, checkpoint: bytes) -> tuple[FitState, Saved]:
        return container.decode(checkpoint)

    def _open(self, objects: dict[str, Any], plan: Plan) -> Recipe:
        recipe = Recipe(**objects)
        modules.bind(recipe.optimizer, recipe.model, *recipe.users)
        make: Any = recipe.scheduler
        building.set_rate(
            plan.learning_rate, [recipe.optimizer], [] if building.is_function(make) else [make]
        )
        if building.is_function(make):
            recipe.scheduler = building.check_scheduler(make(recipe.optimizer), recipe.optimizer, InputError)
            if plan.learning_rate is not None:
                building.refuse_own_rates([recipe.optimizer], [recipe.scheduler])
        recipe.check_together(plan, InputError)
        if recipe.minibatch_fn is not None and (tables := agreement.renormed_tables(recipe.model)):
            raise InputError(
                f"the embedding {min(tables)!r} has max_norm, which train_minibatch_fn cannot apply "
                "alike on several workers; use one worker, or Roundel's own training step"
            )
        return recipe

    def _train(self, recipe: Recipe, fit: Fit, device: torch.device) -> Pickled | None:
        loop = (VirtualLoop if fit.plan.virtual_workers else TorchLoop)(recipe, self.shipment, fit, device)
        loop.run()
        return loop.result()

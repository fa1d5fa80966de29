"""The parameters that are particular to torch, and their checks."""

import dataclasses
from collections.abc import Sequence
from numbers import Real
from typing import Any

import pyarrow as pa
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._comm.compression import check_compression
from roundel._fit.estimator import Estimator
from roundel._fit.parameters import checks
from roundel._fit.parameters.fields import parameter, replaced, with_accessors
from roundel._fit.plan import Plan
from roundel._frameworks.torch import keeper, optimizers, pickling, saving
from roundel._frameworks.torch.framework import TorchFramework
from roundel._frameworks.torch.loop import Recipe
from roundel._frameworks.torch.model import TorchModel
from roundel._frameworks.torch.modules import check_global_hooks, check_module, twins
from roundel._frameworks.torch.monitor import Monitor
from roundel._frameworks.torch.objective import Objective, check_losses
from roundel._frameworks.torch.rates import takes_figure
from roundel.torch._optimizer import Distributed

_SENT = (
    *("model", "optimizer", "lr_scheduler", "loss", "loss_constructors", "metrics"),
    *("train_minibatch_fn", "gradient_compression", "callbacks"),
)


@with_accessors
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class TorchEstimator(Estimator[TorchFramework, TorchModel]):
    """Trains a `torch.nn.Module` on a frame, data-parallel, with the parameters of Horovod's estimator.

    `model`, `optimizer`, `loss`, `feature_cols`, `input_shapes` and `label_cols` are required by `fit`.
    Each keyword is an attribute too, and has Horovod's getter and setter, such as `setBatchSize`.
    """

    __module__ = "roundel"
    _saved_as = "TorchEstimator"
    _freeze, _thaw = staticmethod(saving.freeze), staticmethod(saving.thaw)
    _run_prefix = "pytorch"

    model: nn.Module | None = parameter("the module to train; it takes one argument for each feature")
    optimizer: Optimizer | None = parameter("an optimizer over the model's parameters")
    loss: Any = parameter("a function of (output, label) for all labels, or a list with one for each")
    loss_weights: Sequence[float] | None = parameter("each loss's weight; by default 1 / number of labels")
    metrics: Sequence[Any] = parameter("groups of functions of (output, label), each given as loss is", [])
    loss_constructors: Any = parameter("functions that make the losses on each worker, in place of loss")
    backward_passes_per_step: int = parameter("the batches whose gradients make one update", 1)
    train_minibatch_fn: Any = parameter("a function that replaces forward, backward and the update")
    gradient_compression: Any = parameter("how gradients travel, such as Compression.fp16")
    lr_scheduler: LRScheduler | None = parameter("a learning-rate scheduler, built on the optimizer")
    lr_scheduler_interval: str = parameter("whether it steps after each 'epoch' or each 'step'", "epoch")
    monitor: str = parameter("the figure that judges an epoch: 'loss', or a metric's name", "loss")
    monitor_mode: str = parameter("whether its 'min' or its 'max' is best", "min")
    early_stopping_patience: int | None = parameter("the epochs without improvement after which to stop")
    early_stopping_min_delta: float = parameter("what a change must exceed to be an improvement", 0.0)
    keep_best: bool = parameter("whether the result is the best epoch's model, not the last's", False)
    callbacks: Sequence[Any] = parameter("functions of (model, history entry), called after each epoch", [])

    continuous_cols: Any = replaced("list the columns in feature_cols")
    categorical_cols: Any = replaced("list the columns in feature_cols, with 'int64' in input_dtypes")

    def _make_framework(self, plan: Plan) -> TorchFramework:
        recipe = self._make_recipe(plan)
        # Whatever could not be sent to the workers, or kept in a checkpoint, is named now.
        pickling.dumps({"transformation_fn": self.transformation_fn})
        shipment = pickling.Shipment(vars(recipe), {name: getattr(self, name) for name in _SENT})
        twins(recipe.optimizer, recipe.model, *recipe.users)
        if plan.takes_checkpoints:
            keeper.state_of(recipe.model, recipe.optimizer, recipe.scheduler)
        return TorchFramework(shipment)

    def _make_recipe(self, plan: Plan) -> Recipe:
        model, optimizer = check_module(self.model), self.optimizer
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"optimizer must be an instance of torch.optim.Optimizer, not {optimizer!r}")
        if isinstance(optimizer, Distributed):
            raise ValueError("optimizer must not be a DistributedOptimizer: fit wraps it on each worker")
        check_global_hooks()
        if plan.checkpoint_steps and self.train_minibatch_fn is not None:
            raise ValueError(
                "checkpoint_every_n_steps cannot be used with train_minibatch_fn, "
                "which may hold gradients back between batches"
            )
        compression = check_compression("gradient_compression", self.gradient_compression)
        objective = self._make_objective(plan)
        return Recipe(
            model=model,
            optimizer=optimizer,
            loss=self.loss,
            objective=objective,
            monitor=self._make_monitor(plan, objective),
            scheduler=self._check_scheduler(optimizer),
            scheduler_interval=self.lr_scheduler_interval,
            batches_per_update=checks.whole("backward_passes_per_step", self.backward_passes_per_step),
            minibatch_fn=checks.function("train_minibatch_fn", self.train_minibatch_fn),
            compression=compression,
            callbacks=checks.function_list("callbacks", self.callbacks),
        )

    def _make_objective(self, plan: Plan) -> Objective:
        labels, weighted = [label.column for label in plan.labels], plan.sample_weight is not None
        weights = [1 / len(labels)] * len(labels) if self.loss_weights is None else self.loss_weights
        if not all(isinstance(weight, Real) for weight in checks.one_each("loss_weights", weights, labels)):
            raise ValueError(f"loss_weights must be numbers, not {weights!r}")
        if not isinstance(self.metrics, list | tuple):
            raise ValueError(f"metrics must be a list of groups of functions, not {self.metrics!r}")
        constructors = checks.function_list("loss_constructors", self.loss_constructors or [])
        if constructors and self.loss is not None:
            raise ValueError("give loss or loss_constructors, not both")
        return Objective(
            labels=labels,
            fixed_shapes=[label.shape is not None for label in plan.labels],
            losses=[] if constructors else check_losses("loss", self.loss, labels, weighted),
            constructors=constructors,
            loss_weights=[float(weight) for weight in weights],
            metric_groups=[checks.functions(f"metrics[{g}]", m, labels) for g, m in enumerate(self.metrics)],
            features=len(plan.features),
            weighted=weighted,
        )

    def _make_monitor(self, plan: Plan, objective: Objective) -> Monitor:
        figures = objective.figure_names(self.monitor)
        delta: Any = self.early_stopping_min_delta
        if not isinstance(delta, Real) or not float(delta) >= 0:
            raise ValueError(f"early_stopping_min_delta must be a number that is at least 0, not {delta!r}")
        return Monitor(
            name=checks.one_of("monitor", self.monitor, figures),
            side="train" if plan.validation is None else "validation",
            mode=checks.one_of("monitor_mode", self.monitor_mode, ["min", "max"]),
            patience=checks.optional_whole("early_stopping_patience", self.early_stopping_patience),
            min_delta=float(delta),
            keep_best=bool(self.keep_best),
        )

    def _check_scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        scheduler = self.lr_scheduler
        if scheduler is not None and (
            not isinstance(scheduler, LRScheduler) or scheduler.optimizer not in optimizers.within(optimizer)
        ):
            raise ValueError(
                f"lr_scheduler must be a scheduler that is built on optimizer, not {scheduler!r}"
            )
        if checks.one_of("lr_scheduler_interval", self.lr_scheduler_interval, ["epoch", "step"]) == "step":
            if takes_figure(scheduler):
                raise ValueError(f"lr_scheduler_interval must be 'epoch' for {type(scheduler).__name__}")
            if self.train_minibatch_fn is not None:
                raise ValueError("lr_scheduler_interval must be 'epoch' with train_minibatch_fn")
        return scheduler

    def _make_model(
        self, framework: TorchFramework, result: bytes, _: pa.Schema, /, **shared: Any
    ) -> TorchModel:
        return TorchModel(
            **framework.fitted(result, self.loss), loss_constructors=self.loss_constructors, **shared
        )

"""The parameters that are particular to torch, and their checks."""

import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import pyarrow as pa

from roundel._comm.compression import check_compression
from roundel._fit.estimator import Estimator
from roundel._fit.parameters import checks
from roundel._fit.parameters.fields import parameter, replaced, with_accessors
from roundel._fit.plan import Plan
from roundel._fit.preprocess import Preprocess
from roundel._frameworks.torch import keeper, pickling, saving
from roundel._frameworks.torch.building import check_optimizer, check_order, check_scheduler, is_function
from roundel._frameworks.torch.framework import TorchFramework
from roundel._frameworks.torch.loop import Recipe
from roundel._frameworks.torch.model import TorchModel
from roundel._frameworks.torch.modules import check_global_hooks, check_module, twins
from roundel._frameworks.torch.monitor import Monitor
from roundel._frameworks.torch.objective import Objective, is_models_own, make_objective, plan_for
from roundel._frameworks.torch.precision import DTYPES
from roundel._frameworks.torch.trial import try_batch
from roundel._job.engine import Source

_SENT = (
    *("model", "optimizer", "lr_scheduler", "loss", "loss_constructors", "metrics"),
    *("train_minibatch_fn", "gradient_compression", "callbacks"),
)


@with_accessors
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class TorchEstimator(Estimator[TorchFramework, TorchModel]):
    """Trains a `torch.nn.Module` on a frame, data-parallel, with the parameters of Horovod's estimator.

    `model`, `optimizer`, `loss`, `feature_cols` and `label_cols` are required by `fit`.
    Each keyword is an attribute too, and has Horovod's getter and setter, such as `setBatchSize`.
    """

    __module__ = "roundel"
    _saved_as = "TorchEstimator"
    _freeze, _thaw = staticmethod(saving.freeze), staticmethod(saving.thaw)
    _run_prefix = "pytorch"

    model: Any = parameter("the module to train, or a function that makes it on each worker")
    optimizer: Any = parameter("an optimizer, a list of them, or a function of the model that makes either")
    loss: Any = parameter("a function of (output, label), a list with one for each label, or 'model'")
    loss_weights: Sequence[float] | None = parameter("each loss's weight; by default 1 / number of labels")
    metrics: Any = parameter(
        "torchmetrics objects or functions of (output, label): a dict by name, or a list", []
    )
    loss_constructors: Any = parameter("functions that make the losses on each worker, in place of loss")
    backward_passes_per_step: int = parameter("the batches whose gradients make one update", 1)
    train_minibatch_fn: Any = parameter("a function that replaces forward, backward and the update")
    gradient_compression: Any = parameter("how gradients travel, such as Compression.fp16")
    lr_scheduler: Any = parameter("a scheduler built on the optimizer, or a function of that which makes one")
    lr_scheduler_interval: str = parameter("whether it steps after each 'epoch' or each 'step'", "epoch")
    precision: str | None = parameter("'bf16' or 'fp16' for autocast, the second with loss scaling")
    clip_grad_norm: float | None = parameter("the largest norm of the gradient over all workers")
    compile: Any = parameter("whether to train through torch.compile, or a dict of its options", False)
    monitor: str = parameter("the figure that judges an epoch: 'loss', or a metric's name", "loss")
    monitor_mode: str = parameter("whether its 'min' or its 'max' is best", "min")
    early_stopping_patience: int | None = parameter("the epochs without improvement after which to stop")
    early_stopping_min_delta: float = parameter("what a change must exceed to be an improvement", 0.0)
    keep_best: bool = parameter("whether the result is the best epoch's model, not the last's", False)
    callbacks: Sequence[Any] = parameter("functions of (model, history entry), called after each epoch", [])

    continuous_cols: Any = replaced("list the columns in feature_cols")
    categorical_cols: Any = replaced("list the columns in feature_cols, with 'int64' in input_dtypes")

    def _label_names(self) -> list[str]:
        is_made = is_models_own(self.loss) and self.label_cols is None and Preprocess.of(self.preprocess).rest
        return [] if is_made else super()._label_names()

    def _plan(self, run_id: str) -> Plan:
        return plan_for(super()._plan(run_id), self.loss)

    def _make_framework(self, plan: Plan) -> TorchFramework:
        recipe = self._make_recipe(plan)
        # Whatever could not be sent to the workers, or kept in a checkpoint, is named now.
        check_functions(self)
        shipment = pickling.Shipment(vars(recipe), {name: getattr(self, name) for name in _SENT})
        if not is_function(self.optimizer):
            twins(recipe.optimizer, recipe.model, *recipe.users)
            if plan.takes_checkpoints:
                keeper.state_of(
                    recipe.model,
                    recipe.optimizer,
                    None if is_function(self.lr_scheduler) else recipe.scheduler,
                )
        return TorchFramework(shipment)

    def _try_one_batch(self, plan: Plan, source: Source) -> None:
        if not (
            is_function(self.model) or plan.has_functions or self.train_minibatch_fn or self.loss_constructors
        ):
            try_batch(self.model, make_objective(plan, self), plan, source)

    def _make_recipe(self, plan: Plan, prefers_names: bool = False) -> Recipe:
        model, optimizer, scheduler = self.model, self.optimizer, self.lr_scheduler
        model = model if is_function(model) else check_module(model)
        check_order(model=model, optimizer=optimizer, lr_scheduler=scheduler)
        if not is_function(optimizer):
            optimizer = check_optimizer(optimizer)
            scheduler = scheduler if is_function(scheduler) else check_scheduler(scheduler, optimizer)
        check_global_hooks()
        self._check_minibatch_fn(plan)
        if not isinstance(self.compile, bool | Mapping):
            raise ValueError(
                f"compile must be True, or a dict of torch.compile's options, not {self.compile!r}"
            )
        objective = make_objective(plan, self, prefers_names)
        recipe = Recipe(
            model=model,
            optimizer=optimizer,
            loss=self.loss,
            objective=objective,
            monitor=self._make_monitor(plan, objective),
            scheduler=scheduler,
            scheduler_interval=checks.one_of(
                "lr_scheduler_interval", self.lr_scheduler_interval, ["epoch", "step"]
            ),
            batches_per_update=checks.whole("backward_passes_per_step", self.backward_passes_per_step),
            minibatch_fn=checks.function("train_minibatch_fn", self.train_minibatch_fn),
            compression=check_compression("gradient_compression", self.gradient_compression),
            callbacks=checks.function_list("callbacks", self.callbacks),
            precision=None
            if self.precision is None
            else checks.one_of("precision", self.precision, [*DTYPES]),
            max_norm=checks.positive("clip_grad_norm", self.clip_grad_norm),
            compile_options=self.compile
            if isinstance(self.compile, Mapping)
            else {}
            if self.compile
            else None,
        )
        if not is_function(optimizer) and not is_function(scheduler):
            recipe.check_together(plan)
        return recipe

    def _check_minibatch_fn(self, plan: Plan) -> None:
        if self.train_minibatch_fn is None:
            return
        if plan.virtual_workers:
            raise ValueError(
                "virtual_workers cannot be used with train_minibatch_fn, which takes its own steps"
            )
        if plan.checkpoint_steps:
            raise ValueError(
                "checkpoint_every_n_steps cannot be used with train_minibatch_fn, "
                "which may hold gradients back between batches"
            )
        if self.lr_scheduler_interval == "step":
            raise ValueError("lr_scheduler_interval must be 'epoch' with train_minibatch_fn")
        if self.precision or self.clip_grad_norm or is_models_own(self.loss):
            raise ValueError(
                "train_minibatch_fn is the whole step, so precision, clip_grad_norm and loss='model' "
                "would have no effect"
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

    def _make_model(
        self, framework: TorchFramework, result: Any, _: pa.Schema, /, **shared: Any
    ) -> TorchModel:
        fitted = TorchModel(**framework.fitted(result, self.loss), **objective_of(self), **shared)
        fitted._free_lengths(self.input_shapes)
        return fitted


def check_functions(estimator: Estimator[Any, Any]) -> None:
    names = ("transformation_fn", "preprocess", "augment", "postprocess")
    pickling.dumps({name: getattr(estimator, name) for name in names})


def objective_of(estimator: Any) -> dict[str, Any]:
    """Return what a fitted model needs to evaluate, besides the loss."""
    return {
        name: getattr(estimator, name) or None for name in ("loss_constructors", "loss_weights", "metrics")
    }

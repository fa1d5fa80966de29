"""The parameters that are particular to Lightning, and their checks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from torch import nn

from roundel._comm.compression import check_compression
from roundel._fit.estimator import Estimator
from roundel._fit.parameters import checks
from roundel._fit.parameters.fields import parameter, replaced, with_accessors, without_effect
from roundel._fit.plan import Plan
from roundel._frameworks.lightning import arguments, checkpoint
from roundel._frameworks.lightning.framework import LightningFramework, Recipe
from roundel._frameworks.lightning.model import LightningModel, dtype_choices
from roundel._frameworks.lightning.packages import choose_package, find, package_of, uncompiled
from roundel._frameworks.lightning.plan import ColumnPlan
from roundel._frameworks.torch import pickling, saving
from roundel._frameworks.torch.building import is_function
from roundel._frameworks.torch.estimator import TorchEstimator, check_functions, objective_of
from roundel._frameworks.torch.modules import check_global_hooks, check_module, twins
from roundel._frameworks.torch.objective import is_models_own, make_objective
from roundel._frameworks.torch.trial import try_batch
from roundel._job.engine import Source

_FOR_PLAIN_MODULES = ("optimizer", "loss", "loss_weights", "loss_constructors", "metrics")
_FOR_TRAINER = ("callbacks", "logger", "log_every_n_steps", "profiler")
_SENT = ("model", *_FOR_TRAINER, *_FOR_PLAIN_MODULES, "trainer_args", "gradient_compression")


@with_accessors
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LightningEstimator(Estimator[LightningFramework, LightningModel]):
    """Trains a `LightningModule` on a frame, data-parallel, with Lightning's own `Trainer` on each worker.

    `model`, `feature_cols` and `label_cols` are required by `fit`. Each keyword is an
    attribute too, and has Horovod's getter and setter, such as `setTrainerArgs`.
    """

    __module__ = "roundel"
    _saved_as = "LightningEstimator"
    _freeze, _thaw = staticmethod(saving.freeze), staticmethod(saving.thaw)
    _run_prefix = "pytorch"

    model: Any = parameter(
        "a LightningModule, a plain module with optimizer and loss, or a function for either"
    )
    input_dtypes: Any = parameter("the dtype of each feature; by default its column's")
    callbacks: Sequence[Any] = parameter("Lightning callbacks, which are copied to every worker", [])
    logger: Any = parameter("one or more Lightning loggers, or False; by default TensorBoard in the store")
    log_every_n_steps: int = parameter("the steps between the values that loggers get", 50)
    profiler: Any = parameter("a Lightning profiler, or its name")
    trainer_args: Mapping[str, Any] | None = parameter("arguments of Trainer, which override the others")
    terminate_on_nan: bool = parameter("whether weights are checked after each step, not each epoch", False)
    gradient_compression: Any = parameter("how gradients travel, such as Compression.fp16")
    transformation_removed_fields: Sequence[str] | None = parameter("keys that batches are not to have")
    num_gpus: int | None = parameter("0 means use_gpu=False, and 1 use_gpu=True", accessor="NumGPUs")

    optimizer: Any = parameter("for a plain module: an optimizer over its parameters, or a function of it")
    loss: Any = parameter("for a plain module: a function of (output, label), or one for each label")
    loss_weights: Sequence[float] | None = parameter("for a plain module: the weight of each loss")
    loss_constructors: Any = parameter("for a plain module: functions that make the losses on each worker")
    metrics: Any = parameter("for a plain module: as for TorchEstimator", [])

    train_minibatch_fn: Any = replaced("write the step in a LightningModule, or use TorchEstimator")

    transformation_edit_fields: Any = without_effect()
    loader_num_epochs: int | None = without_effect()
    debug_data_loader: bool = without_effect(False)
    train_async_data_loader_queue_size: int | None = without_effect()
    val_async_data_loader_queue_size: int | None = without_effect()

    def _plan(self, run_id: str) -> Plan:
        plan = dataclasses.replace(super()._plan(run_id), use_gpu=self._wants_gpu())
        if not isinstance(self.trainer_args, Mapping | None):
            raise ValueError(f"trainer_args must be a dict, not {self.trainer_args!r}")
        if (epochs := (self.trainer_args or {}).get("max_epochs", plan.epochs)) in (None, -1):
            plan = dataclasses.replace(plan, open_ended=True)
        else:
            plan = dataclasses.replace(plan, epochs=checks.whole("trainer_args['max_epochs']", epochs))
        if plan.file is not None:
            file = dataclasses.replace(plan.file, path=plan.file.path + checkpoint.SUFFIX)
            plan = dataclasses.replace(plan, file=file)
        if self._is_plain():
            return plan
        removed = self.transformation_removed_fields
        return ColumnPlan(
            **vars(plan),
            removed_fields=checks.names("transformation_removed_fields", removed) if removed else (),
        )

    def _make_framework(self, plan: Plan) -> LightningFramework:
        model = self.model if is_function(self.model) else check_module(self.model)
        checks.whole("log_every_n_steps", self.log_every_n_steps, minimum=0)
        given = {name: getattr(self, name) for name in _FOR_TRAINER} | {"max_epochs": plan.epochs}
        given |= self.trainer_args or {}
        named = [(name, each) for name in ("callbacks", "logger") for each in arguments.as_list(given[name])]
        package = choose_package([("model", model), *named])
        plain = {name: getattr(self, name) for name in _FOR_PLAIN_MODULES}
        check_global_hooks()
        objective = optimizer = None
        if self._is_plain():
            if is_models_own(self.loss):
                raise ValueError(
                    "loss='model' is for TorchEstimator: here a LightningModule has its own loss"
                )
            recipe = TorchEstimator(model=model, **plain)._make_recipe(plan, prefers_names=True)
            objective, optimizer = recipe.objective, recipe.optimizer
            if not is_function(optimizer):
                twins(optimizer, model, *recipe.users)
        elif not is_function(model):
            _check_lightning_module(package, uncompiled(model), plain)
        check_functions(self)
        sent = Recipe(
            model=model,
            optimizer=optimizer,
            loss=self.loss,
            objective=objective,
            trainer_args=arguments.check(package, given),
            compression=check_compression("gradient_compression", self.gradient_compression),
            terminate_on_nan=bool(self.terminate_on_nan),
        )
        parameters = {name: getattr(self, name) for name in _SENT}
        return LightningFramework(pickling.Shipment(vars(sent), parameters), package)

    def _is_plain(self) -> bool:
        is_given = any(getattr(self, name) for name in _FOR_PLAIN_MODULES)
        return is_given if is_function(self.model) else not package_of(self.model)

    def _try_one_batch(self, plan: Plan, source: Source) -> None:
        if self._is_plain() and not (is_function(self.model) or plan.has_functions or self.loss_constructors):
            try_batch(self.model, make_objective(plan, self, prefers_names=True), plan, source)

    def _wants_gpu(self) -> bool | None:
        accelerator = self.trainer_args.get("accelerator") if isinstance(self.trainer_args, Mapping) else None
        if accelerator in ("cpu", "gpu", "cuda"):
            return bool(accelerator != "cpu")
        if self.num_gpus is None or self.use_gpu is False:
            return None if self.use_gpu is None else bool(self.use_gpu)
        if self.num_gpus not in (0, 1):
            raise ValueError(f"num_gpus is for each worker, and must be 0 or 1, not {self.num_gpus!r}")
        return self.num_gpus == 1

    def _make_model(
        self, framework: LightningFramework, result: Any, schema: pa.Schema, /, **shared: Any
    ) -> LightningModel:
        epochs = shared.pop("history")
        sides = (entry[side] for entry in epochs for side in ("train", "validation") if side in entry)
        fitted = LightningModel(
            **framework.fitted(result, self.loss),
            **objective_of(self),
            history={name: value for side in sides for name, value in side["all_metrics"][0].items()},
            epoch_history=epochs,
            **shared,
        )
        fitted._free_lengths(self.input_shapes)
        if not self._is_plain():
            plan = self._plan(fitted.run_id or "")
            assert isinstance(plan, ColumnPlan)
            specs = plan.batch_specs()[: len(plan.features)]
            cast: dict[str, Any] = {
                "cast": [bool(spec.dtype) for spec in specs],
                "removed_fields": list(plan.removed_fields),
            }
            cast["precision"] = (self.trainer_args or {}).get("precision")
            fitted._metadata = (fitted._metadata or {}) | cast
            if not plan.preprocess.rest:
                fitted._learn_forward(
                    schema, dtype_choices(schema, specs, self.transformation_fn is not None)
                )
        return fitted


def _check_lightning_module(package: str, model: nn.Module, plain: Mapping[str, Any]) -> None:
    for name, value in plain.items():
        if value is not None and value != []:
            raise ValueError(f"{name} is only for a plain torch.nn.Module: a LightningModule has its own")
    is_overridden = find(package, "utilities.model_helpers.is_overridden")
    for method in ("training_step", "configure_optimizers"):
        if not is_overridden(method, model):
            raise ValueError(f"model is a LightningModule without a {method} method")

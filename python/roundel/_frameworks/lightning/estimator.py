"""The parameters that are particular to Lightning, and their checks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from torch import nn
from torch.optim import Optimizer

from roundel._comm.compression import check_compression
from roundel._fit.estimator import Estimator
from roundel._fit.parameters import checks
from roundel._fit.parameters.fields import parameter, replaced, with_accessors, without_effect
from roundel._fit.plan import Plan
from roundel._frameworks.lightning import arguments, checkpoint
from roundel._frameworks.lightning.framework import LightningFramework, Recipe
from roundel._frameworks.lightning.model import LightningModel, dtype_choices
from roundel._frameworks.lightning.packages import choose_package, find, package_of, uncompiled
from roundel._frameworks.torch import pickling, saving
from roundel._frameworks.torch.estimator import TorchEstimator
from roundel._frameworks.torch.modules import check_global_hooks, check_module, twins

_FOR_PLAIN_MODULES = ("optimizer", "loss", "loss_weights", "loss_constructors", "metrics")
_FOR_TRAINER = ("callbacks", "logger", "log_every_n_steps", "profiler")
_SENT = ("model", *_FOR_TRAINER, *_FOR_PLAIN_MODULES, "trainer_args", "gradient_compression")


@dataclasses.dataclass(frozen=True)
class ColumnPlan(Plan):
    casts_features: bool = False  # whether `input_dtypes` was given
    removed_fields: Sequence[str] = ()

    def loader_keywords(self) -> dict[str, Any]:
        columns = list(dict.fromkeys(spec.column for spec in self.tensors))
        keywords: dict[str, Any] = {
            "dtypes": {spec.column: spec.dtype for spec in self.features if self.casts_features},
            "shapes": {spec.column: spec.shape for spec in self.labels if spec.shape},
        }
        if self.transformation is not None:
            return keywords | {"columns": columns, "row_transform": self._transform_row}
        return keywords | {"columns": {name: name for name in columns if name not in self.removed_fields}}

    def _transform_row(self, row: dict[str, Any]) -> dict[str, Any]:
        assert self.transformation is not None
        if not isinstance(result := self.transformation(row), Mapping):
            raise ValueError(f"transformation_fn must return a dict, not {type(result).__name__}")
        return {name: value for name, value in result.items() if name not in self.removed_fields}


@with_accessors
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LightningEstimator(Estimator[LightningFramework, LightningModel]):
    """Trains a `LightningModule` on a frame, data-parallel, with Lightning's own `Trainer` on each worker.

    `model`, `feature_cols`, `input_shapes` and `label_cols` are required by `fit`. Each keyword is an
    attribute too, and has Horovod's getter and setter, such as `setTrainerArgs`.
    """

    __module__ = "roundel"
    _saved_as = "LightningEstimator"
    _freeze, _thaw = staticmethod(saving.freeze), staticmethod(saving.thaw)
    _run_prefix = "pytorch"

    model: nn.Module | None = parameter("a LightningModule, or a plain module with optimizer and loss")
    input_dtypes: Sequence[Any] | None = parameter("the dtype of each feature; by default its column's")
    callbacks: Sequence[Any] = parameter("Lightning callbacks, which are copied to every worker", [])
    logger: Any = parameter("one or more Lightning loggers, or False; by default TensorBoard in the store")
    log_every_n_steps: int = parameter("the steps between the values that loggers get", 50)
    profiler: Any = parameter("a Lightning profiler, or its name")
    trainer_args: Mapping[str, Any] | None = parameter("arguments of Trainer, which override the others")
    terminate_on_nan: bool = parameter("whether weights are checked after each step, not each epoch", False)
    gradient_compression: Any = parameter("how gradients travel, such as Compression.fp16")
    transformation_removed_fields: Sequence[str] | None = parameter("keys that batches are not to have")
    num_gpus: int | None = parameter("0 means use_gpu=False, and 1 use_gpu=True", accessor="NumGPUs")

    optimizer: Optimizer | None = parameter("for a plain module: an optimizer over its parameters")
    loss: Any = parameter("for a plain module: a function of (output, label), or one for each label")
    loss_weights: Sequence[float] | None = parameter("for a plain module: the weight of each loss")
    loss_constructors: Any = parameter("for a plain module: functions that make the losses on each worker")
    metrics: Sequence[Any] = parameter("for a plain module: groups of functions of (output, label)", [])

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
        if not package_of(self.model):
            return plan
        removed = self.transformation_removed_fields
        return ColumnPlan(
            **vars(plan),
            casts_features=self.input_dtypes is not None,
            removed_fields=checks.names("transformation_removed_fields", removed) if removed else (),
        )

    def _make_framework(self, plan: Plan) -> LightningFramework:
        model = check_module(self.model)
        checks.whole("log_every_n_steps", self.log_every_n_steps, minimum=0)
        given = {name: getattr(self, name) for name in _FOR_TRAINER} | {"max_epochs": plan.epochs}
        given |= self.trainer_args or {}
        named = [(name, each) for name in ("callbacks", "logger") for each in arguments.as_list(given[name])]
        package = choose_package([("model", model), *named])
        plain = {name: getattr(self, name) for name in _FOR_PLAIN_MODULES}
        check_global_hooks()
        if package_of(model):
            _check_lightning_module(package, uncompiled(model), plain)
            objective = None
        else:
            recipe = TorchEstimator(model=model, **plain)._make_recipe(plan)
            twins(recipe.optimizer, model, *recipe.users)
            objective = recipe.objective
        pickling.dumps({"transformation_fn": self.transformation_fn})
        sent = Recipe(
            model=model,
            optimizer=self.optimizer,
            loss=self.loss,
            objective=objective,
            trainer_args=arguments.check(package, given),
            compression=check_compression("gradient_compression", self.gradient_compression),
            terminate_on_nan=bool(self.terminate_on_nan),
        )
        parameters = {name: getattr(self, name) for name in _SENT}
        return LightningFramework(pickling.Shipment(vars(sent), parameters), package)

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
        self, framework: LightningFramework, result: bytes, schema: pa.Schema, /, **shared: Any
    ) -> LightningModel:
        epochs = shared.pop("history")
        sides = (entry[side] for entry in epochs for side in ("train", "validation") if side in entry)
        fitted = LightningModel(
            **framework.fitted(result, self.loss),
            loss_constructors=self.loss_constructors,
            history={name: value for side in sides for name, value in side["all_metrics"][0].items()},
            epoch_history=epochs,
            **shared,
        )
        if package_of(self.model):
            choices = dtype_choices(schema, self.feature_cols or (), self.transformation_fn is not None)
            fitted._learn_forward(schema, [fitted.input_dtypes or ()] if self.input_dtypes else choices)
        return fitted


def _check_lightning_module(package: str, model: nn.Module, plain: Mapping[str, Any]) -> None:
    for name, value in plain.items():
        if value is not None and value != []:
            raise ValueError(f"{name} is only for a plain torch.nn.Module: a LightningModule has its own")
    is_overridden = find(package, "utilities.model_helpers.is_overridden")
    for method in ("training_step", "configure_optimizers"):
        if not is_overridden(method, model):
            raise ValueError(f"model is a LightningModule without a {method} method")

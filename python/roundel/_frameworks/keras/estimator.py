"""The parameters that are particular to Keras, and their checks."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import keras
import pyarrow as pa

from roundel._comm.compression import check_compression
from roundel._fit import generators
from roundel._fit.estimator import Estimator
from roundel._fit.parameters import checks
from roundel._fit.parameters.fields import parameter, replaced, with_accessors
from roundel._fit.plan import Plan
from roundel._fit.preprocess import Preprocess
from roundel._frameworks.keras import callbacks, layout, optimizers, randomness, saving
from roundel._frameworks.keras.backend_choice import Choice
from roundel._frameworks.keras.backends import backend
from roundel._frameworks.keras.framework import KerasFramework, batch_norms_in
from roundel._frameworks.keras.learner import Learner
from roundel._frameworks.keras.model import KerasModel, check_custom_objects, check_model
from roundel._frameworks.keras.plan import KerasPlan
from roundel.keras._hook import hook_of

_CHOSEN_BY_SHAPE = ("accuracy", "acc", "crossentropy", "ce")  # names that only `compile` knows


@with_accessors
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class KerasEstimator(Estimator[KerasFramework, KerasModel]):
    """Trains a `keras.Model` on a frame, data-parallel, with the parameters of Horovod's estimator.

    `model`, `feature_cols` and `label_cols` are required by `fit`, and so are `optimizer` and `loss` unless
    the model is compiled. Each keyword is an attribute too, and has Horovod's getter and setter.
    """

    __module__ = "roundel"
    _saved_as = "KerasEstimator"
    _freeze, _thaw = staticmethod(saving.freeze), staticmethod(saving.thaw)
    _run_prefix = "keras"

    model: Any = parameter("the Keras model to train, with an input for each feature, or a function for it")
    input_shapes: Any = parameter("each feature's shape; by default the model's")
    input_dtypes: Any = parameter("each feature's dtype; by default the model's")
    optimizer: Any = parameter("a Keras optimizer or its name; by default the compiled model's")
    loss: Any = parameter("as in model.compile; by default the compiled model's")
    loss_weights: Any = parameter("as in model.compile; by default the compiled model's, or else 1 each")
    metrics: Any = parameter("as in model.compile; by default the compiled model's", [])
    custom_objects: Mapping[str, Any] | None = parameter("the model's own classes and functions, by name")
    callbacks: Sequence[Any] = parameter("Keras callbacks, which every rank runs with the same logs", [])
    checkpoint_callback: Any = parameter("a ModelCheckpoint: the result has the weights that it saved last")
    gradient_compression: Any = parameter("how gradients travel, such as Compression.fp16")
    backend_env: Mapping[str, str] | None = parameter("variables set on the workers before Keras is imported")

    continuous_cols: Any = replaced("list the columns in feature_cols")
    categorical_cols: Any = replaced("list the columns in feature_cols, and give the model integer inputs")

    def getCustomObjects(self) -> dict[str, Any]:
        """Return `custom_objects`: the model's own classes and functions, by name."""
        return check_custom_objects(self.custom_objects)

    def _plan(self, run_id: str) -> KerasPlan:
        model = check_model(self.model)
        if layout.takes_made_batch(model, Preprocess.of(self.preprocess), self.feature_cols):
            plan = Estimator._plan(self, run_id)
        else:
            plan = Estimator._plan(dataclasses.replace(self, input_shapes=None, input_dtypes=None), run_id)
            features = layout.features_for(
                model, "feature_cols", plan.features, self.input_shapes, self.input_dtypes
            )
            plan = dataclasses.replace(plan, features=features)
        layout.check_outputs(model, [label.column for label in plan.labels], "label_cols")
        return KerasPlan.of(plan, self._choose())

    def _with_model(self) -> "KerasEstimator":
        """The driver needs a Keras model's inputs, so it calls the function itself."""
        if isinstance(self.model, keras.Model) or not callable(self.model):
            is_function = callable(self.optimizer) and not isinstance(self.optimizer, type)
            return dataclasses.replace(self, optimizer=self.optimizer(self.model)) if is_function else self
        seed = (
            secrets.randbits(32)
            if self.random_seed is None
            else checks.whole("random_seed", self.random_seed, None)
        )
        with generators.put_back(), backend.on(None):
            generators.seed(seed % 2**63)
            with randomness.seeded(seed % 2**63):
                model = self.model()
        return dataclasses.replace(self, model=check_model(model))._with_model()

    def _choose(self) -> Choice:
        env = {} if self.backend_env is None else self.backend_env
        if not isinstance(env, Mapping) or not all(
            isinstance(text, str) and "\0" not in text for pair in env.items() for text in pair
        ):
            raise ValueError("backend_env must be a dict of environment variables, with text for each value")
        if bad := [name for name in env if not name or "=" in name]:
            raise ValueError(f"backend_env has {bad[0]!r}, which cannot be an environment variable's name")
        choice = Choice.here(dict(env))
        if env.get("KERAS_BACKEND", choice.backend) != choice.backend:
            raise ValueError(
                f"backend_env cannot change KERAS_BACKEND: workers take this one, {choice.backend}"
            )
        return choice

    def _make_framework(self, plan: Plan) -> KerasFramework:
        assert isinstance(plan, KerasPlan)
        callbacks.check(self.callbacks, self.checkpoint_callback, plan.validation is not None)
        values = {
            "model": self.model,
            "custom_objects": self.getCustomObjects(),
            "callbacks": self.callbacks,
            "checkpoint_callback": self.checkpoint_callback,
            **self._compile_arguments([label.column for label in plan.labels]),
        }
        if self.gradient_compression is not None:
            values["gradient_compression"] = check_compression(
                "gradient_compression", self.gradient_compression
            )
        functions = ("transformation_fn", "preprocess", "augment", "postprocess")
        saving.Freezer(
            {name: getattr(self, name) for name in functions}
        ).freeze()  # so that a failure names it
        # Whatever would fail on every worker fails here first, on a copy.
        with generators.put_back(), backend.on(None):
            freezer = saving.Freezer(values)
            frozen = freezer.freeze()
            learner = Learner(frozen.open(freezer.copy), plan)
            if not learner.takes_made_batch and all(spec.shape is not None for spec in plan.features):
                learner.build(plan.features)
        return KerasFramework(plan.choice, frozen, batch_norms_in(learner.model))

    def _compile_arguments(self, labels: list[str]) -> dict[str, Any]:
        """Return those that take the place of the compiled model's."""
        model, compiled = self.model, saving.compile_arguments(self.model) or {}
        optimizer = compiled.get("optimizer") if self.optimizer is None else self.optimizer
        if isinstance(optimizer, str):
            optimizer = _resolve("optimizer", optimizer, keras.optimizers.get, {})
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            raise ValueError(
                f"optimizer must be a Keras optimizer or its name, or model compiled, not {optimizer!r}"
            )
        if any(map(hook_of, [optimizer, *optimizers.leaves_of(optimizer)])):
            raise ValueError("optimizer must not be a DistributedOptimizer: fit wraps it on each worker")
        arguments = {"optimizer": optimizer}

        custom = keras.saving.get_custom_objects() | self.getCustomObjects()
        if self.loss is not None:
            if isinstance(self.loss, list | tuple) and len(self.loss) > 1:
                checks.one_each("loss", self.loss, labels)
            loss = _resolve("loss", self.loss, keras.losses.get, custom)
            arguments["loss"] = loss[0] if isinstance(loss, list | tuple) and len(loss) == 1 else loss
        elif "loss" not in compiled and all(
            getattr(type(model), name) is getattr(keras.Model, name)
            for name in ("train_step", "compute_loss")
        ):
            raise ValueError("loss is required, unless model is compiled with one or computes its own")
        if self.loss_weights is not None:
            weights = self.loss_weights
            each = checks.one_each("loss_weights", keras.tree.flatten(weights), labels)
            if not all(isinstance(weight, Real) for weight in each):
                raise ValueError(f"loss_weights must be numbers, not {weights!r}")
            arguments["loss_weights"] = keras.tree.map_structure(float, weights)
            loss = arguments.get("loss", compiled.get("loss"))
            if len(labels) > 1 and loss is not None and not keras.tree.is_nested(loss):
                arguments["loss"] = keras.tree.map_structure(lambda _: loss, weights)  # Keras pairs them
        if not isinstance(self.metrics, list | tuple | dict):
            raise ValueError(f"metrics must be a list, or a dict by output, not {self.metrics!r}")
        if self.metrics:
            arguments["metrics"] = _resolve("metrics", self.metrics, keras.metrics.get, custom)
        return arguments

    def _make_model(
        self, framework: KerasFramework, result: Any, _: pa.Schema, /, **shared: Any
    ) -> KerasModel:
        with generators.put_back(), backend.on(None):  # a new layer draws its seeds
            model = saving.thaw(result)["model"]
        history: dict[str, list[Any]] = {}
        for entry in shared["history"]:
            for name, value in entry["logs"].items():
                history.setdefault(name, []).append(value)
        shared["history"] = history
        return KerasModel(model=model, custom_objects=self.custom_objects, **shared)


def _resolve(parameter: str, given: Any, get: Any, custom: Mapping[str, Any]) -> Any:
    """Check a structure of objects and names. Keras's own names stay, since they are the keys of the logs."""

    def resolve(item: Any) -> Any:
        if isinstance(item, str) and item in custom:
            item = custom[item]
        if item is None or (isinstance(item, str) and item in _CHOSEN_BY_SHAPE and parameter != "optimizer"):
            return item
        try:
            found = get(item)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{parameter} has {item!r}, which Keras does not know: {error}") from None
        return item if isinstance(item, str) and parameter != "optimizer" else found

    return keras.tree.map_structure(resolve, given)

"""One process's own copy of the model, compiled, and the way from a batch's columns into it."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from roundel._fit.epochs import Passes
from roundel._fit.plan import Plan
from roundel._fit.tensors import TensorSpec, as_given
from roundel._frameworks.keras import arrays, layout, optimizers, repairs
from roundel._frameworks.keras.backends import backend
from roundel._frameworks.keras.saving import Opened

_COMPILE_PARAMETERS = ("optimizer", "loss", "loss_weights", "metrics")


class Learner:
    """`build` comes before anything else, since a subclassed model may have no weights until it is called."""

    def __init__(self, opened: Opened, plan: Plan) -> None:
        self.values = opened.values
        self.model = opened.values["model"]
        self.shapes: list[list[int]] | None = None  # of the features, once built
        self.lr_scale = 1
        self._plan = plan
        self.takes_made_batch = layout.takes_made_batch(self.model, plan.preprocess, as_given(plan.features))
        self._labels = [spec.column for spec in plan.labels]
        self._outputs: Any = None  # a structure like the model's result
        self._output_shapes: list[tuple[int, ...]] = []  # of a row, by label
        self._given_flags: dict[str, list[bool]] = {}
        self._compile(opened.compiled or {})
        if plan.learning_rate is not None:
            optimizers.set_rate(self.model.optimizer, plan.learning_rate)

    def _compile(self, compiled: Mapping[str, Any]) -> None:
        """A model's own `compile` has run already, unless the estimator has other arguments for it."""
        model, values = self.model, self.values
        given = {name: values[name] for name in _COMPILE_PARAMETERS if name in values}
        arguments = {**compiled, **given}
        arguments.pop("steps_per_execution", None)  # the ranks meet at every step
        is_new = any(value is not compiled.get(name) for name, value in given.items())
        takes = inspect.signature(model.compile).parameters
        if is_new and not any(each.kind is each.VAR_KEYWORD for each in takes.values()):
            arguments = {name: value for name, value in arguments.items() if name in takes or name in given}
        try:
            (type(model) if is_new else keras.Model).compile(model, **arguments)
        except (TypeError, ValueError) as error:
            raise ValueError(f"model cannot be compiled with {sorted(arguments)}: {error}") from error
        own = [self.model.optimizer, *optimizers.leaves_of(self.model.optimizer)]
        for name, value in vars(self.model).items():
            if isinstance(value, keras.optimizers.Optimizer) and not any(value is each for each in own):
                raise ValueError(
                    f"model has a second optimizer, {name}, but fit trains with one; write the loop with "
                    "run_on_dataframe and roundel.keras.DistributedOptimizer"
                )

    def build_for(self, passes: Passes) -> None:
        """Where neither the model nor `input_shapes` says, a batch tells the features' shapes. Collective."""
        plan, features = self._plan, self._plan.features
        if self.takes_made_batch:
            others = {spec.key for spec in plan.tensors[len(features) :]}
            made = {key: each for key, each in passes.description().items() if key not in others}
            features = layout.made_features(self.model, made)
        elif not all(spec.shape for spec in features):
            seen = passes.description()
            features = [dataclasses.replace(s, shape=s.shape or tuple(seen[s.key][0])) for s in features]
        self.build(features)

    def build(self, specs: Sequence[TensorSpec]) -> None:
        """Call the model on blank rows of these shapes, and make the optimizer's variables."""
        self._keys = [spec.key for spec in specs]
        self._inputs = layout.inputs_for(self.model, specs, "feature_cols")
        try:
            result = self.model(backend.tensors(self._inputs.pack(layout.blank_rows(specs))))
        except Exception as error:
            described = {spec.name: (list(spec.shape or ()), spec.dtype) for spec in specs}
            raise ValueError(f"model cannot take the features {described}: {error}") from error
        outputs = layout.by_column(result, self._labels, "label_cols", "output")
        self._outputs = keras.tree.map_structure(lambda _: 0, result)
        self._output_shapes = [tuple(output.shape[1:]) for output in outputs]
        if not self.model.trainable_weights:
            raise ValueError("model has no trainable weights")
        self.model._post_build()  # as in `fit`, or torch never clears the gradients of a later adapter
        _refuse_torch_buffers(self.model)
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        optimizers.check_covers(self.model.optimizer, self.model)
        self._given_flags = repairs.trainable_flags(self.model)
        self.shapes = [list(spec.shape or ()) for spec in specs]

    def output_sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self._output_shapes]

    def made_up_outputs(self, rows: int) -> Any:
        """Return something in the form of the model's result, without calling it."""
        halves = [np.full((rows, *shape), 0.5, np.float32) for shape in self._output_shapes]
        return layout.like(self._outputs, self._labels, halves)

    def describe(self) -> dict[str, Any]:
        """Return the keywords of `Fit.identify`. Keras numbers its names by what a process has made."""
        return {
            "weights": {str(i): list(weight.shape) for i, weight in enumerate(self.model.weights)},
            "optimizer": optimizers.describe(self.model.optimizer),
        }

    def scale_rate(self, factor: int) -> None:
        optimizers.scale_schedules(self.model.optimizer, factor)
        optimizers.rescale(self.model.optimizer, 1, factor)
        self.lr_scale = factor

    def data_of(self, batch: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return what `train_step` takes."""
        plan = self._plan
        labels = [batch[spec.key] for spec in plan.labels]
        for i, (spec, shape) in enumerate(zip(plan.labels, self._output_shapes, strict=True)):
            if spec.shape is None and math.prod(labels[i].shape[1:]) == math.prod(shape):
                labels[i] = labels[i].reshape(-1, *shape)
        x = self._inputs.pack([batch[key] for key in self._keys])
        y = layout.like(self._outputs, self._labels, labels)
        return (x, y) if plan.sample_weight is None else (x, y, batch[plan.sample_weight.key])

    def buffers(self) -> list[Any]:
        """Return the weights that layers change without a gradient, each rank in its own way."""
        layers = [layer for layer in self.model._flatten_layers() if layer.trainable]
        of_layers = {id(weight) for layer in layers for weight in layer._non_trainable_variables}
        return [weight for weight in self.model.non_trainable_weights if id(weight) in of_layers]

    def state(self) -> dict[str, Any]:
        """Return the part of a checkpoint that all ranks share."""
        flags = repairs.trainable_flags(self.model)
        return {
            "trainable": None if flags == self._given_flags else flags,
            "input_shapes": self.shapes,
            "paths": [weight.path for weight in self.model.weights],
            "model": arrays.values_of(self.model.weights),
            "optimizer_class": optimizers.name_of(self.model.optimizer),
            "optimizer": arrays.values_of(self.model.optimizer.variables),
            "lr_scale": self.lr_scale,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Undo `state`, or raise saying why it does not fit."""
        if len(state["input_shapes"]) != len(self._keys):
            raise ValueError(f"its model has {len(state['input_shapes'])} input(s)")
        if state.get("trainable"):  # a callback has frozen layers
            repairs.set_trainable(self.model, state["trainable"])
        optimizer = self.model.optimizer
        if state["optimizer_class"] != (name := optimizers.name_of(optimizer)):
            raise ValueError(f"its optimizer is {state['optimizer_class']}, not {name}")
        self.set_weights(state["model"])
        arrays.assign(optimizer.variables, state["optimizer"], "optimizer")
        optimizers.rescale(optimizer, state["lr_scale"], self.lr_scale)

    def set_weights(self, values: Sequence[Any]) -> None:
        arrays.assign(self.model.weights, values)
        for layer in self.model._flatten_layers():
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # it computes with copies of its weights


def _refuse_torch_buffers(model: Any) -> None:
    """They are not among Keras's weights, so the result would silently have their initial values."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            stored = layer.module.state_dict()
            if names := [name for name, _ in layer.module.named_buffers() if name in stored]:
                raise ValueError(
                    f"the torch module in the layer {layer.name!r} has buffers, such as {names[0]!r}, which "
                    "Keras does not track; use Keras's own layers for it, or TorchEstimator"
                )

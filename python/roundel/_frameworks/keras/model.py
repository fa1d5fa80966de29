"""The fitted Keras model."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import pyarrow as pa
from numpy.typing import NDArray

from roundel._fit import generators
from roundel._fit.evaluation import Judge
from roundel._fit.parameters.fields import parameter, with_accessors
from roundel._fit.plan import Plan
from roundel._fit.prediction.model import Model
from roundel._fit.prediction.predictor import Inputs, Predictor
from roundel._fit.preprocess import Preprocess
from roundel._fit.tensors import TensorSpec, describe, feature_specs
from roundel._frameworks.keras import arrays, layout, saving, text
from roundel._frameworks.keras.backend_choice import Choice
from roundel._frameworks.keras.backends import backend
from roundel._frameworks.keras.framework import KerasJudge
from roundel._frameworks.keras.plan import KerasPlan
from roundel._job.resources import ASSIGNED, gpu_index


def check_model(model: Any) -> Any:
    """Check the `model` parameter."""
    if not isinstance(model, keras.Model):
        raise ValueError(f"model must be a keras.Model, not {model!r}")
    return model


def check_custom_objects(given: Any) -> dict[str, Any]:
    """Check the `custom_objects` parameter."""
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise ValueError(f"custom_objects must be a dict of classes and functions by name, not {given!r}")
    return dict(given or {})


@with_accessors
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class KerasModel(Model):
    """A trained `keras.Model` that adds its predictions to frames. `KerasEstimator.fit` returns one.

    Each keyword is an attribute too, and has Horovod's getter and setter, such as `getHistory`.
    """

    __module__ = "roundel"
    _saved_as = "KerasModel"
    _freeze, _thaw = staticmethod(saving.freeze), staticmethod(saving.thaw)

    model: Any = parameter("the trained model, compiled, with its optimizer as the last epoch left it")
    custom_objects: Mapping[str, Any] | None = parameter("the model's own classes and functions, by name")

    def getCustomObjects(self) -> dict[str, Any]:
        """Return `custom_objects`: the model's own classes and functions, by name."""
        return check_custom_objects(self.custom_objects)

    def _check_text(self, schema: pa.Schema, features: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
        text.check(schema, features)
        return text.numeric(features)

    def _predictor_class(self, features: Sequence[TensorSpec]) -> type[Predictor]:
        return text.TextPredictor if text.is_among(features) else Predictor

    def _features(self) -> list[TensorSpec]:
        if self._takes_made_batch():
            return super()._features()
        preprocess, ragged = Preprocess.of(self.preprocess), (self._metadata or {}).get("ragged", ())
        model, given = check_model(self.model), [self.input_shapes, self.input_dtypes]
        plain = feature_specs("feature_columns", self.feature_columns, None, None, preprocess.coded)
        if self._metadata is not None and "kinds" not in self._metadata:  # a fit of format 1 went by position
            return layout.inputs_for(model, plain, "feature_columns").specs(plain, *given)
        layout.check_outputs(model, self._labels(), "label_columns")
        features = layout.features_for(model, "feature_columns", plain, *given)
        # A model that declares no input remembers the width of its first batch.
        return [dataclasses.replace(spec, shape=None) if spec.column in ragged else spec for spec in features]

    def _takes_made_batch(self) -> bool:
        return layout.takes_made_batch(
            check_model(self.model), Preprocess.of(self.preprocess), self.feature_columns
        )

    def _make_network(self, outputs: int) -> "_Network":
        features = None if self._takes_made_batch() else self._features()
        return _Network(check_model(self.model), self.getCustomObjects(), features, self._labels())

    def _make_judge(self, plan: Plan) -> tuple[Plan, Judge]:
        if not check_model(self.model).compiled:
            raise ValueError("evaluate needs a model that is compiled with its loss and metrics")
        values, choice = {"model": self.model, "custom_objects": self.getCustomObjects()}, Choice.here()
        with generators.put_back(), backend.on(None):
            return KerasPlan.of(plan, choice), KerasJudge(
                choice, saving.Freezer(values, has_state=False).freeze()
            )

    def _count_gpus(self) -> int:
        return backend.gpus()


class _Network:
    def __init__(
        self,
        model: Any,
        custom_objects: Mapping[str, Any],
        features: list[TensorSpec] | None,
        labels: list[str],
    ) -> None:
        """Without `features`, functions make the inputs."""
        self._model, self._custom_objects = model, custom_objects
        self._features, self._labels = features, labels

    def __call__(self, inputs: Inputs) -> Any:
        features = self._features or layout.made_features(self._model, describe(inputs, -1))
        packed = layout.inputs_for(self._model, features, "feature_columns").pack(
            [inputs[s.key] for s in features]
        )
        return self._model.predict_on_batch(backend.tensors(packed))

    def outputs(self, result: Any, inputs: Inputs) -> list[NDArray[Any]]:
        return list(map(arrays.to_array, layout.by_column(result, self._labels, "label_columns", "output")))

    def on_gpu(self, address: str) -> "_Network":
        if not (count := backend.gpus()):
            return self
        return _ShippedNetwork(*self._shipped(), gpu_index(count, 0, {**os.environ, ASSIGNED: address}))

    def _shipped(self) -> tuple[Choice, saving.Frozen, list[TensorSpec] | None, list[str]]:
        values = {"model": self._model, "custom_objects": self._custom_objects}
        return Choice.here(), saving.Freezer(values, compiled=False).freeze(), self._features, self._labels

    def __reduce__(self) -> tuple[Any, ...]:
        choice, *rest = self._shipped()
        return choice.reduction(_ShippedNetwork, choice, *rest)


class _ShippedNetwork(_Network):
    """On an engine's worker, where tasks run side by side, the model takes only a GPU that it is given."""

    def __init__(
        self,
        choice: Choice,
        frozen: saving.Frozen,
        features: list[TensorSpec] | None,
        labels: list[str],
        gpu: int | None = None,
    ) -> None:
        with backend.on(gpu), choice.applied():
            values = frozen.open().values
        super().__init__(values["model"], values["custom_objects"], features, labels)
        self._gpu = gpu

    def __call__(self, inputs: Inputs) -> Any:
        with keras.device("cpu:0") if self._gpu is None else backend.on(self._gpu):
            return super().__call__(inputs)

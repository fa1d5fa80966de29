"""The fitted Keras model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import pyarrow as pa
from numpy.typing import NDArray

from roundel._fit.parameters import checks
from roundel._fit.parameters.fields import parameter, with_accessors
from roundel._fit.prediction.model import Model
from roundel._fit.prediction.predictor import Network, Predictor
from roundel._fit.tensors import TensorSpec
from roundel._frameworks.keras import arrays, layout, saving, text
from roundel._frameworks.keras.backend_choice import Choice
from roundel._frameworks.keras.backends import backend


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
        columns = checks.names("feature_columns", self.feature_columns)
        model, given = check_model(self.model), [self.input_shapes, self.input_dtypes]
        if self._metadata is None or "kinds" in self._metadata:  # a fit of format 1 went by position
            columns, *given = layout.in_order_of_inputs(model, columns, *given)
            layout.check_outputs(model, checks.names("label_columns", self.label_columns), "label_columns")
        specs = layout.Inputs(model, columns, "feature_columns").specs(*given)
        if unknown := [spec.column for spec in specs if spec.shape is None]:
            raise ValueError(f"the model does not say what shape {unknown[0]!r} has: give input_shapes")
        return specs

    def _make_network(self, outputs: int) -> "_Network":
        features = [spec.column for spec in self._features()]
        labels = checks.names("label_columns", self.label_columns)
        return _Network(check_model(self.model), self.getCustomObjects(), features, labels)

    def _output_sizes(self, network: Network, features: Sequence[TensorSpec]) -> list[int]:
        return [output.size // len(output) for output in network(layout.blank_rows(features))]


class _Network:
    def __init__(
        self, model: Any, custom_objects: Mapping[str, Any], features: list[str], labels: list[str]
    ) -> None:
        self._model, self._custom_objects = model, custom_objects
        self._features, self._labels = features, labels
        self._inputs = layout.Inputs(model, features, "feature_columns")

    def __call__(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        result = self._model.predict_on_batch(backend.tensors(self._inputs.pack(inputs)))
        return list(map(arrays.to_array, layout.by_column(result, self._labels, "label_columns", "output")))

    def __reduce__(self) -> tuple[Any, ...]:
        choice, values = Choice.here(), {"model": self._model, "custom_objects": self._custom_objects}
        frozen = saving.Freezer(values, compiled=False).freeze()
        return choice.reduction(_ShippedNetwork, choice, frozen, self._features, self._labels)


class _ShippedNetwork(_Network):
    """On an engine's worker, where many tasks run side by side, the model is on the CPU."""

    def __init__(self, choice: Choice, frozen: saving.Frozen, features: list[str], labels: list[str]) -> None:
        with backend.on(None), choice.applied():
            values = frozen.open().values
        super().__init__(values["model"], values["custom_objects"], features, labels)

    def __call__(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        with keras.device("cpu:0"):
            return super().__call__(inputs)

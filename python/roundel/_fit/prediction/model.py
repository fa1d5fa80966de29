"""What all fitted models share: their parameters and `transform`."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._data.schema import choose
from roundel._fit.encodings import for_transform
from roundel._fit.parameters import checks
from roundel._fit.parameters.archive import Saveable
from roundel._fit.parameters.fields import parameter
from roundel._fit.prediction.predictor import Network, OutputColumn, Predictor, describe_outputs
from roundel._fit.prediction.raw_rows import RawPredictor, usable_in
from roundel._fit.reports import history
from roundel._fit.tensors import TensorSpec, feature_specs
from roundel._fit.transformation import check_transform_input
from roundel._job.engine import open_frame


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Model(Saveable):
    """A framework's model adds its own parameters and makes the network."""

    history: Any = parameter("the losses and metrics of each epoch")
    feature_columns: Sequence[str] | None = parameter("the columns passed to the model, in order")
    input_shapes: Sequence[Sequence[int]] | None = parameter("the shape of each feature, -1 for the batch")
    input_dtypes: Sequence[Any] | None = parameter("the dtype of each feature; float32 by default")
    label_columns: Sequence[str] | None = parameter("the labels that the model's outputs predict")
    output_cols: Sequence[str] | None = parameter("the names of the new columns; by default <label>__output")
    batch_size: int = parameter("the most rows that transform passes to the model at once", 1024)
    transformation_fn: Any = parameter("the function that fit applied to each row")
    transform_input: str | None = parameter(
        "'raw' if transform is to apply transformation_fn, or 'prepared' if the frame holds what it gave"
    )
    run_id: str | None = parameter("the run that trained the model")
    _metadata: dict[str, Any] | None = parameter("what fit learnt about the columns")

    @abstractmethod
    def _make_network(self, outputs: int) -> Network:
        """Return the model as a function that gives its first `outputs` outputs."""

    def getOutputCols(self) -> list[str]:
        """Return the names of the columns that `transform` adds."""
        labels = checks.names("label_columns", self.label_columns)
        if self.output_cols is None:
            return [f"{label}__output" for label in labels]
        return checks.one_each("output_cols", checks.names("output_cols", self.output_cols), labels)

    def setLabelColoumns(self, value: Sequence[str]) -> Any:
        """The same as `setLabelColumns`, as Horovod spells it."""
        return self.setLabelColumns(value)

    def plot_loss(self, ax: Any = None) -> Any:
        """Draw each epoch's training and validation loss on Matplotlib axes, or new ones, and return them."""
        return history.draw(history.losses_in(self._epoch_history()), ax)

    def _epoch_history(self) -> Any:
        return self.history

    def transform(self, df: Any) -> Any:
        """Return a frame of the same kind as `df`, with all its columns and a prediction for each label."""
        features = self._features()
        names = self.getOutputCols()
        is_raw, changed = self._input_state(features)
        source = open_frame(df)
        if (schema := source.schema) is None:
            return df
        if is_raw:
            encoding = for_transform(schema, features, self._metadata, transformed=True)
        else:  # what the function made of categories and times is plain numbers
            encoding = for_transform(
                schema, self._check_text(schema, features), self._metadata, plain=changed
            )
        for name in names:
            if name in schema.names or names.count(name) > 1:
                raise ValueError(f"there is already a column {name!r}; choose other names with setOutputCols")
        network = self._make_network(len(names))
        described = self._describe_outputs(network, features, schema)
        outputs = [OutputColumn(name, **output) for name, output in zip(names, described, strict=True)]
        batch_size = checks.whole("batch_size", self.batch_size)
        read = [feature.column for feature in features]
        make: Callable[..., Predictor] = self._predictor_class(features)
        if is_raw:
            seen = self._transformation(features)
            samples = {label: [] for label in self.label_columns or () if label not in read} | seen["samples"]
            present = usable_in(schema, samples)
            read += present
            make = functools.partial(
                RawPredictor,
                function=self.transformation_fn,
                names=seen["features"],
                samples=seen["samples"],
                present=present,
            )
        predictor = make(network, features, encoding, choose(read, schema), outputs, batch_size)
        return source.engine.transform(source, predictor)

    def _transformation(self, features: Sequence[TensorSpec]) -> dict[str, Any]:
        """Return what fit saw the function do. Without a fit, it is taken to change every feature."""
        seen: dict[str, Any] | None = (self._metadata or {}).get("transformation")
        if seen and len(seen["features"]) == len(features):
            return seen
        columns = [feature.column for feature in features]
        changes = seen["changed"] if seen else self.transformation_fn is not None
        return {"features": columns, "changed": columns if changes else [], "samples": {}}

    def _input_state(self, features: Sequence[TensorSpec]) -> tuple[bool, list[str]]:
        """Return whether the function is to be applied, and the frame's columns whose values it changes."""
        check_transform_input(self.transform_input)
        function = checks.function("transformation_fn", self.transformation_fn)
        seen = self._transformation(features)
        pairs = zip(seen["features"], features, strict=True)
        changed = [feature.column for name, feature in pairs if name in seen["changed"]]
        if self.transform_input == "prepared" or not seen["changed"]:
            return self.transform_input == "raw" and function is not None, changed
        if not changed:
            raise ValueError(
                f"transformation_fn made {seen['changed']} from the features in the fit, but transform "
                "passes the model only feature_columns: make those hold what the model takes, and set "
                "transform_input='prepared'"
            )
        if self.transform_input is None:
            raise ValueError(
                f"the model was trained on what transformation_fn made of {changed}. Say what this frame "
                "holds, with setTransformInput or transform_input: 'raw' has transform apply the function, "
                "and 'prepared' means that the frame already holds what the function gives. Within a "
                "Pipeline or a tuner, set it on the estimator"
            )
        if function is None:
            raise ValueError(
                "transform_input='raw' needs the fit's transformation_fn, which has been removed"
            )
        return True, changed

    def _features(self) -> list[TensorSpec]:
        columns = checks.names("feature_columns", self.feature_columns)
        return feature_specs(columns, self.input_shapes, self.input_dtypes)

    def _check_text(self, schema: pa.Schema, features: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
        """Check the features that the framework takes as text, and return the others."""
        return features

    def _predictor_class(self, features: Sequence[TensorSpec]) -> type[Predictor]:
        return Predictor

    def _describe_outputs(
        self, network: Network, features: Sequence[TensorSpec], schema: pa.Schema
    ) -> list[dict[str, Any]]:
        labels = checks.names("label_columns", self.label_columns)
        known: list[dict[str, Any]] = (self._metadata or {}).get("outputs", [])
        if len(known) == len(labels):
            return known
        # The model did not come from fit, and the schema is needed before any row is read.
        return describe_outputs(schema, labels, self._output_sizes(network, features))

    def _output_sizes(self, network: Network, features: Sequence[TensorSpec]) -> list[int]:
        """Return the values that each output has for a row, by trying blank rows."""
        rows = 2
        zeros = [np.zeros((rows, *(feature.shape or ())[1:]), feature.dtype) for feature in features]
        return [output.size // rows for output in network(zeros)]

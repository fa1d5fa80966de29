"""What all fitted models share: their parameters, `transform` and `evaluate`."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.encoding import Encoding
from roundel._data.leaves import innermost
from roundel._data.schema import choose
from roundel._fit.encodings import for_transform
from roundel._fit.evaluation import Judge, evaluate_on_worker
from roundel._fit.parameters import checks
from roundel._fit.parameters.archive import Saveable
from roundel._fit.parameters.fields import parameter
from roundel._fit.plan import Plan
from roundel._fit.prediction.examples import ROWS, blank_inputs, inputs_from
from roundel._fit.prediction.outputs import VECTOR, OutputColumn, describe_outputs, postprocessed
from roundel._fit.prediction.predictor import Inputs, Network, Predictor
from roundel._fit.prediction.preprocessed import FunctionPredictor
from roundel._fit.prediction.raw_rows import RawPredictor, usable_in
from roundel._fit.preprocess import Preprocess
from roundel._fit.reports import history
from roundel._fit.tensors import BYTES, TEXT, TensorSpec, by_column, columns_of, feature_specs, label_specs
from roundel._fit.transformation import check_transform_input
from roundel._job.engine import Source, Workers, open_frame
from roundel._job.run import run_job
from roundel._job.task import ShardOptions


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Model(Saveable):
    """A framework's model adds its own parameters and makes the network."""

    history: Any = parameter("the losses and metrics of each epoch")
    feature_columns: Any = parameter("the model's columns in order, or a dict from its keywords to columns")
    input_shapes: Any = parameter("the shape of each feature, with -1 for the batch; by default its own")
    input_dtypes: Any = parameter("the dtype of each feature; by default float32, or int64 for a Vocabulary")
    preprocess: Any = parameter("the steps between the columns and the model, as fit has fitted them")
    postprocess: Any = parameter("a function from the model's output to a dict of new columns")
    label_columns: Sequence[str] | None = parameter("the labels that the model's outputs predict")
    output_cols: Sequence[str] | None = parameter("the names of the new columns; by default <label>__output")
    batch_size: int = parameter("the most rows that transform passes to the model at once", 1024)
    transformation_fn: Any = parameter("the function that fit applied to each row")
    transform_input: str | None = parameter(
        "'raw' if transform is to apply transformation_fn, or 'prepared' if the frame holds what it gave"
    )
    label_shapes: Any = parameter("for evaluate: the shape of each label")
    label_dtypes: Any = parameter("for evaluate: the dtype of each label")
    sample_weight_col: str | None = parameter("for evaluate: a column by which each row's loss is multiplied")
    memory_limit: int | str | None = parameter("for evaluate: the memory for each worker's rows")
    use_gpu: bool | None = parameter("False keeps transform and evaluate off the GPUs that an engine has")
    storage_options: Any = parameter("for the file system of a frame that is a path", saved=False)
    run_id: str | None = parameter("the run that trained the model")
    _metadata: dict[str, Any] | None = parameter("what fit learnt about the columns")

    @abstractmethod
    def _make_network(self, outputs: int) -> Network:
        """Return the model as a function that gives its first `outputs` outputs."""

    @abstractmethod
    def _make_judge(self, plan: Plan) -> tuple[Plan, Judge]:
        """Return the plan as the framework needs it, and what evaluates the model on each worker."""

    @abstractmethod
    def _count_gpus(self) -> int: ...

    def _libraries(self) -> list[str]:
        """As `Framework.libraries`, for `evaluate`."""
        return []

    def getOutputCols(self) -> list[str]:
        """Return the names of the columns that `transform` adds."""
        labels = self._predicted()
        if self.postprocess is not None:
            if (inputs := self._blank_inputs()) is None:
                raise ValueError("only a frame can tell the columns of postprocess here: give input_shapes")
            return list(self._postprocessed(self._make_network(len(labels)), inputs, ROWS).names)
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
        self._input_state(self._features())
        source = open_frame(df, None, self.storage_options)
        return df if source.schema is None else source.engine.transform(source, self._predictor(source))

    def evaluate(self, df: Any, num_proc: int | None = None, backend: Any = None) -> dict[str, Any]:
        """Return the loss and the metrics over all the rows of `df`, by name.

        Workers compute them where the rows lie, as in `fit`, which has the same `num_proc` and `backend`.
        """
        if num_proc is not None and backend is not None:
            raise ValueError("give num_proc or backend, not both")
        features, preprocess, metadata = (
            self._features(),
            Preprocess.of(self.preprocess, self._metadata),
            self._metadata or {},
        )
        changed = self._input_state(features)[1]
        function = None if self.transform_input == "prepared" else self.transformation_fn
        weight = self.sample_weight_col
        plan, judge = self._make_judge(
            Plan(
                features=features,
                labels=label_specs(self._labels(), self.label_shapes, self.label_dtypes, preprocess.coded),
                sample_weight=None
                if weight is None
                else TensorSpec("sample_weight_col", weight, shape=(-1,)),
                batch_size=checks.whole("batch_size", self.batch_size),
                use_gpu=self.use_gpu,
                transformation=function,
                preprocess=preprocess,
            )
        )
        source = open_frame(df, backend, self.storage_options)
        if (schema := source.schema) is None:
            raise ValueError("the data has zero rows")
        columns, is_mended = columns_of(plan.tensors, schema), bool(function or preprocess.rest)
        encoding = self._encoding(schema, features, is_mended, () if function else changed)
        encoding |= for_transform(schema, plan.plain(plan.labels), metadata.get("labels"), is_mended)
        evaluate = functools.partial(
            evaluate_on_worker, plan=plan, encoding=encoding, ragged=metadata.get("ragged", ()), judge=judge
        )
        workers = Workers(num_proc, self.use_gpu, self._count_gpus, libraries=self._libraries())
        return run_job(evaluate, source, workers, ShardOptions(columns, False, self.memory_limit))[0]

    def _predictor(self, source: Source, adds_columns: bool = True) -> Predictor:
        features, schema, metadata = self._features(), source.schema, self._metadata or {}
        assert schema is not None
        (is_raw, changed), preprocess = self._input_state(features), Preprocess.of(self.preprocess, metadata)
        # What a transformation_fn made of categories and times is plain numbers.
        encoding = self._encoding(
            schema, features, is_raw or bool(preprocess.rest), () if is_raw else changed
        )
        read = [column for feature in features for column in feature.columns]
        others = [name for name in (*self._labels(), self.sample_weight_col) if name and name not in read]
        make: Callable[..., Predictor] = self._predictor_class(features)
        if is_raw:
            seen = self._transformation(features)
            present = usable_in(
                schema, {name: [] for name in self._labels() if name in others} | seen["samples"]
            )
            own = {"function": self.transformation_fn, "names": seen["features"], "samples": seen["samples"]}
            make, read = functools.partial(RawPredictor, **own, present=present), read + present
        elif preprocess.rest:
            texts = {
                n: [""] if dtype in (TEXT, BYTES) or n in preprocess.classes else [0]
                for n, (_, dtype) in preprocess.types.items()
            }
            present = usable_in(
                schema, {n: [] if n in preprocess.columns else texts.get(n, []) for n in others}
            )
            own = {
                "others": [name for name in self._not_inputs() if name not in read],
                "samples": metadata.get("samples", []),
            }
            make, read = functools.partial(FunctionPredictor, **own, present=present), read + present
        predictor = make(
            network=self._make_network(len(self._predicted())),
            features=features,
            encoding=encoding,
            columns=choose(read, schema),
            batch_size=checks.whole("batch_size", self.batch_size),
            preprocess=preprocess,
            ragged=metadata.get("ragged", ()),
            use_gpu=self.use_gpu,
            postprocess=checks.function("postprocess", self.postprocess),
        )
        predictor = self._with_outputs(predictor, source)
        names = predictor.fields.names
        for name in (
            name for name in names if (adds_columns and name in schema.names) or names.count(name) > 1
        ):
            how = "with setOutputCols" if self.postprocess is None else "in postprocess"
            raise ValueError(f"there is already a column {name!r}; choose other names {how}")
        return predictor

    def _with_outputs(self, predictor: Predictor, source: Source) -> Predictor:
        """The schema is needed before any row is read."""

        def example() -> tuple[Inputs, int]:
            inputs = self._blank_inputs()
            return inputs_from(predictor, source) if inputs is None else (inputs, ROWS)

        if self.postprocess is not None:
            try:
                fields = self._postprocessed(predictor.network, *example())
            except Exception:  # real rows may do where blank ones do not
                if source.engine.first_rows(source, predictor.columns) is None:
                    raise
                fields = self._postprocessed(predictor.network, *inputs_from(predictor, source))
            return dataclasses.replace(predictor, fields=fields)
        described = self._describe_outputs(lambda: output_sizes(predictor.network, *example()), source.schema)
        varies = predictor.preprocess.rest or not all(spec.shape for spec in predictor.features)
        outputs = [
            OutputColumn(name, each["type"], None if varies and each["type"] == VECTOR else each["size"])
            for name, each in zip(self.getOutputCols(), described, strict=True)
        ]
        fields = pa.schema((output.name, output.arrow_type) for output in outputs)
        return dataclasses.replace(predictor, outputs=outputs, fields=fields)

    def _postprocessed(self, network: Network, inputs: Inputs, rows: int) -> pa.Schema:
        if self.output_cols is not None:
            raise ValueError("postprocess names the new columns, so output_cols cannot")
        columns = postprocessed(self.postprocess(network(inputs)), rows)
        for name in (name for name, column in columns.items() if pa.types.is_null(innermost(column).type)):
            raise ValueError(
                f"postprocess gave {name!r} no value that tells its type: return a pyarrow array"
            )
        return pa.schema((name, column.type) for name, column in columns.items())

    def _blank_inputs(self) -> Inputs | None:
        return blank_inputs(self._features(), self._metadata or {}, bool(Preprocess.of(self.preprocess).rest))

    def _encoding(
        self, schema: pa.Schema, features: Sequence[TensorSpec], is_mended: bool, plain: Sequence[str]
    ) -> Encoding:
        """With `is_mended`, a function stands between the columns and the model."""
        specs = by_column(features, but=Preprocess.of(self.preprocess).columns)
        specs = specs if is_mended else [*self._check_text(schema, specs)]
        return for_transform(schema, specs, self._metadata, is_mended, plain)

    def _labels(self) -> list[str]:
        return checks.names("label_columns", self.label_columns)

    def _not_inputs(self) -> list[str]:
        """Return the keys of a function's dict that the model is not given."""
        return [name for name in (*self._labels(), self.sample_weight_col) if name]

    def _predicted(self) -> list[str]:
        """Return what the outputs are named after."""
        return self._labels()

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
        coded = Preprocess.of(self.preprocess).coded
        return feature_specs(
            "feature_columns", self.feature_columns, self.input_shapes, self.input_dtypes, coded
        )

    def _check_text(self, schema: pa.Schema, features: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
        """Check the features that the framework takes as text, and return the others."""
        return features

    def _predictor_class(self, features: Sequence[TensorSpec]) -> type[Predictor]:
        return Predictor

    def _describe_outputs(
        self, try_sizes: Callable[[], list[int]], schema: pa.Schema
    ) -> list[dict[str, Any]]:
        known: list[dict[str, Any]] = (self._metadata or {}).get("outputs", [])
        labels = self._predicted()
        return known if len(known) == len(labels) else describe_outputs(schema, labels, try_sizes())


def output_sizes(network: Network, inputs: Inputs, rows: int) -> list[int]:
    """Return the values that each output has for a row."""
    return [output.size // rows for output in network.outputs(network(inputs), inputs)]

"""The fit procedure on the driver, and the parameters that all estimators share."""

import dataclasses
import functools
import secrets
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from roundel._data.schema import choose
from roundel._fit import attempts, transformation
from roundel._fit.attempts import Receiver
from roundel._fit.fit import Framework, Outcome, fit_on_worker
from roundel._fit.parameters import checks
from roundel._fit.parameters.archive import Saveable
from roundel._fit.parameters.fields import parameter, replaced, without_effect
from roundel._fit.plan import Plan
from roundel._fit.prediction.model import Model
from roundel._fit.prediction.predictor import describe_outputs
from roundel._fit.reports import timing
from roundel._fit.state import FitState
from roundel._fit.stores import parquet
from roundel._fit.stores.run_folder import CheckpointFile, as_store
from roundel._fit.tensors import TensorSpec, columns_of, feature_specs, label_specs
from roundel._job.engine import Workers, open_frame
from roundel._job.run import run_job
from roundel._job.task import ShardOptions

FrameworkT = TypeVar("FrameworkT", bound=Framework)
ModelT = TypeVar("ModelT", bound=Model)

_SEEDS = 2**63
_Shapes = Sequence[Sequence[int]]


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Estimator(Saveable, Generic[FrameworkT, ModelT]):
    """A framework's estimator adds its own parameters, makes its Framework, and wraps the result."""

    _run_prefix: ClassVar[str]

    num_proc: int | None = parameter("the number of workers; by default the engine's choice")
    backend: Any = parameter("a SparkBackend or a RayBackend, in place of num_proc", saved=False)
    store: Any = parameter("a Store or a path, where a checkpoint is kept after each epoch", saved=False)
    run_id: str | None = parameter("the run's name in the store; the same fit resumes from its checkpoint")
    warm_start: bool = parameter("whether to start a new run from the weights in run_id's checkpoint", False)
    feature_cols: Sequence[str] | None = parameter("the columns passed to the model, in order")
    input_shapes: _Shapes | None = parameter("the shape of each feature, with -1 for the batch")
    input_dtypes: Sequence[Any] | None = parameter("the dtype of each feature; float32 by default")
    label_cols: Sequence[str] | None = parameter("the columns paired with the model's outputs, in order")
    label_shapes: _Shapes | None = parameter("the shape of each label; by default its output's")
    sample_weight_col: str | None = parameter("a column by which each row's loss is multiplied")
    validation: float | str | None = parameter("the share of rows held out, or a column that marks them")
    batch_size: int = parameter("the rows in each worker's training batch", 32)
    val_batch_size: int | None = parameter("the rows in a validation batch; by default batch_size")
    epochs: int = parameter("the number of passes over the training rows", 1)
    shuffle: bool = parameter("whether each epoch takes the training rows in a new order", True)
    random_seed: int | None = parameter("the seed of the split, the order and the framework; else drawn")
    scale_lr: bool = parameter("whether the learning rate is multiplied by the number of workers", True)
    verbose: int = parameter("0 hides the progress bar and each epoch's line", 1)
    train_steps_per_epoch: int | None = parameter("the batches in an epoch; by default one pass")
    validation_steps_per_epoch: int | None = parameter("the batches in a validation; by default one pass")
    transformation_fn: Any = parameter("a function from a row's dict to a new one; see transform_input")
    transform_input: str | None = parameter("whether transform is to get 'raw' or 'prepared' rows")

    use_gpu: bool | None = parameter("whether each worker trains on a GPU; by default, if it has one")
    max_restarts: int = parameter("how often the fit goes on from its last checkpoint if a worker is lost", 0)
    checkpoint_every_n_steps: int | None = parameter("the batches between checkpoints within an epoch")

    data_module: Any = replaced("pass the DataFrame to fit, or write the loop with run_on_dataframe")

    shuffle_buffer_size: int | None = without_effect(accessor="ShufflingBufferSize")
    partitions_per_process: int = without_effect(10)
    train_reader_num_workers: int = without_effect(2, accessor="TrainReaderNumWorker")
    val_reader_num_workers: int = without_effect(2, accessor="ValReaderNumWorker")
    reader_pool_type: str = without_effect("thread")
    inmemory_cache_all: bool = without_effect(False, accessor="InMemoryCacheAll")
    mp_start_method: str | None = without_effect()
    compress_sparse_cols: bool = without_effect(False)

    @abstractmethod
    def _make_framework(self, plan: Plan) -> FrameworkT:
        """Check the framework's own parameters, and return what trains with them."""

    @abstractmethod
    def _make_model(
        self, framework: FrameworkT, result: bytes, schema: pa.Schema, /, **shared: Any
    ) -> ModelT:
        """Return the fitted model, given rank 0's `result` and the parameters that all models share."""

    def fit(self, df: Any) -> ModelT:
        """Train on `df`, which is any frame that `run_on_dataframe` takes, and return the fitted model.

        Bad parameters and bad data raise `ValueError`; a failure on a worker raises `WorkerError`.
        The model and the optimizer that the estimator was given are not changed.
        """
        began, run_id = time.monotonic(), self.run_id
        if run_id is None:
            run_id = f"{self._run_prefix}_{int(time.time())}_{uuid.uuid4().hex[:8]}"
        plan = self._plan(run_id)
        source = open_frame(df, self.backend)
        if (schema := source.schema) is None:
            raise ValueError("the data has zero rows")
        if plan.file is None or self.run_id is None:  # else a checkpoint may have codes for plain strings
            plan.check_schema(schema)
        columns = columns_of(plan.tensors, schema)
        if isinstance(plan.validation, str):
            columns = choose([*columns, plan.validation], schema)
        framework = self._make_framework(plan)

        def attempt(plan: Plan, receiver: Receiver) -> list[Outcome]:
            nonlocal source
            plan.check_schema(schema)
            if plan.max_restarts or (plan.warm_start and plan.resume_from):
                source = source.engine.keep(source, columns)
            if plan.file and not source.engine.can_deliver(source, plan.file.is_shared):
                plan.file.warn_out_of_reach()
            return run_job(
                functools.partial(fit_on_worker, plan=plan, framework=framework),
                source,
                Workers(self.num_proc, plan.use_gpu, framework.count_gpus, plan.repeatable),
                ShardOptions(columns, balance=True if plan.validation is None else None),
                on_event=receiver.on_event,
            )

        outcomes, lost = attempts.run(attempt, plan, framework)
        assert outcomes[0].result is not None
        if plan.show_progress:
            before = timing.HAND_OFF if source.engine.prepares_rows_first else timing.START_UP
            times = [outcome.times for outcome in outcomes]
            print(timing.describe(times, outcomes[0].rows, time.monotonic() - began, lost, before))

        sizes = next((outcome.output_sizes for outcome in outcomes if outcome.output_sizes), None)
        labels = [label.column for label in plan.labels]
        return self._make_model(
            framework,
            outcomes[0].result,
            schema,
            history=outcomes[0].history,
            feature_columns=[feature.column for feature in plan.features],
            input_shapes=[list(feature.shape or ()) for feature in plan.features],
            input_dtypes=[feature.dtype for feature in plan.features],
            label_columns=labels,
            run_id=run_id,
            transformation_fn=self.transformation_fn,
            transform_input=self.transform_input,
            _metadata={
                "outputs": describe_outputs(outcomes[0].schema, labels, sizes) if sizes else [],
                **outcomes[0].columns,
                "transformation": transformation.record(plan.features, [o.transformation for o in outcomes]),
            },
        )

    def fit_on_parquet(
        self, params: Mapping[str, Any] | None = None, dataset_idx: int | None = None
    ) -> ModelT:
        """Train on the Parquet files at the store's `get_train_data_path(dataset_idx)`.

        Nothing is split: if `validation` is set, the files at `get_val_data_path` are the validation rows.
        `params` replaces parameters, by name, for this fit.
        """
        return dataclasses.replace(self, **(params or {}))._fit_on_parquet(parquet.read_here, dataset_idx)

    def _fit_on_parquet(self, read: Callable[..., Any], dataset_idx: int | None) -> ModelT:
        store, validates = as_store(self.store), bool(self.validation)
        marked = dataclasses.replace(self, validation=parquet.HELD_OUT if validates else None)
        columns = [spec.column for spec in marked._plan(self._run_prefix).tensors]
        return marked.fit(read(store, parquet.locate(store, dataset_idx, validates), columns))

    def _plan(self, run_id: str) -> Plan:
        if self.num_proc is not None:
            checks.whole("num_proc", self.num_proc)
            if self.backend is not None:
                raise ValueError("give num_proc or backend, not both")
        transformation.check_transform_input(self.transform_input)
        weight = self.sample_weight_col
        if weight is not None and not isinstance(weight, str):
            raise ValueError(f"sample_weight_col must be a column name, as a string, not {weight!r}")
        features = checks.names("feature_cols", self.feature_cols)
        val_batch_size = self.batch_size if self.val_batch_size is None else self.val_batch_size
        seed = secrets.randbits(32) if self.random_seed is None else self.random_seed
        if self.warm_start and (self.run_id is None or CheckpointFile.of(self.store, run_id) is None):
            raise ValueError("warm_start needs the store and the run_id whose weights it is to start from")
        return Plan(
            features=feature_specs(features, self.input_shapes, self.input_dtypes),
            labels=label_specs(checks.names("label_cols", self.label_cols), self.label_shapes),
            sample_weight=None if weight is None else TensorSpec("sample_weight_col", weight, shape=(-1,)),
            batch_size=checks.whole("batch_size", self.batch_size),
            val_batch_size=checks.whole("val_batch_size", val_batch_size),
            epochs=checks.whole("epochs", self.epochs),
            train_steps=checks.optional_whole("train_steps_per_epoch", self.train_steps_per_epoch),
            validation_steps=checks.optional_whole(
                "validation_steps_per_epoch", self.validation_steps_per_epoch
            ),
            validation=checks.validation(self.validation),
            transformation=checks.function("transformation_fn", self.transformation_fn),
            shuffle=bool(self.shuffle),
            scale_lr=bool(self.scale_lr),
            show_progress=bool(self.verbose),
            use_gpu=None if self.use_gpu is None else bool(self.use_gpu),
            checkpoint_steps=checks.optional_whole("checkpoint_every_n_steps", self.checkpoint_every_n_steps),
            max_restarts=checks.whole("max_restarts", self.max_restarts, minimum=0),
            start=FitState(checks.whole("random_seed", seed, minimum=None) % _SEEDS, id=uuid.uuid4().hex),
            warm_start=bool(self.warm_start),
            seed_was_given=self.random_seed is not None,
            file=CheckpointFile.of(self.store, run_id),
        )

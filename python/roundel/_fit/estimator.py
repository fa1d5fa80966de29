"""The fit procedure on the driver, and the parameters that all estimators share."""

import dataclasses
import functools
import os
import secrets
import time
import uuid
import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from roundel._comm.compression import Compression
from roundel._data.held_out import HELD_OUT
from roundel._data.schema import choose
from roundel._fit import attempts, transformation
from roundel._fit.attempts import Receiver
from roundel._fit.fit import Framework, Outcome
from roundel._fit.parameters import checks
from roundel._fit.parameters.archive import Saveable
from roundel._fit.parameters.fields import parameter, parameters_of, replaced, without_effect
from roundel._fit.plan import Plan
from roundel._fit.prediction.learnt import parameters_from
from roundel._fit.prediction.model import Model
from roundel._fit.preprocess import Preprocess
from roundel._fit.replay import replay_on_worker
from roundel._fit.reports import timing, tracking
from roundel._fit.second_frame import open_second
from roundel._fit.shell import fit_on_worker
from roundel._fit.state import FitState
from roundel._fit.stores import parquet
from roundel._fit.stores.run_folder import CheckpointFile, as_store
from roundel._fit.tensors import TensorSpec, columns_of, feature_specs, label_specs
from roundel._job.engine import Source, Workers, open_frame
from roundel._job.run import run_job
from roundel._job.task import ShardOptions

FrameworkT = TypeVar("FrameworkT", bound=Framework)
ModelT = TypeVar("ModelT", bound=Model)

Self = TypeVar("Self")

_SEEDS = 2**63
_RESTARTS = 3  # of an elastic fit on an engine that cannot change a running job
_HANDED_ON = (  # to the model
    *("transformation_fn", "transform_input", "postprocess", "label_shapes", "label_dtypes"),
    *("sample_weight_col", "use_gpu", "memory_limit", "storage_options"),
)

_drawn_seeds: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by estimator, for `replay`


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Estimator(Saveable, Generic[FrameworkT, ModelT]):
    """A framework's estimator adds its own parameters, makes its Framework, and wraps the result."""

    _run_prefix: ClassVar[str]

    num_proc: Any = parameter("the number of workers, by default the engine's; (least, most) is elastic")
    virtual_workers: int | None = parameter("train as so many workers would, on any number of processes")
    backend: Any = parameter("a SparkBackend or a RayBackend, in place of num_proc", saved=False)
    store: Any = parameter("a Store or a path, where a checkpoint is kept after each epoch", saved=False)
    run_id: str | None = parameter("the run's name in the store; the same fit resumes from its checkpoint")
    warm_start: bool = parameter("whether to start a new run from the weights in run_id's checkpoint", False)
    feature_cols: Any = parameter("the model's columns in order, or a dict from its keywords to columns")
    input_shapes: Any = parameter("the shape of each feature, with -1 for the batch; by default its own")
    input_dtypes: Any = parameter("the dtype of each feature; by default float32, or int64 for a Vocabulary")
    label_cols: Sequence[str] | None = parameter("the columns paired with the model's outputs, in order")
    label_shapes: Any = parameter("the shape of each label; by default its output's")
    label_dtypes: Any = parameter("the dtype of each label; by default what the loss needs")
    preprocess: Any = parameter("steps for fit, evaluate and transform: fitted ones, or functions of a batch")
    augment: Any = parameter("a function of a training batch, after preprocess; it may take rng")
    postprocess: Any = parameter("a function from the model's output to a dict of columns, for transform")
    sample_weight_col: str | None = parameter("a column by which each row's loss is multiplied")
    validation: Any = parameter("the share of rows held out, a column that marks them, or a second frame")
    validation_group_col: str | None = parameter("a column whose groups a share of rows does not divide")
    batch_size: int = parameter("the rows in each worker's training batch", 32)
    val_batch_size: int | None = parameter("the rows in a validation batch; by default batch_size")
    epochs: int = parameter("the number of passes over the training rows", 1)
    shuffle: bool = parameter("whether each epoch takes the training rows in a new order", True)
    random_seed: int | None = parameter("the seed of the split, the order and the framework; else drawn")
    learning_rate: float | None = parameter("a rate in place of the optimizer's own")
    scale_lr: bool = parameter("whether the learning rate is multiplied by the number of workers", True)
    verbose: int = parameter("0 hides the progress bar and each epoch's line", 1)
    train_steps_per_epoch: int | None = parameter("the batches in an epoch; by default one pass")
    validation_steps_per_epoch: int | None = parameter("the batches in a validation; by default one pass")
    transformation_fn: Any = parameter("a function from a row's dict to a new one; see transform_input")
    transform_input: str | None = parameter("whether transform is to get 'raw' or 'prepared' rows")

    on_epoch_end: Any = parameter("a function of each history entry, on the driver; true ends the fit")
    memory_limit: int | str | None = parameter("the memory for each worker's rows, past which they spill")
    storage_options: Any = parameter("for the file system of a frame that is a path", saved=False)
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
    def _make_model(self, framework: FrameworkT, result: Any, schema: pa.Schema, /, **shared: Any) -> ModelT:
        """Return the fitted model, given rank 0's `result` and the parameters that all models share."""

    def fit(self, df: Any) -> ModelT:
        """Train on `df`, which is any frame that `run_on_dataframe` takes, and return the fitted model.

        Bad parameters and bad data raise `ValueError`; a failure on a worker raises `WorkerError`.
        The model and the optimizer that the estimator was given are not changed.
        """
        return self._with_model()._fit(df, functools.partial(_drawn_seeds.__setitem__, self))

    def replay(self, df: Any, step: int) -> pa.Table:
        """Return the rows that a fit on `df` takes in one step, which counts from 1 over all epochs.

        It needs the fit's `random_seed`, or with `virtual_workers` this estimator's last fit.
        """
        seed = (
            _drawn_seeds.get(self)
            if self.random_seed is None and self._plan("").virtual_workers
            else self.random_seed
        )
        if seed is None:
            raise ValueError("replay needs the random_seed of the fit")
        same = dataclasses.replace(self, random_seed=seed, store=None, warm_start=False)._with_model()
        plan, number = same._plan(self._run_prefix), checks.whole("step", step) - 1
        source, held_out, columns = same._open(df, plan)
        if held_out is None and (plan.virtual_workers or not source.engine.divides_by_bytes):
            columns = None
        find = functools.partial(replay_on_worker, plan=plan, step=number)
        workers = dataclasses.replace(same._workers(plan), is_elastic=False)
        by_rank = run_job(
            find, _joined(source, held_out, columns), workers, same._shard(plan, held_out, columns)
        )
        rows = pa.concat_tables(filter(len, by_rank))
        return rows.drop_columns([HELD_OUT]) if held_out else rows

    def _with_model(self: Self) -> Self:
        """Return an equal estimator that has whatever the driver must know of a `model` function."""
        return self

    def _try_one_batch(self, plan: Plan, source: Source) -> None:
        """Refuse a model that cannot take its batches, if that can be seen at little cost."""

    def _open(self, df: Any, plan: Plan) -> tuple[Source, Source | None, Any]:
        """Return the frame, any second one for validation, and the columns that the fit reads."""
        source = open_frame(df, self.backend, self.storage_options)
        if (schema := source.schema) is None:
            raise ValueError("the data has zero rows")
        if plan.file is None or self.run_id is None:  # else a checkpoint may have codes for plain strings
            plan.check_schema(schema)
        columns = columns_of(plan.tensors, schema)
        held_out = None
        if checks.is_frame(self.validation):
            held_out = open_second(self.validation, source, plan, self.storage_options)
        elif (
            isinstance(self.validation, str)
            and self.validation not in schema.names
            and "/" in self.validation
        ):
            raise ValueError(
                "validation names a column if it is a string: give a second frame's path in a list"
            )
        splitting = [] if held_out else [plan.validation, plan.validation_group]
        return (
            source,
            held_out,
            choose([*columns, *(name for name in splitting if isinstance(name, str))], schema),
        )

    def _shard(self, plan: Plan, held_out: Source | None, columns: list[str] | None) -> ShardOptions:
        balance = True if plan.validation is None and not plan.virtual_workers else None
        return ShardOptions(
            [*columns, HELD_OUT] if held_out and columns else columns, balance, self.memory_limit
        )

    def _workers(self, plan: Plan, count_gpus: Callable[[], int] = lambda: 0) -> Workers:
        least, most = self.num_proc if plan.is_elastic else (1, plan.virtual_workers)
        count = None if plan.is_elastic else self.num_proc
        return Workers(count, plan.use_gpu, count_gpus, plan.repeatable, int(least), most, plan.is_elastic)

    def _fit(self, df: Any, note_seed: Callable[[int], None]) -> ModelT:
        began, run_id = time.monotonic(), self.run_id
        if run_id is None:
            run_id = f"{self._run_prefix}_{int(time.time())}_{uuid.uuid4().hex[:8]}"
        plan = self._plan(run_id)
        source, held_out, columns = self._open(df, plan)
        schema, shard = source.schema, self._shard(plan, held_out, columns)
        if plan.asks_driver and not source.engine.reaches_driver(source):
            raise ValueError(
                "on_epoch_end runs on the driver, which workers cannot reach under Spark Connect"
            )
        framework = self._make_framework(plan)
        self._try_one_batch(plan, source)
        workers = dataclasses.replace(
            self._workers(plan, framework.count_gpus), libraries=framework.libraries()
        )
        if plan.is_elastic and source.engine.offer(source, workers) is None:
            plan = dataclasses.replace(plan, is_elastic=False, max_restarts=plan.max_restarts or _RESTARTS)

        def attempt(plan: Plan, receiver: Receiver) -> list[Outcome]:
            nonlocal source, held_out
            plan.check_schema(schema)
            note_seed(plan.start.seed)
            engine = source.engine
            if plan.max_restarts or plan.is_elastic or (plan.warm_start and plan.resume_from):
                source, held_out = engine.keep(source, columns), held_out and engine.keep(held_out, columns)
            if plan.file and not engine.can_deliver(source, plan.file.is_shared):
                plan.file.warn_out_of_reach()
            first, *others = run_job(
                functools.partial(fit_on_worker, plan=plan, framework=framework),
                _joined(source, held_out, columns),
                dataclasses.replace(workers, repeatable=plan.repeatable, is_elastic=plan.is_elastic),
                shard,
                on_event=receiver.on_event,
            )
            assert first is not None
            return [first, *(first.others[1:] or filter(None, others))]

        given = {name: getattr(self, name) for name in parameters_of(type(self))}
        with tracking.tracked(
            given | {"run_id": run_id} | ({"validation": "a frame"} if held_out else {})
        ) as log:

            def on_epoch(entry: dict[str, Any]) -> object:
                if log is not None:
                    log(entry)
                return self.on_epoch_end and self.on_epoch_end(entry)

            outcomes, lost, processes = attempts.run(attempt, plan, framework, on_epoch)
        if plan.show_progress:
            before = timing.HAND_OFF if source.engine.prepares_rows_first else timing.START_UP
            times = [outcome.times for outcome in outcomes]
            print(timing.describe(times, outcomes[0].rows, time.monotonic() - began, lost, before, processes))
        shared = {name: getattr(self, name) for name in _HANDED_ON} | parameters_from(plan, outcomes)
        return self._make_model(framework, outcomes[0].result, schema, run_id=run_id, **shared)

    def fit_on_parquet(
        self, params: Mapping[str, Any] | None = None, dataset_idx: int | None = None
    ) -> ModelT:
        """Train on the Parquet files at the store's `get_train_data_path(dataset_idx)`.

        Nothing is split: if `validation` is set, the files at `get_val_data_path` are the validation rows.
        `params` replaces parameters, by name, for this fit.
        """
        return dataclasses.replace(self, **(params or {}))._fit_on_parquet(parquet.read_here, dataset_idx)

    def _fit_on_parquet(self, read: Callable[..., Any], dataset_idx: int | None) -> ModelT:
        if checks.is_frame(self.validation):
            raise ValueError(
                "fit_on_parquet reads the store's validation files, so validation cannot be a frame"
            )
        store, validates = as_store(self.store), bool(self.validation)
        marked = dataclasses.replace(
            self, validation=HELD_OUT if validates else None, validation_group_col=None
        )
        columns = marked._with_model()._plan(self._run_prefix).columns
        return marked.fit(read(store, parquet.locate(store, dataset_idx, validates), columns))

    def _label_names(self) -> list[str]:
        return checks.names("label_cols", self.label_cols)

    def _plan(self, run_id: str) -> Plan:
        virtual_workers, is_elastic = checks.workers(self.num_proc, self.virtual_workers)
        if self.num_proc is not None and self.backend is not None and not is_elastic:
            raise ValueError("give num_proc or backend, not both")
        if virtual_workers and not self.shuffle:
            raise ValueError("virtual_workers orders the rows by their values, so shuffle cannot be False")
        if virtual_workers and getattr(self, "gradient_compression", None) not in (None, Compression.none):
            raise ValueError(
                "virtual_workers cannot be used with gradient_compression, which rounds by process"
            )
        threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        threads = threads if threads.isdecimal() and int(threads) else "1"
        transformation.check_transform_input(self.transform_input)
        weight = self.sample_weight_col
        if weight is not None and not isinstance(weight, str):
            raise ValueError(f"sample_weight_col must be a column name, as a string, not {weight!r}")
        preprocess = Preprocess.of(self.preprocess)
        features = feature_specs(
            "feature_cols", self.feature_cols, self.input_shapes, self.input_dtypes, preprocess.coded
        )
        if self.transformation_fn is not None and (preprocess.steps or self.augment or features[0].keyword):
            raise ValueError(
                "transformation_fn cannot be used with preprocess, augment or a dict of feature_cols: "
                "make it a function of preprocess"
            )
        checks.function("postprocess", self.postprocess)
        validation = HELD_OUT if checks.is_frame(self.validation) else checks.validation(self.validation)
        group = self.validation_group_col
        if group is not None and not (isinstance(group, str) and isinstance(validation, float)):
            raise ValueError(
                "validation_group_col must be a column's name, and needs a fraction as validation"
            )
        val_batch_size = self.batch_size if self.val_batch_size is None else self.val_batch_size
        seed = secrets.randbits(32) if self.random_seed is None else self.random_seed
        if self.warm_start and (self.run_id is None or CheckpointFile.of(self.store, run_id) is None):
            raise ValueError("warm_start needs the store and the run_id whose weights it is to start from")
        return Plan(
            features=features,
            labels=label_specs(self._label_names(), self.label_shapes, self.label_dtypes, preprocess.coded),
            sample_weight=None if weight is None else TensorSpec("sample_weight_col", weight, shape=(-1,)),
            batch_size=checks.whole("batch_size", self.batch_size),
            val_batch_size=checks.whole("val_batch_size", val_batch_size),
            epochs=checks.whole("epochs", self.epochs),
            train_steps=checks.optional_whole("train_steps_per_epoch", self.train_steps_per_epoch),
            validation_steps=checks.optional_whole(
                "validation_steps_per_epoch", self.validation_steps_per_epoch
            ),
            validation=validation,
            validation_group=group,
            preprocess=preprocess,
            augment=checks.function("augment", self.augment),
            learning_rate=checks.positive("learning_rate", self.learning_rate, may_be_zero=True),
            asks_driver=checks.function("on_epoch_end", self.on_epoch_end) is not None,
            transformation=checks.function("transformation_fn", self.transformation_fn),
            shuffle=bool(self.shuffle),
            scale_lr=bool(self.scale_lr),
            show_progress=bool(self.verbose),
            use_gpu=None if self.use_gpu is None else bool(self.use_gpu),
            checkpoint_steps=checks.optional_whole("checkpoint_every_n_steps", self.checkpoint_every_n_steps),
            max_restarts=checks.whole("max_restarts", self.max_restarts, minimum=0),
            virtual_workers=virtual_workers,
            is_elastic=is_elastic,
            start=FitState(
                checks.whole("random_seed", seed, minimum=None) % _SEEDS,
                threads=int(threads) if virtual_workers else 0,
                id=uuid.uuid4().hex,
            ),
            warm_start=bool(self.warm_start),
            seed_was_given=self.random_seed is not None,
            file=CheckpointFile.of(self.store, run_id),
        )


def _joined(source: Source, held_out: Source | None, columns: list[str]) -> Source:
    return source.engine.join(source, held_out, columns) if held_out else source

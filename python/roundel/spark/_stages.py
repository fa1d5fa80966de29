"""Spark ML stages around Roundel's estimators and models, with a real `Param` for each parameter."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pyspark.ml
from pyspark.ml.param import Param, Params
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from roundel._data.held_out import HELD_OUT
from roundel._fit.parameters.fields import Parameter, add_accessors, parameters_of
from roundel._fit.stores.parquet import Folder
from roundel._fit.stores.store import FilesystemStore
from roundel.spark._stage_files import StageReader, StageWriter

if TYPE_CHECKING:
    from pyspark.ml._typing import ParamMap

S = TypeVar("S", bound="_Stage")

_SPARK_NAMES = {"output_cols": "outputCols"}  # where Spark ML has a name of its own


class _Stage(Params, MLReadable[Any], MLWritable):
    """A subclass names the class that it wraps: `class Stage(EstimatorStage, wraps=Plain)`."""

    _wraps: ClassVar[type[Any]]
    _parameters: ClassVar[dict[str, Parameter]]

    def __init_subclass__(cls, wraps: type[Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if wraps is None:
            return
        cls._wraps, cls._parameters = wraps, parameters_of(wraps)
        for name, declared in cls._parameters.items():
            spark_name = _SPARK_NAMES.get(name, name)
            setattr(cls, spark_name, Param(Params._dummy(), spark_name, declared.doc))
        add_accessors(cls, cls._parameters, read=cls._read, write=cls._write)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()
        for name, declared in self._parameters.items():
            self._defaultParamMap[self._param(name)] = declared.accept(name, None)
        self.setParams(**kwargs)

    def setParams(self: S, **kwargs: Any) -> S:
        """Set parameters by the constructor's keywords, and return this stage. None means the default."""
        for name, value in kwargs.items():
            if name not in self._parameters:
                raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {name!r}")
            self._write(name, value)
        return self

    def write(self) -> StageWriter:
        """Return a writer for this stage as it is now. `store` and `backend` are left out."""
        # Packed now, since overwriting starts by deleting: a stage that cannot be pickled must cost nothing.
        return StageWriter(self, self._wraps._pack(self._given()))

    @classmethod
    def read(cls) -> StageReader:
        """Return a reader. Loading runs pickled code, so load only what you trust."""
        return StageReader(cls)

    def _given(self) -> dict[str, Any]:
        return {name: self._read(name) for name in self._parameters if self.isSet(self._param(name))}

    def _param(self, name: str) -> "Param[Any]":
        return self.getParam(_SPARK_NAMES.get(name, name))

    def _read(self, name: str) -> Any:
        return self.getOrDefault(self._param(name))

    def _write(self, name: str, value: Any) -> None:
        if value is None:
            self.clear(self._param(name))
        else:
            self.set(self._param(name), self._parameters[name].accept(name, value))

    def _unwrap(self) -> Any:
        return self._wraps(**self._given())

    if TYPE_CHECKING:

        def __getattr__(self, param_or_accessor: str) -> Any: ...


class ModelStage(_Stage, pyspark.ml.Model):
    """The base of the fitted stages."""

    def getOutputCols(self) -> list[str]:
        """Return the names of the columns that `transform` adds."""
        return list(self._unwrap().getOutputCols())

    def setLabelColoumns(self: S, value: list[str]) -> S:
        """The same as `setLabelColumns`, as Horovod spells it."""
        return self.setParams(label_columns=value)

    def plot_loss(self, ax: Any = None) -> Any:
        """Draw each epoch's training and validation loss on Matplotlib axes, or new ones, and return them."""
        return self._unwrap().plot_loss(ax)

    def evaluate(self, df: Any, num_proc: int | None = None, backend: Any = None) -> dict[str, Any]:
        """Return the loss and the metrics over all the rows of `df`, by name, computed on the executors."""
        return dict(self._unwrap().evaluate(df, num_proc, backend))

    def save(self, path: str, include_optimizer: bool = True) -> None:
        """Save it as Spark ML does. Without its optimizer's state it predicts the same, and is smaller."""
        StageWriter(self, self._wraps._pack(self._given(), include_optimizer)).save(path)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        transformed: DataFrame = self._unwrap().transform(dataset)
        return transformed


M = TypeVar("M", bound=ModelStage)


class EstimatorStage(_Stage, pyspark.ml.Estimator[M]):
    """The base of the estimator stages."""

    _model_stage: type[M]

    def fit_on_parquet(self, params: "ParamMap | None" = None, dataset_idx: int | None = None) -> M:
        """Train in the active Spark session on the Parquet files at the store's data paths."""
        fitted = self.copy(params)._unwrap()._fit_on_parquet(read_on_spark, dataset_idx)
        return self._model_stage(**vars(fitted))

    def replay(self, dataset: DataFrame, step: int) -> Any:
        """Return the rows of one training step, counted from 1, as an Arrow table. It needs `random_seed`."""
        return self._unwrap().replay(dataset, step)

    def fitMultiple(self, dataset: DataFrame, paramMaps: "Sequence[ParamMap]") -> Iterator[tuple[int, M]]:
        """Fit once for each map, as Spark's tuners ask. Fits that would resume one another are refused."""
        for params in paramMaps:
            stage = self.copy(params)
            if stage.getStore() is not None and self.getRunId() is not None and self.run_id not in params:
                raise ValueError(
                    f"with a store and run_id={self.getRunId()!r}, each of these fits would resume the one "
                    "before it: leave run_id out, and each gets its own"
                )
        return super().fitMultiple(dataset, paramMaps)

    def _fit(self, dataset: DataFrame) -> M:
        return self._model_stage(**vars(self._unwrap().fit(dataset)))


def read_on_spark(store: FilesystemStore, folders: list[Folder], columns: list[str]) -> Any:
    """Return a DataFrame of the rows. Spark reads only the columns that are used."""

    def read(folder: Folder) -> Any:
        reader, urls = SparkSession.active().read, [folder.url]
        root = store.get_localized_path(folder.url)
        # Spark looks for a stream's log only in the very folder that it is given.
        if folder.is_streamed and folder.files[0].path != root:
            urls = [folder.url + file.path.removeprefix(root) for file in folder.files]
            reader = reader.option("basePath", _for_spark(folder.url))
        escapes = {ord(c): f"\\{c}" for c in "\\*?[]{}"}  # Spark takes a path as a pattern.
        return reader.parquet(*(_for_spark(url).translate(escapes) for url in urls))

    first, *rest = (read(folder).withColumn(HELD_OUT, sql.lit(i > 0)) for i, folder in enumerate(folders))
    return first.unionByName(rest[0], allowMissingColumns=True) if rest else first


def _for_spark(url: str) -> str:
    """Spark has its own name for S3."""
    return "s3a" + url.removeprefix("s3") if url.startswith("s3://") else url

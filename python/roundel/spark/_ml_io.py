"""Saving and loading stages where Spark ML does, through Spark's own file systems."""

import posixpath
from typing import TYPE_CHECKING, Any

from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter
from pyspark.sql import SparkSession

if TYPE_CHECKING:
    from roundel.spark._ml import _Stage

_PIECE_BYTES = 4 << 20


def _spark_for_metadata(session: SparkSession) -> Any:
    return session.sparkContext if session.version.startswith("3.") else session


class StageWriter(MLWriter):
    """Writes Spark ML's `metadata`, and in `data` the file that the plain class saves, in pieces."""

    def __init__(self, stage: "_Stage") -> None:
        super().__init__()
        self._stage = stage
        # Now, since overwriting starts by deleting: a stage that cannot be pickled must cost nothing.
        self._packed = stage._wraps._pack(stage._given())

    def saveImpl(self, path: str) -> None:
        spark, starts = self.sparkSession, range(0, len(self._packed), _PIECE_BYTES)
        pieces = [(start, self._packed[start : start + _PIECE_BYTES]) for start in starts]
        DefaultParamsWriter.saveMetadata(self._stage, path, _spark_for_metadata(spark), paramMap={})
        rows = spark.sparkContext.parallelize(pieces, len(pieces))
        spark.createDataFrame(rows, "start long, piece binary").write.parquet(posixpath.join(path, "data"))


class StageReader(MLReader[Any]):
    def __init__(self, kind: "type[_Stage]") -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        spark = self.sparkSession
        metadata = DefaultParamsReader.loadMetadata(path, _spark_for_metadata(spark))
        if metadata["paramMap"]:  # Horovod keeps its pickles there
            raise ValueError(f"cannot load {path}: it holds a {metadata['class']} that Roundel did not save")
        pieces = sorted(spark.read.parquet(posixpath.join(path, "data")).select("start", "piece").collect())
        values = self._kind._wraps._unpack(b"".join(piece for _, piece in pieces), path)
        return self._kind()._resetUid(metadata["uid"]).setParams(**values)

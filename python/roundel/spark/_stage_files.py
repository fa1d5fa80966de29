"""Saving and loading stages where Spark ML does, through Spark's own file systems."""

import contextlib
import posixpath
from typing import Any

from pyspark.ml.param import Params
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter
from pyspark.sql import DataFrame, Row, SparkSession

from roundel._engines.spark.sessions import cluster_of, is_connect
from roundel._fit.stores.store import Store

_PIECE_BYTES = 4 << 20
_PIECES_PER_REQUEST = 12  # under Spark Connect, which limits a message to 128 MiB
_SCHEMA = "start long, piece binary"


def _spark_for_metadata(session: SparkSession) -> Any:
    return session.sparkContext if session.version.startswith("3.") else session


class StageWriter(MLWriter):
    """Writes Spark ML's `metadata`, and in `data` the file that the plain class saves, in pieces."""

    def __init__(self, stage: Params, packed: bytes) -> None:
        super().__init__()
        self._stage, self._packed = stage, packed

    def saveImpl(self, path: str) -> None:
        spark, starts = self.sparkSession, range(0, len(self._packed), _PIECE_BYTES)
        pieces = [(start, self._packed[start : start + _PIECE_BYTES]) for start in starts]
        DefaultParamsWriter.saveMetadata(self._stage, path, _spark_for_metadata(spark), paramMap={})
        data = posixpath.join(path, "data")
        if is_connect(spark):
            for first in range(0, len(pieces), _PIECES_PER_REQUEST):
                rows = spark.createDataFrame(pieces[first : first + _PIECES_PER_REQUEST], _SCHEMA)
                rows.write.parquet(data, mode="append" if first else "error")
        else:
            one_each = spark.sparkContext.parallelize(pieces, len(pieces))
            spark.createDataFrame(one_each, _SCHEMA).write.parquet(data)

    def _handleOverwrite(self, path: str) -> None:
        if is_connect(self.sparkSession):  # the base class knows only the JVM
            from pyspark.ml.connect.readwrite import RemoteMLWriter

            RemoteMLWriter.handleOverwrite(path, True)
        else:
            super()._handleOverwrite(path)


def _fetch(pieces: DataFrame) -> list[Row]:
    """In as many queries as `spark.driver.maxResultSize` takes."""
    starts = sorted(row.start for row in pieces.select("start").collect())
    limit = cluster_of(pieces.sparkSession).max_result_bytes() if len(starts) > 1 else None
    if limit is None:
        return pieces.collect()
    at_once = max(limit // 2 // _PIECE_BYTES, 1)
    groups = [starts[first : first + at_once] for first in range(0, len(starts), at_once)]
    return [row for each in groups for row in pieces.where(pieces.start.between(each[0], each[-1])).collect()]


def _is_file(path: str) -> bool:
    """Spark has file systems that this process lacks."""
    with contextlib.suppress(Exception):
        store = Store.create(path)
        return bool(store.fs.isfile(store.get_localized_path(path)))
    return False


class StageReader(MLReader[Any]):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        if _is_file(path):  # which the plain class has saved
            return self._kind(**vars(self._kind._wraps.load(path)))
        spark = self.sparkSession
        metadata = DefaultParamsReader.loadMetadata(path, _spark_for_metadata(spark))
        if metadata["paramMap"]:  # Horovod keeps its pickles there
            raise ValueError(f"cannot load {path}: it holds a {metadata['class']} that Roundel did not save")
        pieces = sorted(_fetch(spark.read.parquet(posixpath.join(path, "data")).select("start", "piece")))
        values = self._kind._wraps._unpack(b"".join(piece for _, piece in pieces), path)
        return self._kind()._resetUid(metadata["uid"]).setParams(**values)

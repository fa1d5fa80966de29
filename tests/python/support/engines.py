"""Each engine behind one interface. One is made from pytest's `request`, from which it takes its fixtures."""

import functools
import importlib

import pandas as pd
import pyarrow as pa

from support.dask_cluster import frame_of

SCHEMA = pa.schema({"id": pa.int64(), "x": pa.list_(pa.float64()), "y": pa.float64(), "held": pa.bool_()})


class Local:
    def __init__(self, request):
        pass

    def frame(self, partitions):
        """Return the engine's kind of frame, given pandas frames with the columns of SCHEMA."""
        return pa.concat_tables(pa.Table.from_pandas(each, SCHEMA, False) for each in partitions)

    def collect(self, frame):
        """Return the rows as a pandas frame, having checked that they came as the engine's kind."""
        assert isinstance(frame, pa.Table)
        return frame.to_pandas()


class Spark:
    _SCHEMA = "id long, x array<double>, y double, held boolean"

    def __init__(self, request):
        self._session = request.getfixturevalue("spark")

    def frame(self, partitions):
        rows = [[tuple(row.values()) for row in each.to_dict("records")] for each in partitions]
        spread = self._session.sparkContext.parallelize(rows, len(rows)).flatMap(lambda some: some)
        return self._session.createDataFrame(spread, self._SCHEMA)

    def collect(self, frame):
        return pd.DataFrame(row.asDict() for row in frame.collect())


class Connect(Spark):
    def __init__(self, request):
        self._session = request.getfixturevalue("spark_connect")

    def frame(self, partitions):
        rows = [[tuple(row.values()) for row in each.to_dict("records")] for each in partitions]
        frames = (self._session.createDataFrame(some, self._SCHEMA).coalesce(1) for some in rows)
        return functools.reduce(lambda left, right: left.union(right), frames)


class Ray:
    def __init__(self, request):
        request.getfixturevalue("ray_cluster")
        self._data = importlib.import_module("ray.data")

    def frame(self, partitions):
        return self._data.from_arrow([pa.Table.from_pandas(each, SCHEMA, False) for each in partitions])

    def collect(self, frame):
        assert isinstance(frame, self._data.Dataset)
        return pd.DataFrame(frame.take_all())


class Dask:
    def __init__(self, request):
        request.getfixturevalue("dask_client")

    def frame(self, partitions):
        return frame_of(partitions)

    def collect(self, frame):
        return frame.compute()


ENGINES = {"ray": Ray, "dask": Dask, "local": Local, "spark": Spark, "connect": Connect}

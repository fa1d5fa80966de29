"""Finding the cluster behind a Spark session."""

import contextlib

import pyspark
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from roundel._engines.spark.classic import ClassicCluster
from roundel._engines.spark.cluster import Cluster
from roundel._engines.spark.connect import ConnectCluster


def is_connect(session: SparkSession) -> bool:
    return any(kind.__module__.startswith("pyspark.sql.connect") for kind in type(session).__mro__)


def cluster_of(session: SparkSession) -> Cluster:
    return ConnectCluster(session) if is_connect(session) else ClassicCluster(session)


def active_cluster() -> Cluster:
    with contextlib.suppress(PySparkRuntimeError):
        return cluster_of(SparkSession.active())
    context = getattr(pyspark, "SparkContext", None)  # the pyspark-client package has none
    if context is None or context._active_spark_context is None:
        raise RuntimeError("there is no active Spark session; start one first, or use roundel.run")
    return cluster_of(SparkSession.builder.getOrCreate())

"""How an estimator starts its workers."""

from roundel._engines.spark.backend import Backend, SparkBackend

__all__ = ["Backend", "SparkBackend"]

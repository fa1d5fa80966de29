"""Spark ML stages that train and apply Lightning modules."""

from roundel.spark.lightning.estimator import TorchEstimator, TorchModel

__all__ = ["TorchEstimator", "TorchModel"]

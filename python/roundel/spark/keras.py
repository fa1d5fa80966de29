"""Spark ML stages that train and apply Keras models."""

from roundel._frameworks.keras.estimator import KerasEstimator as _PlainEstimator
from roundel._frameworks.keras.model import KerasModel as _PlainModel
from roundel.spark import _stages

__all__ = ["KerasEstimator", "KerasModel"]


class KerasModel(_stages.ModelStage, wraps=_PlainModel):
    """`roundel.KerasModel` as a Spark ML `Model`, with a `Param` for each of its keywords."""


class KerasEstimator(_stages.EstimatorStage[KerasModel], wraps=_PlainEstimator):
    """`roundel.KerasEstimator` as a Spark ML `Estimator`, with a `Param` for each of its keywords."""

    _model_stage = KerasModel

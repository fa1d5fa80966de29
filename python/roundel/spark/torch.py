"""Spark ML stages that train and apply PyTorch modules."""

from roundel._frameworks import torch as _plain
from roundel.spark import _stages

__all__ = ["TorchEstimator", "TorchModel"]


class TorchModel(_stages.ModelStage, wraps=_plain.TorchModel):
    """`roundel.TorchModel` as a Spark ML `Model`, with a `Param` for each of its keywords."""


class TorchEstimator(_stages.EstimatorStage[TorchModel], wraps=_plain.TorchEstimator):
    """`roundel.TorchEstimator` as a Spark ML `Estimator`, with a `Param` for each of its keywords."""

    _model_stage = TorchModel

"""Spark ML stages that train and apply PyTorch modules."""

from roundel._frameworks.torch.estimator import TorchEstimator as _PlainEstimator
from roundel._frameworks.torch.model import TorchModel as _PlainModel
from roundel.spark import _stages

__all__ = ["TorchEstimator", "TorchModel"]


class TorchModel(_stages.ModelStage, wraps=_PlainModel):
    """`roundel.TorchModel` as a Spark ML `Model`, with a `Param` for each of its keywords."""


class TorchEstimator(_stages.EstimatorStage[TorchModel], wraps=_PlainEstimator):
    """`roundel.TorchEstimator` as a Spark ML `Estimator`, with a `Param` for each of its keywords."""

    _model_stage = TorchModel

"""The Lightning stages, at the path where Horovod defines them."""

from collections.abc import Callable
from typing import Any

from roundel._frameworks.lightning.estimator import LightningEstimator as _PlainEstimator
from roundel._frameworks.lightning.model import LightningModel as _PlainModel
from roundel.spark import _stages

__all__ = ["MIN_PL_VERSION", "TorchEstimator", "TorchModel"]

MIN_PL_VERSION = "1.3.8"
"""Horovod's value, which programs compare with Lightning's version. Roundel itself needs Lightning 2.4."""


class TorchModel(_stages.ModelStage, wraps=_PlainModel):
    """`roundel.LightningModel` as a Spark ML `Model`, with a `Param` for each of its keywords."""

    def get_prediction_fn(self) -> Callable[[Any, Any], Any]:
        """Return `fn(model, row)`. If a subclass returns its own, `transform` calls it for each row."""
        plain: _PlainModel = super()._unwrap()
        return plain.get_prediction_fn()

    def _unwrap(self) -> Any:
        plain = super()._unwrap()
        plain.get_prediction_fn = self.get_prediction_fn
        return plain


class TorchEstimator(_stages.EstimatorStage[TorchModel], wraps=_PlainEstimator):
    """`roundel.LightningEstimator` as a Spark ML `Estimator`, with a `Param` for each of its keywords."""

    _model_stage = TorchModel

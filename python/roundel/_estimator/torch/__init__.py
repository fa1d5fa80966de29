"""The estimator for PyTorch modules."""

from roundel._estimator.torch.estimator import TorchEstimator
from roundel._estimator.torch.model import TorchModel

__all__ = ["TorchEstimator", "TorchModel"]

"""The estimator for PyTorch modules."""

from roundel._frameworks.torch.estimator import TorchEstimator
from roundel._frameworks.torch.model import TorchModel

__all__ = ["TorchEstimator", "TorchModel"]

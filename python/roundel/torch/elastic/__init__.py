"""Horovod's elastic training for torch."""

from roundel.common.elastic import run
from roundel.torch.elastic.sampler import ElasticSampler
from roundel.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]

"""Horovod's older elastic executor."""

from roundel._engines.ray import elastic as _elastic
from roundel._engines.ray.elastic import ElasticRayExecutor

__all__ = ["ElasticRayExecutor", "RayHostDiscovery"]


class RayHostDiscovery(_elastic.RayHostDiscovery):
    """As that of `roundel.ray.elastic_v2`, with the older keywords."""

    def __init__(self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: float = 1) -> None:
        super().__init__(use_gpu, cpus_per_slot, gpus_per_slot)

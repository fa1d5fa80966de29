"""Finding the hosts of `RayExecutor(min_workers=...)`."""

from roundel._engines.ray.elastic import RayHostDiscovery

__all__ = ["RayHostDiscovery"]

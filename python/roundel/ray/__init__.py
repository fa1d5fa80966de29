"""Training on Ray: Horovod's `RayExecutor`, and Ray Datasets as input."""

from typing import TYPE_CHECKING

from roundel._lazy import lazy_exports

if TYPE_CHECKING:
    from roundel._engines.ray.actor import BaseHorovodWorker
    from roundel._engines.ray.elastic import ElasticRayExecutor
    from roundel._engines.ray.engine import run_on_dataframe
    from roundel._engines.ray.executor import RayExecutor
    from roundel._engines.ray.options import RayBackend
    from roundel.ray._ml_dataset import RayMLDataset

__all__ = [
    "BaseHorovodWorker",
    "ElasticRayExecutor",
    "RayBackend",
    "RayExecutor",
    "RayMLDataset",
    "run_on_dataframe",
]

# Workers import this package for a dataset's classes, and should not wait for the driver's half of it.
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "BaseHorovodWorker": "roundel._engines.ray.actor",
        "ElasticRayExecutor": "roundel._engines.ray.elastic",
        "RayBackend": "roundel._engines.ray.options",
        "RayExecutor": "roundel._engines.ray.executor",
        "RayMLDataset": "roundel.ray._ml_dataset",
        "run_on_dataframe": "roundel._engines.ray.engine",
    },
)

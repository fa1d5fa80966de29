"""Distributed deep learning straight from DataFrames."""

from typing import TYPE_CHECKING

from roundel._errors import HorovodInternalError, WorkerError
from roundel._lazy import lazy_exports

if TYPE_CHECKING:
    from roundel._data.files.stated import Csv
    from roundel._data.shard import Shard
    from roundel._dispatch import run_on_dataframe
    from roundel._engine.api import run
    from roundel._estimator.keras.estimator import KerasEstimator as KerasEstimator
    from roundel._estimator.keras.model import KerasModel as KerasModel
    from roundel._estimator.lightning.estimator import LightningEstimator as LightningEstimator
    from roundel._estimator.lightning.model import LightningModel as LightningModel
    from roundel._estimator.torch import TorchEstimator as TorchEstimator
    from roundel._estimator.torch import TorchModel as TorchModel

__version__ = "0.1.0"

# The estimators are left out, so that `from roundel import *` needs no framework.
__all__ = ["Csv", "HorovodInternalError", "Shard", "WorkerError", "run", "run_on_dataframe"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "Csv": "roundel._data.files.stated",
        "KerasEstimator": "roundel._estimator.keras.estimator",
        "KerasModel": "roundel._estimator.keras.model",
        "LightningEstimator": "roundel._estimator.lightning.estimator",
        "LightningModel": "roundel._estimator.lightning.model",
        "Shard": "roundel._data.shard",
        "TorchEstimator": "roundel._estimator.torch",
        "TorchModel": "roundel._estimator.torch",
        "run": "roundel._engine.api",
        "run_on_dataframe": "roundel._dispatch",
    },
)

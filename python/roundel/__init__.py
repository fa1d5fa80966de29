"""Distributed deep learning straight from DataFrames."""

from typing import TYPE_CHECKING

from roundel._errors import HorovodInternalError, WorkerError
from roundel._lazy import lazy_exports

if TYPE_CHECKING:
    from roundel._data.files.stated import Csv
    from roundel._data.shard import Shard
    from roundel._data.steps.numbers import Impute, Standardize
    from roundel._data.steps.vocabulary import Vocabulary
    from roundel._engines.local.api import run
    from roundel._frameworks.keras.estimator import KerasEstimator as KerasEstimator
    from roundel._frameworks.keras.model import KerasModel as KerasModel
    from roundel._frameworks.lightning.estimator import LightningEstimator as LightningEstimator
    from roundel._frameworks.lightning.model import LightningModel as LightningModel
    from roundel._frameworks.torch.estimator import TorchEstimator as TorchEstimator
    from roundel._frameworks.torch.model import TorchModel as TorchModel
    from roundel._job.run import run_on_dataframe

__version__ = "0.1.0"

# The estimators are left out, so that `from roundel import *` needs no framework.
__all__ = [
    "Csv",
    "HorovodInternalError",
    "Impute",
    "Shard",
    "Standardize",
    "Vocabulary",
    "WorkerError",
    "run",
    "run_on_dataframe",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "Csv": "roundel._data.files.stated",
        "Impute": "roundel._data.steps.numbers",
        "KerasEstimator": "roundel._frameworks.keras.estimator",
        "KerasModel": "roundel._frameworks.keras.model",
        "LightningEstimator": "roundel._frameworks.lightning.estimator",
        "LightningModel": "roundel._frameworks.lightning.model",
        "Shard": "roundel._data.shard",
        "Standardize": "roundel._data.steps.numbers",
        "TorchEstimator": "roundel._frameworks.torch.estimator",
        "TorchModel": "roundel._frameworks.torch.model",
        "Vocabulary": "roundel._data.steps.vocabulary",
        "run": "roundel._engines.local.api",
        "run_on_dataframe": "roundel._job.run",
    },
)

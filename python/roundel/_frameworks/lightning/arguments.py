"""The arguments of Lightning's `Trainer`: checked on the driver, and completed on each worker."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from roundel._fit.plan import Plan
from roundel._fit.reports.history import Log
from roundel._fit.scratch import Scratch
from roundel._frameworks.lightning.packages import find

# What the estimator decides, with the values that do not contradict it.
_FIXED = {
    "strategy": ("auto", "roundel"),
    "accelerator": ("auto", "cpu", "gpu", "cuda"),
    "devices": ("auto", 1),
    "num_nodes": (1,),
    "sync_batchnorm": (False,),
}


def as_list(value: Any) -> list[Any]:
    """Lightning takes one callback or logger, or several."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def check(package: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's arguments without those that the estimator decides."""
    known = inspect.signature(find(package, "Trainer")).parameters
    if unknown := [name for name in arguments if name not in known]:
        raise ValueError(f"trainer_args has {unknown}, which Lightning 2's Trainer does not take")
    for name in _FIXED.keys() & arguments.keys():
        if arguments[name] not in _FIXED[name]:
            raise ValueError(
                f"trainer_args cannot set {name} to {arguments[name]!r}: each of the num_proc workers "
                "trains on one device, with Roundel's strategy"
            )
    for name, base in (("callbacks", "Callback"), ("logger", "loggers.Logger")):
        for value in as_list(arguments[name]):
            if not isinstance(value, find(package, base)):
                raise ValueError(f"{name} takes instances of {package}.{base}, not {value!r}")
            if isinstance(value, find(package, "callbacks.BatchSizeFinder")):
                raise ValueError("BatchSizeFinder cannot change the estimator's batches: set batch_size")
    return {name: value for name, value in arguments.items() if name not in _FIXED}


def complete(
    package: str, given: Mapping[str, Any], scratch: Scratch, plan: Plan, device: torch.device
) -> dict[str, Any]:
    """Return all the arguments but the strategy. Loggers are pointed at the run's folder."""
    callbacks = as_list(given["callbacks"])

    if plan.resume_from is not None:
        for each in callbacks:
            if isinstance(each, find(package, "callbacks.LearningRateFinder")):
                each.on_fit_start = lambda *_: None  # the checkpoint has the rate that it found

    def asks_for(callback: str) -> bool:
        return any(isinstance(each, find(package, f"callbacks.{callback}")) for each in callbacks)

    defaults = {
        "accelerator": device.type,
        "devices": 1 if device.type == "cpu" else [device.index],
        "num_sanity_val_steps": 0,
        "default_root_dir": scratch.logs,
        "enable_checkpointing": asks_for("Checkpoint"),  # the run's own checkpoint does not need one
        "enable_model_summary": asks_for("ModelSummary"),
        "enable_progress_bar": asks_for("ProgressBar"),  # the driver has one
    }
    logger = _logger(package, given["logger"], scratch, plan.start.epochs)
    arguments: dict[str, Any] = defaults | dict(given) | {"callbacks": callbacks, "logger": logger}
    for limit in ("min_epochs", "max_epochs"):  # these count from the start of this fit
        if (arguments.get(limit) or 0) > 0:
            arguments[limit] += plan.first_epoch
    return arguments


def _logger(package: str, given: Any, scratch: Scratch, first_epoch: int) -> Any:
    csv, tensorboard = (find(package, f"loggers.{kind}Logger") for kind in ("CSV", "TensorBoard"))
    if given is None or given is True:
        if scratch.is_kept and Log.is_available():
            return tensorboard(scratch.logs, name="", version="", default_hp_metric=False)
        return csv(scratch.logs, name="", version=first_epoch)
    for logger in as_list(given) if scratch.is_kept else ():
        if isinstance(logger, csv | tensorboard):
            logger._root_dir = logger._save_dir = scratch.logs
            logger._fs = csv(scratch.logs)._fs
            if logger._version is None:  # it would count the folders here, where earlier fits have left none
                logger._version = first_epoch
    return given

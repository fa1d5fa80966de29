"""Learning rates: multiplied by the number of ranks while training, and otherwise the user's own.

A scheduler and a checkpoint see only the user's rates, so they suit any number of ranks.
"""

import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class Rates:
    def __init__(
        self, optimizer: Optimizer, scale: int, scheduler: LRScheduler | None, interval: str
    ) -> None:
        self._optimizer = optimizer
        self._scale = scale
        self._scheduler = scheduler
        self._interval = interval if scheduler is not None else None
        self._set: list[tuple[Any, Any]] = []  # each group's own rate, and the scaled one

    def start_epoch(self) -> None:
        self.multiply()

    def updated(self) -> None:
        if self._interval == "step":
            self.divide()
            self._schedule()
            self.multiply()

    def end_epoch(self, monitored: float) -> None:
        self.divide()
        if self._interval == "epoch":
            self._schedule(*([monitored] if isinstance(self._scheduler, ReduceLROnPlateau) else []))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for group in self._optimizer.param_groups if group.get("lr") is not None]

    def multiply(self) -> None:
        self._set = [(group["lr"], group["lr"] * self._scale) for group in self._groups()]
        for group, (_, scaled) in zip(self._groups(), self._set, strict=True):
            group["lr"] = scaled

    def divide(self) -> None:
        # Division would round, so it is only for a rate that the user's code has replaced.
        for group, (own, scaled) in zip(self._groups(), self._set, strict=False):
            group["lr"] = own if group["lr"] is scaled else group["lr"] / self._scale

    def _schedule(self, *monitored: Any) -> None:
        assert self._scheduler is not None
        with warnings.catch_warnings():
            # It looks for its mark on the optimizer's `step`, which a copy of the optimizer does not have.
            warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)`|Detected call of `lr_sched")
            self._scheduler.step(*monitored)

"""Learning rates: multiplied by the number of ranks while training, and otherwise the user's own.

A scheduler and a checkpoint see only the user's rates, so they suit any number of ranks.
"""

import inspect
import warnings
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from roundel._frameworks.torch import optimizers


def schedulers_in(scheduler: Any) -> list[Any]:
    """Return it, and those that it chains."""
    return [
        scheduler,
        *(each for own in getattr(scheduler, "_schedulers", ()) for each in schedulers_in(own)),
    ]


def takes_figure(scheduler: LRScheduler | None) -> bool:
    """Return whether its `step` needs the monitored figure, as that of `ReduceLROnPlateau` does."""
    if isinstance(scheduler, ReduceLROnPlateau) or any(
        map(takes_figure, getattr(scheduler, "_schedulers", ()))
    ):
        return True
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None) if scheduler else None
    return first is not None and first.kind is first.POSITIONAL_OR_KEYWORD and first.default is first.empty


class Rates:
    def __init__(
        self, optimizer: Optimizer, scale: int, scheduler: LRScheduler | None, interval: str
    ) -> None:
        self._optimizers = optimizers.within(optimizer)
        self._scale = scale
        self._scheduler = scheduler
        self._interval = interval if scheduler is not None else None
        # By place, since loading a state dict replaces the groups: a group's own rate, and the scaled one.
        self._set: dict[tuple[int, int], tuple[Any, Any]] = {}

    def updated(self) -> None:
        if self._interval == "step":
            self.divide()
            self._schedule()
            self.multiply()

    def end_epoch(self, monitored: float) -> None:
        self.divide()
        if self._interval == "epoch":
            self._schedule(*([monitored] if takes_figure(self._scheduler) else []))

    def multiply(self) -> None:
        """Scale the rates that are not scaled yet, such as that of a new group."""
        if self._scale != 1:
            for place, group in self._groups().items():
                if place not in self._set:
                    own = group["lr"]
                    group["lr"] = own * self._scale
                    self._set[place] = own, group["lr"]

    def divide(self) -> None:
        """Put the user's rates back. Division would round, so it is only for one that was changed."""
        if not self._set:
            return
        for place, group in self._groups().items():
            if place in self._set:
                (own, scaled), now = self._set[place], group["lr"]
                is_same = now is scaled and not (isinstance(now, Tensor) and now._version)
                group["lr"] = own if is_same else now / self._scale
        self._set.clear()

    def _groups(self) -> dict[tuple[int, int], dict[str, Any]]:
        """A wrapper usually shares the groups of the optimizer that it wraps."""
        found: dict[int, tuple[tuple[int, int], dict[str, Any]]] = {}
        for i, optimizer in enumerate(self._optimizers):
            for j, group in enumerate(getattr(optimizer, "param_groups", ())):
                if group.get("lr") is not None:
                    found.setdefault(id(group), ((i, j), group))
        return dict(found.values())

    def _schedule(self, *monitored: Any) -> None:
        assert self._scheduler is not None
        with warnings.catch_warnings():
            # It looks for its mark on the optimizer's `step`, which a copy of the optimizer does not have.
            warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)`|Detected call of `lr_sched")
            self._scheduler.step(*monitored)

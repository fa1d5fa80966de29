"""Making what `self.log` records the same on every rank.

Lightning's `sync_dist` reduces a value whenever someone reads it, so a read on one rank hangs. Here values
are settled at fixed points of the loops, and reading is always local.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from roundel._comm.objects import allgather_object, allgather_plain
from roundel._frameworks.lightning.packages import Mixin, derive, find
from roundel._frameworks.torch import stateful_metrics
from roundel.torch._compiling import uncompiled

_MODULES = "trainer.connectors.logger_connector"


class _Part(NamedTuple):
    """What one rank has logged under a name."""

    value: float
    weight: float
    state: Any = None  # of a torchmetrics object, for one batch


class LoggedNumber(Mixin):
    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Every `log` calls this, and Lightning's search for tensors to move takes 3% of a small step."""
        return self if args == (self.value.device,) and not kwargs else super().to(*args, **kwargs)


class GlobalResults(Mixin):
    """The values that one loop has logged."""

    def __init__(self, training: bool) -> None:
        super().__init__(training)
        self.epoch_rows = 0
        self._rows: int | None = None  # in the current batch, if there is one
        self._steps: dict[str, _Part] = {}  # what was logged since the steps were last settled
        self._stand_in = contextlib.ExitStack()

    def begin_batch(self, rows: int) -> None:
        self.end_batch()
        self._rows = rows
        self.epoch_rows += rows
        stateful_metrics.note_batches(True)
        if not rows:
            self._stand_in.enter_context(stateful_metrics.uncounted())

    def end_batch(self) -> None:
        self._rows = None
        stateful_metrics.note_batches(False)
        self._stand_in.close()

    @uncompiled
    def log(self, *args: Any, **options: Any) -> None:
        for name in ("sync_dist", "sync_dist_fn", "sync_dist_group", "rank_zero_only"):
            options.pop(name, None)
        super().log(*args, **options)

    def _extract_batch_size(self, value: Any, batch_size: int | None, meta: Any) -> int:
        value.stands_for_epoch = batch_size is None and self._rows is None
        return (self._rows or 1) if batch_size is None else batch_size

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        result, is_stand_in = self[key], self._rows == 0
        if result.is_tensor and not isinstance(result, LoggedNumber):
            result.__class__ = derive(self._package, LoggedNumber, f"{_MODULES}.result._ResultMetric")
        if result.is_tensor and is_stand_in:
            result.has_reset = not result.update_called
            return
        super().update_metrics(key, value, batch_size)
        step = result._forward_cache
        if result.meta.on_step and isinstance(step, torch.Tensor) and step.numel() == 1 and not is_stand_in:
            state = None if result.is_tensor else stateful_metrics.last_batch(value)
            self._steps[key] = _Part(step.item(), batch_size, state)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        if fx is None:
            self.epoch_rows, self._steps = 0, {}
        super().reset(metrics, fx)

    def settle(self, on_step: bool, module: Any, passenger: Any) -> Sequence[Any]:
        """Replace the step's or the epoch's values with global ones. Return each rank's `passenger`."""
        mine = self._take_step_parts() if on_step else self._epoch_parts()
        gather = allgather_object if any(part.state for part in mine.values()) else allgather_plain
        by_rank, passengers = zip(*gather((mine, passenger), "lightning.logged"), strict=True)
        if any(parts.keys() != by_rank[0].keys() for parts in by_rank):
            self._adopt_missing(mine, module)
        for key in dict.fromkeys(key for parts in by_rank for key in parts):
            result, its_parts = self[key], [parts[key] for parts in by_rank if key in parts]
            result.has_reset = False
            if not (result.is_tensor or on_step):
                self._get_cache(result, on_step)  # a torchmetrics object gathers its own state
            elif not result.is_tensor and all(part.state for part in its_parts):
                states = [part.state for part in its_parts]
                result._forward_cache = stateful_metrics.value_of(result.value, states).squeeze()
            else:
                like = result.value if result.is_tensor else torch.empty(0)
                value = like.new_tensor(_combine(result.meta, its_parts))
                setattr(result, "_forward_cache" if on_step else "_computed", value)
        return list(passengers)

    def _take_step_parts(self) -> dict[str, _Part]:
        parts, self._steps = self._steps, {}
        return parts

    def _epoch_parts(self) -> dict[str, _Part]:
        parts = {}
        for key, result in self.valid_items():
            if not (result.meta.on_epoch and result.update_called):
                continue
            if result.is_tensor:
                count = result.cumulated_batch_size.item() if result.meta.is_mean_reduction else 1
                value = result.value.item() / count if count else math.nan
                parts[key] = _Part(value, self.epoch_rows if result.stands_for_epoch else count)
            else:
                parts[key] = _Part(math.nan, 0)
        return parts

    def _adopt_missing(self, mine: dict[str, _Part], module: Any) -> None:
        """Make room for the names that only other ranks have logged. Collective."""
        described = {key: (self[key].meta, self[key].is_tensor) for key in mine}
        for theirs in allgather_object(described, "lightning.names"):
            for key, (meta, is_tensor) in theirs.items():
                if key not in self:
                    self[key] = find(self._package, f"{_MODULES}.result._ResultMetric")(meta, is_tensor)
                    self[key].stands_for_epoch = False
                if not is_tensor and key not in mine:
                    self[key].update(module.get_submodule(meta.metric_attribute), 1)


class GlobalLogs(Mixin):
    """The trainer's logger connector, which every loop calls at the same points on every rank."""

    def settle(self, on_step: bool, passenger: Any = None) -> Sequence[Any]:
        """Also agree on whether to stop. Return each rank's `passenger`, which saves it a collective."""
        trainer = self.trainer
        shared = trainer._results.settle(
            on_step, trainer.lightning_module, (bool(trainer.should_stop), passenger)
        )
        stops, passengers = zip(*shared, strict=True)
        trainer.should_stop = any(stops)
        return passengers

    def on_batch_end(self) -> None:
        self.trainer._results.end_batch()
        self.settle(on_step=True)
        super().on_batch_end()

    def epoch_end_reached(self) -> None:
        self.trainer._results.end_batch()  # a hook may have ended the epoch within one
        super().epoch_end_reached()
        self.settle(on_step=False)

    def on_epoch_end(self) -> None:
        self.settle(on_step=False)
        super().on_epoch_end()


def make_global(trainer: Any, package: str) -> list[GlobalResults]:
    """Put the two classes in the place of the trainer's own. Return each loop's results."""
    connector = derive(package, GlobalLogs, f"{_MODULES}.logger_connector._LoggerConnector")
    results = derive(package, GlobalResults, f"{_MODULES}.result._ResultCollection")
    trainer._logger_connector = connector(trainer)
    epoch_loop = trainer.fit_loop.epoch_loop
    loops = (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    for loop in loops:
        loop._results = results(training=loop is epoch_loop)
    return [loop._results for loop in loops]


def _combine(meta: Any, parts: Sequence[_Part]) -> float:
    """Ranks without rows have no say, unless no rank has any, as before the first batch."""
    parts = [part for part in parts if part.weight] or [_Part(part.value, 1) for part in parts]
    values = [part.value for part in parts]
    if meta.is_mean_reduction:
        return sum(part.value * part.weight for part in parts) / sum(part.weight for part in parts)
    return sum(values) if meta.is_sum_reduction else max(values) if meta.is_max_reduction else min(values)

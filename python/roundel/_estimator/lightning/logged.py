"""Making what `self.log` records the same on every rank.

Lightning's `sync_dist` reduces a value whenever someone reads it, so a read on one rank hangs. Here values
are settled at fixed points of the loops, and reading is always local.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from roundel._estimator import stateful_metrics
from roundel._estimator.lightning.packages import Mixin, derive, find
from roundel._runtime.objects import allgather_object

_MODULES = "trainer.connectors.logger_connector"

_Part = tuple[float, float]  # one rank's value and its weight


class GlobalResults(Mixin):
    """The values that one loop has logged."""

    def __init__(self, training: bool) -> None:
        super().__init__(training)
        self.epoch_rows = 0
        self._rows = 1
        self._steps: dict[str, _Part] = {}  # what was logged since the steps were last settled
        self._stand_in = contextlib.ExitStack()

    def begin_batch(self, rows: int, module: torch.nn.Module) -> None:
        self._rows = rows
        self.epoch_rows += rows
        if not rows:
            self._stand_in.enter_context(stateful_metrics.uncounted())

    def end_batch(self) -> None:
        self._stand_in.close()

    def log(self, *args: Any, **options: Any) -> None:
        for name in ("sync_dist", "sync_dist_fn", "sync_dist_group", "rank_zero_only"):
            options.pop(name, None)
        super().log(*args, **options)

    def _extract_batch_size(self, value: Any, batch_size: int | None, meta: Any) -> Any:
        value.stands_for_epoch = batch_size is None and self.batch is None
        return super()._extract_batch_size(value, batch_size, meta)

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        result = self[key]
        if result.is_tensor and self.batch is not None and not self._rows:
            result.has_reset = not result.update_called
            return
        super().update_metrics(key, value, batch_size)
        step = result._forward_cache
        if result.meta.on_step and isinstance(step, torch.Tensor) and step.numel() == 1:
            self._steps[key] = (step.item(), self._rows)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        if fx is None:
            self.epoch_rows, self._steps = 0, {}
        super().reset(metrics, fx)

    def settle(self, on_step: bool, stop: bool) -> bool:
        """Replace the step's or the epoch's values with global ones. Return whether any rank would stop."""
        mine = self._take_step_parts() if on_step else self._epoch_parts()
        by_rank, stops = zip(*allgather_object((mine, stop), "lightning.logged"), strict=True)
        if any(parts.keys() != by_rank[0].keys() for parts in by_rank):
            self._adopt_missing(mine)
        for key in dict.fromkeys(key for parts in by_rank for key in parts if key in self):
            result = self[key]
            value = _combine(result.meta, [parts[key] for parts in by_rank if key in parts])
            like = result.value if result.is_tensor else torch.empty(0)
            setattr(result, "_forward_cache" if on_step else "_computed", like.new_tensor(value))
            result.has_reset = False
        if not on_step:
            for _, result in sorted(self.valid_items(), key=lambda item: item[0]):
                if not result.is_tensor:
                    self._get_cache(result, on_step)  # a torchmetrics object gathers its own state
        return any(stops)

    def _take_step_parts(self) -> dict[str, _Part]:
        parts, self._steps = self._steps, {}
        return parts

    def _epoch_parts(self) -> dict[str, _Part]:
        parts = {}
        for key, result in self.valid_items():
            if result.is_tensor and result.meta.on_epoch and result.update_called:
                count = result.cumulated_batch_size.item() if result.meta.is_mean_reduction else 1
                value = result.value.item() / count if count else math.nan
                parts[key] = (value, self.epoch_rows if result.stands_for_epoch else count)
        return parts

    def _adopt_missing(self, mine: dict[str, _Part]) -> None:
        """Make room for the names that only other ranks have logged. Collective."""
        described = {key: self[key].meta for key in mine if self[key].is_tensor}
        for theirs in allgather_object(described, "lightning.names"):
            for key in theirs.keys() - self.keys():
                self[key] = find(self._package, f"{_MODULES}.result._ResultMetric")(theirs[key], True)


class GlobalLogs(Mixin):
    """The trainer's logger connector, which every loop calls at the same points on every rank."""

    def settle(self, on_step: bool) -> None:
        trainer = self.trainer
        trainer.should_stop = trainer._results.settle(on_step, bool(trainer.should_stop))

    def on_batch_end(self) -> None:
        self.trainer._results.end_batch()
        self.settle(on_step=True)
        super().on_batch_end()

    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self.settle(on_step=False)

    def on_epoch_end(self) -> None:
        self.settle(on_step=False)
        super().on_epoch_end()


def make_global(trainer: Any, package: str) -> None:
    """Put the two classes in the place of the trainer's own."""
    connector = derive(package, GlobalLogs, f"{_MODULES}.logger_connector._LoggerConnector")
    results = derive(package, GlobalResults, f"{_MODULES}.result._ResultCollection")
    trainer._logger_connector = connector(trainer)
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results = results(training=loop is epoch_loop)


def _combine(meta: Any, parts: Sequence[_Part]) -> float:
    """Ranks without rows have no say, unless no rank has any, as before the first batch."""
    parts = [(value, weight) for value, weight in parts if weight] or [(value, 1) for value, _ in parts]
    values = [value for value, _ in parts]
    if meta.is_mean_reduction:
        return sum(value * weight for value, weight in parts) / sum(weight for _, weight in parts)
    return sum(values) if meta.is_sum_reduction else max(values) if meta.is_max_reduction else min(values)

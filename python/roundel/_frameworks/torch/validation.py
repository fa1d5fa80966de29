"""A pass that only measures: after each epoch, and for `evaluate`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from roundel._data.destinations import Destination
from roundel._fit.epochs import Batch, Passes
from roundel._fit.fit import means
from roundel._fit.plan import Plan
from roundel._fit.reports.history import scalars_of
from roundel._frameworks.torch import agreement, modules, per_rank, pickling, stateful_metrics
from roundel._frameworks.torch.objective import Objective, total_of
from roundel._frameworks.torch.precision import Precision


@torch.no_grad()
def validate(
    model: nn.Module,
    objective: Objective,
    passes: Passes,
    precision: Precision,
    check: Callable[[int, Batch, float], None],
) -> dict[str, Any]:
    """Return one side of a history entry. `check` gets each step from 1, its batch and loss. Collective."""
    sums, seen = objective.new_sums(), 0
    with modules.evaluating(model), agreement.renorming_alike(agreement.renormed_tables(model)):
        for step, batch in enumerate(passes.epoch(), 1):
            if batch.rows:
                measure(model, objective, precision, batch, sums, functools.partial(check, step, batch))
                seen += batch.rows
    return objective.summarize(means(sums, seen), "validation")


def measure(
    model: nn.Module,
    objective: Objective,
    precision: Precision,
    batch: Batch,
    sums: list[float] | None = None,
    check: Callable[[float], None] | None = None,
) -> float:
    """Return a batch's loss, and add its figures to any `sums`."""
    arguments, labels, weights = objective.unpack(batch.data)
    with precision.autocast():
        result = model(*arguments.args, **arguments.keywords)
        outputs, labels, parts = objective.judge(result, labels, weights)
    counts = objective.terms.count(model, arguments, labels, batch.rows) if objective.terms else []
    counted = list(zip(parts, counts, strict=False))
    loss = float(total_of([part for part, count in counted if count] or [0]) if counts else total_of(parts))
    if check is not None:
        check(loss)
    if sums is not None:
        objective.record(outputs, labels, loss, batch.rows, sums, "validation", counted)
    return loss


@dataclasses.dataclass
class TorchJudge:
    shipment: pickling.Shipment  # of the model and its objective

    def __call__(self, plan: Plan, passes: Passes) -> dict[str, Any]:
        model, objective = self.shipment.open().values()
        device = per_rank.choose_device(plan.use_gpu)
        with per_rank.using(device), stateful_metrics.over_all_ranks():
            if device.type != "cpu":
                modules.move(model, device)
                passes.deliver_with(Destination(device, "torch").deliver)
            objective.construct(device, model, None, plan)
            objective.count_terms(None)
            return scalars_of(
                validate(model, objective, passes, Precision(None, None, device), lambda *_: None)
            )

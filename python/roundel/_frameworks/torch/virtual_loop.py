"""The training loop for a torch module, with virtual workers."""

import functools
from typing import Any

import torch
from torch import nn

from roundel._fit.epochs import Batch, Passes
from roundel._fit.fit import means
from roundel._frameworks.torch import modules, optimizers
from roundel._frameworks.torch.loop import TorchLoop
from roundel._frameworks.torch.objective import total_of
from roundel._frameworks.torch.terms import common_count
from roundel._frameworks.torch.validation import measure
from roundel._frameworks.torch.virtual_steps import VirtualSteps


class VirtualLoop(TorchLoop):
    @functools.cached_property
    def _steps(self) -> VirtualSteps:
        objective = self._objective
        tallies = nn.ModuleList([*objective.tallies(), *objective.tallies("validation")])
        return VirtualSteps([self._model, self._losses, self._metrics, tallies], self._device)

    def _take(self, step: int, batch: Batch) -> None:
        updates = self._updates
        updates.begin(step - 1)
        weights = optimizers.weights_of(self._recipe.optimizer)
        taken = self._steps.take(batch.data, functools.partial(self._backward, step), weights)  # type: ignore[arg-type]
        self._sums = _added(self._sums, taken)
        (divisor,) = updates.divisors([sum(share for _, share in taken)])
        self._steps.add_gradients(1 / (divisor or 1) / updates.batches_per_update)

    def _backward(self, step: int, batch: Batch) -> tuple[list[float], float]:
        objective, sums = self._objective, self._objective.new_sums()
        inputs, labels, sample_weights = objective.unpack(batch.data)
        with self._precision.autocast():
            result = self._updates.network(*inputs.args, **inputs.keywords)
            outputs, labels, parts = objective.judge(result, labels, sample_weights)
        counts = objective.terms.count(self._model, inputs, labels, batch.rows) if objective.terms else []
        value = 0.0
        if share := common_count(counts) if counts else batch.rows:
            self._precision.scaled(loss := total_of(parts)).backward()
            self._check(step, batch, value := loss.item())
        objective.record(
            outputs, labels, value, batch.rows, sums, counted=list(zip(parts, counts, strict=False))
        )
        return sums, share

    @torch.no_grad()
    def _validate(self, validation: Passes) -> dict[str, Any]:
        objective = self._objective

        def work(step: int, batch: Batch) -> tuple[list[float], float]:
            own = objective.new_sums()
            check = functools.partial(self._check, step, batch, is_training=False)
            measure(self._model, objective, self._precision, batch, own, check)
            return own, 0

        sums, seen = objective.new_sums(), 0
        with modules.evaluating(self._model):
            for step, (turn, rows, _) in enumerate(validation.epoch(), 1):
                sums = _added(sums, self._steps.take(turn, functools.partial(work, step)))  # type: ignore[arg-type]
                seen += rows
        return objective.summarize(means(sums, seen), "validation")


def _added(sums: list[float], taken: list[tuple[list[float], float]]) -> list[float]:
    return [sum(column) for column in zip(sums, *(own for own, _ in taken), strict=True)]

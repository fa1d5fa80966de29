"""Averaging an optimizer's gradients over the ranks, while the user's own optimizer takes the steps."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._estimator.torch import optimizers, reductions
from roundel._runtime.compression import Compressor
from roundel.torch import DistributedOptimizer


class Averaging:
    """For a job of several ranks."""

    def __init__(self, optimizer: Optimizer, compression: Compressor, passes: int) -> None:
        self._optimizer, self._compression = optimizer, compression
        self.hooked = hooked_weights(optimizer)
        self._plain = self._make(self._plain_weights(), passes)
        self._stand_ins = [weight.detach().requires_grad_() for weight in self.hooked]
        self._early = self._make(self._stand_ins, 1) if self.hooked else None

    def before_step(self) -> None:
        """Average the gradients of the optimizer's weights as they now are. Collective."""
        groups = [{"params": self._plain_weights()}] if self.hooked else self._optimizer.param_groups
        self._plain.param_groups = groups
        self._plain.synchronize()

    def hooks_deferred(self) -> contextlib.AbstractContextManager[None]:
        """Run one backward pass, or none, within this context. Collective."""
        return hooks_deferred(self.hooked, self._average_early)

    def _average_early(self, weights: Sequence[Tensor]) -> None:
        for weight, stand_in in zip(weights, self._stand_ins, strict=True):
            stand_in.grad = weight.grad
        assert self._early is not None
        self._early.synchronize()
        for weight, stand_in in zip(weights, self._stand_ins, strict=True):
            weight.grad = stand_in.grad

    def _plain_weights(self) -> list[Tensor]:
        hooked = set(self.hooked)
        return [weight for weight in optimizers.weights_of(self._optimizer) if weight not in hooked]

    def _make(self, weights: Sequence[Tensor], passes: int) -> Any:
        idle = torch.optim.SGD([{"params": list(weights)}], lr=0)
        return DistributedOptimizer(idle, None, self._compression, passes)


def hooked_weights(optimizer: Optimizer) -> list[Tensor]:
    weights = optimizers.weights_of(optimizer)
    return [weight for weight in weights if weight.requires_grad and reductions.hooks_of(weight)]


@contextlib.contextmanager
def hooks_deferred(hooked: Sequence[Tensor], average: Callable[[Sequence[Tensor]], None]) -> Iterator[None]:
    """Have `average` reduce the gradients of one backward pass, and only then run these weights' hooks.

    A hook, such as one that clips, must see the gradient of the whole batch and not of one rank's rows.
    """
    dicts = [
        hooks
        for weight in hooked
        for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks)
        if hooks
    ]
    held, earlier = [dict(hooks) for hooks in dicts], [weight.grad for weight in hooked]
    for hooks in dicts:
        hooks.clear()
    for weight in hooked:
        weight.grad = None
    yield
    average(hooked)
    for hooks, entries in zip(dicts, held, strict=True):
        hooks.update(entries)
    for weight, before in zip(hooked, earlier, strict=True):
        averaged, weight.grad = weight.grad, before
        if averaged is not None:
            torch.autograd.backward(weight, averaged)

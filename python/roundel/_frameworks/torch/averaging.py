"""Averaging an optimizer's gradients over the ranks, while the user's own optimizer takes the steps."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._comm.calls import Call, Kind
from roundel._comm.compression import Compressor
from roundel._comm.ops import Average
from roundel._comm.process_sets import global_process_set
from roundel._frameworks.torch import optimizers, pickler
from roundel.torch._gradients import Gradients
from roundel.torch._reducer import Reducer


def averager(compression: Compressor) -> Reducer:
    call = Call(Kind.ALLREDUCE, (), "the fit's gradients", global_process_set, in_place=True, op=Average)
    return Reducer(call, compression, sparse_as_dense=False)


class Averaging:
    """For a job of several ranks."""

    def __init__(self, optimizer: Optimizer, compression: Compressor, passes: int) -> None:
        self._optimizer = optimizer
        self.hooked = hooked_weights(optimizer)
        self._gradients = Gradients(averager(compression), {}, None, passes, is_strict=False)
        self._gradients.follow(self._plain_groups())

    def before_step(self, divided: Container[Tensor] = ()) -> None:
        """Average the gradients of the optimizer's weights as they now are. Collective.

        For the `divided` weights, only this rank's share is.
        """
        self._gradients.reduce(self._plain_groups(), divided)

    def hooks_deferred(self) -> contextlib.AbstractContextManager[None]:
        """Run one backward pass, or none, within this context. Collective."""
        return hooks_deferred(self.hooked, self._gradients.reducer)

    def _plain_groups(self) -> list[dict[str, Any]]:
        if not (hooked := set(self.hooked)):
            return self._optimizer.param_groups
        return [{"params": [each for each in optimizers.weights_of(self._optimizer) if each not in hooked]}]


def hooked_weights(optimizer: Optimizer) -> list[Tensor]:
    weights = optimizers.weights_of(optimizer)
    return [weight for weight in weights if weight.requires_grad and pickler.hooks_of(weight)]


@contextlib.contextmanager
def hooks_off(hooked: Iterable[Tensor]) -> Iterator[None]:
    dicts = [
        hooks
        for weight in hooked
        for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks)
        if hooks
    ]
    held = [dict(hooks) for hooks in dicts]
    for hooks in dicts:
        hooks.clear()
    yield
    for hooks, entries in zip(dicts, held, strict=True):
        hooks.update(entries)


@contextlib.contextmanager
def hooks_deferred(hooked: Sequence[Tensor], reducer: Reducer) -> Iterator[None]:
    """Reduce the gradients of one backward pass, and only then run these weights' hooks.

    A hook, such as one that clips, must see the gradient of the whole batch and not of one rank's rows.
    """
    earlier = [weight.grad for weight in hooked]
    for weight in hooked:
        weight.grad = None
    with hooks_off(hooked):
        yield
        reducer.reduce(hooked)
    for weight, before in zip(hooked, earlier, strict=True):
        averaged, weight.grad = weight.grad, before
        if averaged is not None:
            torch.autograd.backward(weight, averaged)

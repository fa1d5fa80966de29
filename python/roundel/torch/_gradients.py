"""One optimizer's gradients, from backward to the step."""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch.utils.hooks import RemovableHandle

from roundel.torch import _overlap
from roundel.torch._reducer import Parameters, Reducer


class Gradients:
    def __init__(
        self,
        reducer: Reducer,
        names: dict[torch.Tensor, str],
        groups: int | Sequence[Parameters] | None,
        passes_per_step: int,
    ) -> None:
        self.reducer = reducer
        self.passes_per_step = passes_per_step
        self._names = names
        self._groups = groups
        self._params: list[torch.Tensor] = []
        self._frozen: list[torch.Tensor] = []
        self._passes: list[int] = []
        self._overlap: _overlap.Overlap | None = None
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks).atexit = False

    def add(self, params: Parameters) -> None:
        """Take on parameters. Frozen ones wait until they need gradients."""
        self._frozen += params

    def adopt_trainable(self) -> None:
        trainable = [param for param in self._frozen if param.requires_grad]
        self._frozen = [param for param in self._frozen if not param.requires_grad]
        me = weakref.ref(self)  # the model must not keep an optimizer alive that the program has dropped
        for param in trainable:
            hook = functools.partial(_count_pass, me, len(self._params))
            self._hooks.append(param.register_post_accumulate_grad_hook(hook))
            self._params.append(param)
            self._passes.append(0)
        if self._overlap is not None:
            self._overlap.abandon()
        if _overlap.worthwhile(self._params, self.reducer.call.process_set.ranks):
            self._overlap = _overlap.Overlap(self.reducer, _overlap.plan_buckets(self._params, self._groups))

    def reduce(self, edited: bool = False) -> None:
        """`edited` says that the gradients have changed since backward, whatever they show."""
        if self._frozen and any(param.requires_grad for param in self._frozen):
            self.adopt_trainable()
        self.forget_passes()
        if self._overlap is not None:
            self._overlap.reduce(edited)
        elif self._params:
            self.reducer.reduce(self._params)

    def saw_backward(self) -> bool:
        return any(self._passes)

    def forget_passes(self) -> None:
        self._passes = [0] * len(self._passes)
        if self._overlap is not None:
            self._overlap.reset()

    def _complete(self, position: int, param: torch.Tensor) -> None:
        if self._passes[position] > self.passes_per_step:
            # A gradient that nothing was added to was cleared by other means, such as model.zero_grad().
            if param.grad is not None and param.grad._version != 0:
                raise AssertionError(
                    f"the gradient of {self._names.get(param, 'a parameter')} was computed more than "
                    f"backward_passes_per_step={self.passes_per_step} times before step(); raise that "
                    "setting to accumulate gradients, or call the optimizer's zero_grad()"
                )
            self._passes[position] = 1
        elif self._overlap is not None:
            self._overlap.note_ready(param)


def _count_pass(owner: "weakref.ref[Gradients]", position: int, param: torch.Tensor) -> None:
    if gradients := owner():
        gradients._passes[position] = passes = gradients._passes[position] + 1
        if passes > gradients.passes_per_step or (gradients._overlap and passes == gradients.passes_per_step):
            gradients._complete(position, param)


def _remove(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()

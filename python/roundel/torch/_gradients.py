"""One optimizer's gradients, from backward to the step."""

import functools
import weakref
from collections.abc import Container, Sequence
from typing import Any, NoReturn

import torch
from torch.utils.hooks import RemovableHandle

from roundel._comm import session
from roundel.torch import _overlap
from roundel.torch._compiling import uncompiled
from roundel.torch._reducer import Parameters, Reducer

Groups = list[dict[str, Any]]  # an optimizer's `param_groups`


class Gradients:
    def __init__(
        self,
        reducer: Reducer,
        names: dict[torch.Tensor, str],
        groups: int | Sequence[Parameters] | None,
        passes_per_step: int,
        is_strict: bool = True,
    ) -> None:
        """If it `is_strict`, a backward pass beyond `passes_per_step` is an error."""
        self._is_strict = is_strict
        self.reducer = reducer
        self.passes_per_step = passes_per_step
        self._names = names
        self._groups = groups
        self._listed: list[int] = []  # the ids of the optimizer's parameters, as they last were
        self._params: list[torch.Tensor] = []
        self._frozen: list[torch.Tensor] = []
        # By place in `_params`: the passes since the last step, and the gradient and version that they left.
        self._passes: dict[int, tuple[int, object, int]] = {}
        self._overlap: _overlap.Overlap | None = None
        self._hooks: list[RemovableHandle] = []
        self._cleanups: object = None  # of the session that it was last planned for
        weakref.finalize(self, _remove, self._hooks).atexit = False

    def follow(self, param_groups: Groups, at_step: bool = False) -> None:
        """Take on the optimizer's parameters as they now are. Frozen ones wait until they are trained."""
        if self._overlap is not None:
            self._overlap.abandon()
        if (active := session.current()).cleanups is not self._cleanups:
            self._cleanups = active.cleanups
            active.cleanups.append(functools.partial(_forget_group, weakref.ref(self)))
        listed = [param for group in param_groups for param in group["params"]]
        before, params = set(self._params), dict.fromkeys(listed)
        self._listed = list(map(id, listed))
        self._params = [
            param
            for param in params
            if param in before or param.requires_grad or (at_step and param.grad is not None)
        ]
        trained = set(self._params)
        self._frozen = [param for param in params if param not in trained]
        self._passes.clear()
        _remove(self._hooks)
        self._overlap = None
        if _overlap.worthwhile(self._params, self.reducer.call.process_set.ranks):
            self._overlap = _overlap.Overlap(self.reducer, _overlap.plan_buckets(self._params, self._groups))
        me = weakref.ref(self)  # the model must not keep an optimizer alive that the program has dropped
        for position, param in enumerate(self._params if self._is_strict or self._overlap else ()):
            needed = param.requires_grad  # torch puts no hook on a frozen tensor, but lets it keep one
            hook = functools.partial(_count_pass, me, position)
            self._hooks.append(param.requires_grad_().register_post_accumulate_grad_hook(hook))
            param.requires_grad_(needed)

    @uncompiled
    def reduce(self, param_groups: Groups, divided: Container[torch.Tensor] = ()) -> None:
        """Programs change the groups by many routes, so they are compared at every step.

        Of the gradients of the `divided` parameters, only this rank's share need be right.
        """
        if self._listed != [id(param) for group in param_groups for param in group["params"]] or (
            self._frozen and any(param.requires_grad or param.grad is not None for param in self._frozen)
        ):
            self.follow(param_groups, at_step=True)
        self.forget_passes()
        if self._overlap is not None:
            self._overlap.reduce()
        elif divided and all(param.is_cpu for param in self._params):
            first = [param for param in self._params if param in divided]
            self.reducer.reduce(first + [param for param in self._params if param not in divided], len(first))
        else:
            self.reducer.reduce(self._params)

    def saw_backward(self) -> bool:
        return bool(self._passes)

    @uncompiled
    def forget_passes(self) -> None:
        self._passes.clear()
        if self._overlap is not None:
            self._overlap.reset()

    def _refuse_pass(self, param: torch.Tensor) -> NoReturn:
        raise AssertionError(
            f"the gradient of {self._names.get(param, 'a parameter')} was computed more than "
            f"backward_passes_per_step={self.passes_per_step} times before step(); raise that "
            "setting to accumulate gradients, or call the optimizer's zero_grad()"
        )


@uncompiled
def _count_pass(owner: "weakref.ref[Gradients]", position: int, param: torch.Tensor) -> None:
    """A pass adds to the one before only if it made the next change to the very same tensor.

    Otherwise the gradient was cleared between them, as by `model.zero_grad()`.
    """
    gradients, grad = owner(), param.grad
    if gradients is None or grad is None:
        return
    passes, tensor, version = 1, weakref.ref(grad), grad._version  # an object has one plain weak reference
    before = gradients._passes.get(position)
    if before and before[1] is tensor and before[2] == version - 1:
        passes += before[0]
    gradients._passes[position] = passes, tensor, version
    if passes > gradients.passes_per_step and gradients._is_strict:
        gradients._refuse_pass(param)
    if gradients._overlap and passes == gradients.passes_per_step:
        gradients._overlap.note_ready(param)


def _forget_group(owner: "weakref.ref[Gradients]") -> None:
    """An elastic job goes on in another group, for which the next step plans anew."""
    if gradients := owner():
        gradients._overlap, gradients._listed = None, []
        gradients._passes.clear()


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()

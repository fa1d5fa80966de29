"""A module's gradients: weighted by this rank's rows, and averaged over the ranks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from roundel._comm.compression import Compressor
from roundel._frameworks.torch.averaging import averager, hooks_deferred
from roundel._frameworks.torch.pickler import hooks_of
from roundel.torch import broadcast_parameters
from roundel.torch._compiling import uncompiled


class Gradients:
    def __init__(self, strategy: Any, compression: Compressor) -> None:
        self.weight = 1.0  # of this rank's batch
        self.accumulating = False
        self._strategy = strategy
        self._reducer = averager(compression)
        self._alike: dict[int, Tensor] = {}  # the parameters that have the same values on all ranks
        self._hooked: list[Tensor] = []  # on several ranks, the parameters that have hooks of the user's
        self._reduced = False  # whether they are ready for an optimizer
        self._unreduced = False  # whether a backward pass has added to them since they were last reduced
        self._in_backward = False

    def share_weights(self) -> None:
        """Copy rank 0's, but for frozen ones that were copied before. Hooks may have drawn new values."""
        own = list(self._strategy.lightning_module.parameters())
        self._hooked = list(filter(hooks_of, own))
        self._share([each for each in own if each.requires_grad or id(each) not in self._alike])

    def backward(self, loss: Any, run: Callable[[], None]) -> None:
        """Call `run`, which is the backward pass from `loss`."""
        weight, losses = self.weight, [loss] if isinstance(loss, Tensor) else loss
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_in_backward", False)
            self._in_backward = True
            if hooked := [each for each in self._hooked if each.requires_grad]:
                stack.enter_context(hooks_deferred(hooked, self._reducer))
            for each in losses if weight != 1 else ():
                stack.enter_context(each.register_hook(lambda grad: grad * weight))
            run()
        self._reduced, self._unreduced = False, True
        if not self.accumulating:
            self._reduce()

    def finish(self) -> None:
        """Make them ready for an optimizer's step, whether or not this rank ran a backward pass."""
        if not self._reduced:
            if self.weight != 1 and not self._unreduced:  # the module has set them by hand, if at all
                for each in self._trained():
                    if each.grad is not None:
                        each.grad = each.grad * self.weight
            self._reduce()
        self._reduced = False

    def exist(self) -> bool:
        return any(each.grad is not None for each in self._trained())

    @contextlib.contextmanager
    def catching_backward(self) -> Iterator[None]:
        """Let a loss's own `backward` do what `manual_backward` does."""
        original = torch.autograd.backward

        @uncompiled
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._in_backward:
                return original(tensors, *args, **kwargs)
            return self.backward(tensors, lambda: original(tensors, *args, **kwargs))

        torch.autograd.backward = backward
        try:
            yield
        finally:
            torch.autograd.backward = original

    def _trained(self) -> list[Tensor]:
        strategy, module = self._strategy, self._strategy.lightning_module
        groups = [group["params"] for optimizer in strategy.optimizers for group in optimizer.param_groups]
        if not module.automatic_optimization:  # it may update them without an optimizer
            groups.append(module.parameters())
        return list({id(each): each for group in groups for each in group if each.requires_grad}.values())

    def _reduce(self) -> None:
        if self._strategy.world_size > 1 and (trained := self._trained()):
            self._share([each for each in trained if id(each) not in self._alike])
            self._reducer.reduce(trained)
        self._reduced, self._unreduced = True, False

    def _share(self, weights: list[Tensor]) -> None:
        weights = [each for each in weights if not torch.nn.parameter.is_lazy(each)]
        if weights and self._strategy.world_size > 1:
            broadcast_parameters({str(i): each for i, each in enumerate(weights)}, root_rank=0)
            self._alike |= {id(each): each for each in weights}

"""What `DistributedOptimizer` adds to an optimizer's class."""

import contextlib
import copyreg
import functools
import numbers
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from roundel._comm.calls import Call, run
from roundel._comm.collectives import allreduce
from roundel._comm.compression import Compressor
from roundel.torch import _fused, _scaler, _wrappers
from roundel.torch._compiling import uncompiled, untraced
from roundel.torch._devices import by_device
from roundel.torch._gradients import Gradients
from roundel.torch._shares import Shares


class Distributed(torch.optim.Optimizer):
    """What a distributed optimizer has in addition to the members of its own class."""

    _original: torch.optim.Optimizer
    _call: Call | None = None  # without it, there is no other rank
    _gradients: Gradients | None = None
    _parameter_names: dict[torch.Tensor, str]  # Horovod's programs read this
    _step_supports_amp_scaling: bool
    _synchronized = False
    _skipping = False
    backward_passes_per_step = 1
    """The backward passes that a step may add up."""

    @untraced
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        self._original._opt_called = True  # type: ignore[attr-defined]  # for a scheduler made on it
        gradients = self._gradients
        synchronized, self._synchronized = self._synchronized, False
        if getattr(self, "found_inf", None) is not None and self._call is not None:
            if not self._reduce_scaled(self._call, synchronized):
                return None
        elif gradients is None:
            pass
        elif self._skipping:
            gradients.forget_passes()
        elif closure is not None:
            closure = functools.partial(self._run_closure, closure, gradients)
        else:
            if synchronized and not gradients.saw_backward():
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() context after "
                    "optimizer.synchronize(), so the gradients are reduced twice",
                    stacklevel=2,
                )
            self._reduce(gradients)
        return self._update(closure, *args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]  # or torch would run the step hooks twice

    @uncompiled
    def synchronize(self) -> None:
        """Reduce the gradients now, so that they can be clipped or unscaled before the step."""
        if self._gradients is not None:
            self._gradients.reduce(self.param_groups)
        self._synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this context, `step()` reduces nothing."""
        before, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = before

    @untraced
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._forget()
        if args or kwargs or not _wrappers.try_zero_grad(self, super().zero_grad):
            super().zero_grad(*args, **kwargs)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change that number."""
        self.backward_passes_per_step = checked_passes(passes)
        if self._gradients is not None:
            self._gradients.passes_per_step = passes

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle or a copy is the plain optimizer, since it may be opened outside this job."""
        return copyreg._reconstructor, (type(self._original), object, None), self.__getstate__()  # type: ignore[attr-defined]

    @uncompiled
    def _reduce(self, gradients: Gradients) -> None:
        gradients.reduce(self.param_groups)

    @untraced
    def _update(self, closure: Callable[[], Any] | None, *args: Any, **kwargs: Any) -> Any:
        if closure is not None or args:
            return super().step(closure, *args, **kwargs)
        if kwargs or not (bare := _wrappers.bare_step(self, super().step)):
            return super().step(**kwargs)
        return None if _fused.try_step(self, type(self._original)) else bare(self)

    @uncompiled
    def _forget(self) -> None:
        self._synchronized = False
        if self._gradients is not None:
            self._gradients.forget_passes()

    @uncompiled
    def _reduce_scaled(self, call: Call, synchronized: bool) -> bool:
        """Prepare a step that a `GradScaler` asks for, and return whether to take it."""
        if self._skipping:
            self._forget()
        elif self._gradients is not None:
            _scaler.unscale(self)
            self._gradients.reduce(self.param_groups)
        if synchronized or not self._skipping:
            _scaler.share_overflow(self, call, scales_were_mixed=synchronized and self._gradients is not None)
        return _scaler.lets_step(self, self._original)

    @untraced
    def _run_closure(self, closure: Callable[[], Any], gradients: Gradients) -> Any:
        self._synchronized = False
        return self._reduce_closure(closure(), gradients)

    @uncompiled
    def _reduce_closure(self, loss: Any, gradients: Gradients) -> Any:
        if gradients.saw_backward() or not self._synchronized:  # the closure may have synchronized
            gradients.reduce(self.param_groups)
        self._synchronized = False
        if not _may_follow_loss(type(self._original)):
            return loss
        call, is_tensor = gradients.reducer.call, isinstance(loss, torch.Tensor)
        is_number = loss.numel() == 1 if is_tensor else isinstance(loss, numbers.Real)
        mine = float(loss.detach() if is_tensor else loss) if is_number else 0.0
        shared = allreduce(np.array(mine), name=f"{call.name}.loss", op=call.op, process_set=call.process_set)
        if not is_number:
            return loss
        return torch.full_like(loss, float(shared)) if is_tensor else float(shared)


class Sharded(Distributed):
    """Each rank updates a share of every large parameter, and holds only that share's state."""

    _shares: Shares
    _scattered: Collection[torch.Tensor] = ()  # those whose gradients are right only in this rank's share

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Give every rank the whole state, until the next step. Collective. `to` has no effect."""
        if self._gradients is not None:
            self._shares.consolidate(self)

    def state_dict(self) -> dict[str, Any]:
        self._require_whole()
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        self._require_whole()
        return super().__getstate__()

    def _require_whole(self) -> None:
        if self._gradients is not None and self._shares.divided(self):
            raise RuntimeError(
                "each rank holds only a share of this optimizer's state: "
                "call optimizer.consolidate_state_dict() on every rank first"
            )

    @uncompiled
    def _reduce(self, gradients: Gradients) -> None:
        self._scattered = self._shares.scattered(self)
        gradients.reduce(self.param_groups, self._scattered)

    @uncompiled
    def _update(self, closure: Callable[[], Any] | None, *args: Any, **kwargs: Any) -> Any:
        if self._gradients is None:
            return super()._update(closure, *args, **kwargs)
        try:
            return self._shares.step(self, closure, *args, **kwargs)
        finally:
            for param in self._scattered:
                param.grad = None
            self._scattered = ()


class Adasumming(Distributed):
    """Each rank takes its own step, and the changes to the weights are combined."""

    _call: Call
    _compression: Compressor

    @untraced
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        starts = self._copy_weights()
        loss = super().step(closure, *args, **kwargs)
        self._combine_changes(starts)
        return loss

    step.hooked = True  # type: ignore[attr-defined]

    def skip_synchronize(self) -> Any:
        raise AssertionError("skip_synchronize() cannot be used with op=Adasum, which combines whole steps")

    @uncompiled
    def _copy_weights(self) -> dict[torch.Tensor, torch.Tensor]:
        params = (param for group in self.param_groups for param in group["params"])
        return {each: each.detach().clone() for each in params if each.requires_grad or each.grad is not None}

    @uncompiled
    def _combine_changes(self, starts: dict[torch.Tensor, torch.Tensor]) -> None:
        with torch.no_grad():
            for group in by_device(starts):
                pairs = [self._compression.compress(param - starts[param]) for param in group]
                run(self._call._replace(tensors=[change for change, _ in pairs]))
                for param, pair in zip(group, pairs, strict=True):
                    param.copy_(starts[param].add_(self._compression.decompress(*pair)))


def _may_follow_loss(kind: type) -> bool:
    """A line search does, and every rank must take the same turns. Of torch's own, only LBFGS has one."""
    return issubclass(kind, torch.optim.LBFGS) or not kind.step.__module__.startswith("torch.optim.")  # type: ignore[attr-defined]


def checked_passes(passes: int) -> int:
    if not passes > 0:
        raise ValueError(f"backward_passes_per_step must be positive, not {passes!r}")
    return passes

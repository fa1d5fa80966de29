"""Leaving out torch's wrappers around `step` and `zero_grad`, which serve only hooks and the profiler.

They take a fifth of the smallest model's step.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from roundel.torch._compiling import uncompiled

_RUNS_HOOKS = Optimizer.profile_hook_step(print).__code__


def has_step_hooks(optimizer: Optimizer) -> bool:
    """A hook may read the gradients, or the state."""
    of_all = vars(sys.modules[Optimizer.__module__])
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or of_all["_global_optimizer_pre_hooks"] or of_all["_global_optimizer_post_hooks"])


def is_torchs(function: Any) -> bool:
    """Return whether it, and all that it wraps, comes from `torch.optim`. A program may have patched it."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    # Torch wraps parts of every optimizer to keep its compiler out, some only once that has been used.
    is_shield = home == "torch._compile" or (
        home.startswith("torch._dynamo.") and getattr(function, "_torchdynamo_disable", False)
    )
    if not (home.startswith("torch.optim.") or is_shield):
        return False
    return not hasattr(function, "__wrapped__") or is_torchs(function.__wrapped__)


@uncompiled
def bare_step(optimizer: Optimizer, step: Any) -> Callable[..., Any] | None:
    """Return the function within the method `step`, if the wrapper would do nothing else."""
    if getattr(step, "__code__", None) is not _RUNS_HOOKS or has_step_hooks(optimizer):
        return None
    return None if torch._C._autograd._profiler_enabled() else step.__wrapped__


@uncompiled
def try_zero_grad(optimizer: Optimizer, zero_grad: Any) -> bool:
    """Do as the method `zero_grad()` would, if it is torch's own. Or change nothing and return False."""
    is_usual = getattr(zero_grad, "__func__", None) is Optimizer.zero_grad and zero_grad.__self__ is optimizer
    if not (is_usual and is_torchs(zero_grad)) or torch._C._autograd._profiler_enabled():
        return False
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = None
    return True

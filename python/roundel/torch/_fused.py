"""Fused Adam's step, without the Python around its kernel. For a small model that is most of the time."""

import sys
from typing import Any, cast

import torch
from torch import Tensor, optim

from roundel.torch._compiling import uncompiled
from roundel.torch._wrappers import is_torchs

_ADAM = sys.modules[optim.Adam.__module__]
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a number would become a tensor for each count


@uncompiled
def try_step(optimizer: optim.Optimizer, kind: type[optim.Optimizer]) -> bool:
    """Do as the `bare_step` of `kind` would, to the bit. Or change nothing and return False."""
    if kind not in (optim.Adam, optim.AdamW) or not optimizer.defaults.get("fused"):
        return False
    skipped = kind.step, cast(Any, optimizer)._init_group, _ADAM.adam
    if not all(map(is_torchs, skipped)) or vars(optimizer).keys() & {"grad_scale", "found_inf"}:
        return False
    work = [(group, lists) for group in optimizer.param_groups if (lists := _lists(optimizer, group))]
    if len(work) != len(optimizer.param_groups):
        return False
    with torch.no_grad():
        for group, lists in work:
            torch._foreach_add_(lists[-1], _ONE, alpha=1.0)
            kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            beta1, beta2 = map(float, group["betas"])
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            kernel(*lists, beta1=beta1, beta2=beta2, **settings)
    return True


def _lists(optimizer: optim.Optimizer, group: dict[str, Any]) -> list[list[Tensor]] | None:
    """Return the kernel's arguments, if every parameter is on the CPU and has taken a step."""
    params = [param for param in group["params"] if param.grad is not None]
    grads = [param.grad for param in params]
    states: list[Any] = [optimizer.state.get(param) for param in params]
    if not (params and group["fused"] and all(states)) or group["differentiable"]:
        return None
    if not all(type(grad) is Tensor and grad.is_cpu and not grad.is_sparse for grad in grads):
        return None
    means, squares, counts = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    peaks = [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else []
    return [params, grads, means, squares, peaks, counts]

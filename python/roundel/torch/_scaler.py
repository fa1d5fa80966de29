"""A step that `GradScaler` takes.

Left to itself, a scaler skips the step on a rank whose own gradients overflowed, and the ranks fall out of
step. An optimizer that claims to handle scaling is called every time instead, with the attributes below.
"""

from typing import Any

import torch

from roundel._runtime.collectives import Max, allreduce
from roundel.torch._gradients import Gradients


def unscale(optimizer: Any) -> None:
    """Ranks that overflowed at different times have different scales, so this comes before reducing."""
    scale, optimizer.grad_scale = optimizer.grad_scale, None
    if scale is None:
        return
    factor = scale.double().reciprocal().float()
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None:
                param.grad.detach().mul_(factor.to(param.grad.device, non_blocking=True))


def reduce_unscaled(optimizer: Any, gradients: Gradients) -> None:
    unscale(optimizer)
    gradients.reduce(edited=True)  # the scaler's own unscaling leaves no trace on a tensor
    call = gradients.reducer.call
    mine = torch.as_tensor(optimizer.found_inf, dtype=torch.float32)
    anywhere = allreduce(mine.cpu(), name=f"{call.name}.overflow", op=Max, process_set=call.process_set)
    optimizer.found_inf = anywhere.to(mine.device)


def lets_step(optimizer: Any, original: torch.optim.Optimizer) -> bool:
    """Do for the original optimizer what the scaler would have, and return whether it is to step."""
    if getattr(original, "_step_supports_amp_scaling", False):
        return True
    unscale(optimizer)
    overflowed, optimizer.found_inf = bool(optimizer.found_inf), None
    return not overflowed

"""A step that `GradScaler` takes.

Left to itself, a scaler skips the step on a rank whose own gradients overflowed, and the ranks fall out of
step. An optimizer that claims to handle scaling is called every time instead, with the attributes below.
"""

import sys
from typing import Any

import numpy as np
import torch

from roundel._comm.calls import Call
from roundel._comm.collectives import Max, allreduce_
from roundel._errors import HorovodInternalError


def unscale(optimizer: Any) -> None:
    """This comes before reducing, since a rank that had joined may have been left with another scale."""
    scale, optimizer.grad_scale = optimizer.grad_scale, None
    if scale is None:
        return
    factor = scale.double().reciprocal().float()
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None:
                param.grad.detach().mul_(factor.to(param.grad.device, non_blocking=True))


def share_overflow(optimizer: Any, call: Call, scales_were_mixed: bool) -> None:
    """Tell the optimizer and the scaler whether any rank overflowed.

    `scales_were_mixed` says that the ranks may have added up gradients that were still scaled.
    """
    scaler = _calling_scaler()
    mine = torch.as_tensor(optimizer.found_inf, dtype=torch.float32)
    scale = scaler.get_scale() if scaler and scales_were_mixed else 1.0
    shared = np.array([float(mine), scale, -scale])
    allreduce_(shared, name=f"{call.name}.overflow", op=Max, process_set=call.process_set)
    if shared[1] != -shared[2]:
        raise HorovodInternalError(
            f"ranks disagree on the loss scale ({-shared[2]:g} to {shared[1]:g}), so synchronize() added up "
            "gradients of different scales; give every rank the same scaler.state_dict(), also after join()"
        )
    device = scaler._scale.device if scaler else mine.device
    optimizer.found_inf = found = torch.full((), float(shared[0] > 0), dtype=torch.float32, device=device)
    if scaler:  # `update` reads this record, and adds to its tensor
        scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {device: found.clone()}


def _calling_scaler() -> Any:
    """torch gives an optimizer only copies of what the scaler found, and not the scaler."""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), torch.amp.GradScaler):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def lets_step(optimizer: Any, original: torch.optim.Optimizer) -> bool:
    """Do for the original optimizer what the scaler would have, and return whether it is to step."""
    if getattr(original, "_step_supports_amp_scaling", False):
        return True
    unscale(optimizer)
    overflowed, optimizer.found_inf = bool(optimizer.found_inf), None
    return not overflowed

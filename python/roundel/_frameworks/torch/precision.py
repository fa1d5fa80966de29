"""Autocast, loss scaling and clipping."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._frameworks.torch import optimizers

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    """Any rank's overflow is in the averaged gradients, so all skip a step and change the scale alike."""

    def __init__(self, name: str | None, max_norm: float | None, device: torch.device) -> None:
        self._dtype, self._max_norm, self._device = DTYPES.get(name or ""), max_norm, device
        self.scaler = torch.amp.GradScaler(device.type) if name == "fp16" else None
        self.clips = max_norm is not None
        self.scaled(torch.ones((), device=device))  # a rank without rows would never set it up

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return (
            contextlib.nullcontext()
            if self._dtype is None
            else torch.autocast(self._device.type, self._dtype)
        )

    def scaled(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def step(self, optimizer: Optimizer) -> None:
        """Update the weights, given their averaged gradients."""
        if self.scaler is None or not _gradients_of(optimizer):
            self.clip(optimizer)
            return optimizers.step(optimizer)
        self.scaler.unscale_(optimizer)
        self.clip(optimizer)
        self.scaler.step(optimizer)
        self.scaler.update()

    @torch.no_grad()
    def clip(self, optimizer: Optimizer) -> None:
        """As `clip_grad_norm_`, which takes no sparse gradient."""
        if self._max_norm is None:
            return
        for weight in optimizers.weights_of(optimizer):
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.coalesce()
        if values := [each.values() if each.is_sparse else each for each in _gradients_of(optimizer)]:
            factor = (self._max_norm / (torch.nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1.0)
            for each in values:
                each.mul_(factor.to(each.device))


def _gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight.grad for weight in optimizers.weights_of(optimizer) if weight.grad is not None]

"""Batch norm over the rows of all ranks."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from roundel._comm import session
from roundel._comm.collectives import Sum, allgather, allreduce_
from roundel.torch._compiling import uncompiled

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_BatchNorm):
    """Normalises `[rows, channels, ...]` with the statistics of every rank's rows, however many each has.

    The gradients of weight and bias stay local, for the optimizer to reduce. Evaluation with running
    statistics involves no other rank.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs an input of at least 2 dimensions, not {input.dim()}")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        uses_batch = self.training or self.running_mean is None
        if not uses_batch or session.size() == 1:
            return super().forward(input)
        return self._normalize_globally(input)

    @uncompiled
    def _normalize_globally(self, input: torch.Tensor) -> torch.Tensor:
        self._check_input_dim(input)
        count, mean, variance = _global_statistics(input.detach())
        if self.training and self.track_running_stats:
            self._update_running(mean, variance * (count / (count - 1)))
        dtype = _working_type(input)
        scale = (variance + self.eps).rsqrt()
        output: torch.Tensor = _Normalize.apply(
            input, self.weight, self.bias, mean.to(dtype), scale.to(dtype), count
        )
        return output

    def _update_running(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
        self.running_var.lerp_(variance.to(self.running_var.dtype), share)


def _working_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _other_dims(tensor: torch.Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _along_channels(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


def _global_statistics(values: torch.Tensor) -> tuple[int, torch.Tensor, torch.Tensor]:
    """Ranks pool their means and variances, since sums of squares would lose digits to a large mean."""
    mine = values.new_zeros(1, 3, values.shape[1], dtype=torch.float64)
    if values.numel():
        mine[0, 0] = values.numel() // values.shape[1]
        mine[0, 2], mine[0, 1] = torch.var_mean(
            values.to(_working_type(values)), _other_dims(values), correction=0
        )
    counts, means, variances = allgather(mine).unbind(1)
    count = int(counts[:, 0].sum())
    if count < 2:
        raise ValueError(f"SyncBatchNorm needs at least 2 values per channel over all ranks, not {count}")
    mean = (counts * means).sum(0) / count
    return count, mean, (counts * (variances + (means - mean) ** 2)).sum(0) / count


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        mean: torch.Tensor,
        scale: torch.Tensor,
        count: int,
    ) -> torch.Tensor:
        gain = scale if weight is None else scale * weight
        ctx.save_for_backward(values, mean, scale, gain)
        ctx.count = count
        output = (values - _along_channels(mean, values)).mul_(_along_channels(gain, values))
        return (output if bias is None else output.add_(_along_channels(bias, values))).to(values.dtype)

    @staticmethod
    @once_differentiable
    @uncompiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, mean, scale, gain = ctx.saved_tensors
        normal = (values - _along_channels(mean, values)).mul_(_along_channels(scale, values))
        grad = grad.to(normal.dtype)
        weight_grad = (grad * normal).sum(_other_dims(values))
        bias_grad = grad.sum(_other_dims(values))
        values_grad = None
        if ctx.needs_input_grad[0]:
            slope, offset = allreduce_(torch.stack([weight_grad, bias_grad]), op=Sum) / ctx.count
            values_grad = grad - _along_channels(offset, values) - normal.mul_(_along_channels(slope, values))
            values_grad.mul_(_along_channels(gain, values))
        _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        return (
            values_grad,
            weight_grad if needs_weight else None,
            bias_grad if needs_bias else None,
            None,
            None,
            None,
        )

"""Checks of the user's module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from roundel._runtime.compression import Compression, Compressor
from roundel._runtime.state import rank, size


def check_module(model: Any) -> nn.Module:
    """Check the `model` parameter."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {model!r}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("model has lazy parameters; pass one batch through it first to give them shapes")
    if devices := {weight.device.type for weight in model.parameters()} - {"cpu"}:
        raise ValueError(f"model must be on the CPU, but has parameters on {', '.join(sorted(devices))}")
    return model


def check_compression(given: Any) -> Compressor:
    """Check the `gradient_compression` parameter."""
    compression = Compression.none if given is None else given
    if not all(callable(getattr(compression, method, None)) for method in ("compress", "decompress")):
        raise ValueError(f"gradient_compression must be such as Compression.fp16, not {compression!r}")
    return compression


def bind(optimizer: Optimizer, model: nn.Module) -> None:
    """Check that `optimizer` trains `model`. One made for a twin of the model is moved over, by position."""
    own = list(model.parameters())
    known = set(map(id, own))
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    if all(id(weight) in known for weight in held):
        return
    if any(id(weight) in known for weight in held) or [w.shape for w in held] != [w.shape for w in own]:
        raise ValueError(
            "optimizer holds parameters that are not the model's; build it on model.parameters()"
        )
    twins = dict(zip(held, own, strict=True))
    for group in optimizer.param_groups:
        group["params"] = [twins[weight] for weight in group["params"]]
    for weight in list(optimizer.state):
        optimizer.state[twins[weight]] = optimizer.state.pop(weight)


def finite_parameters(model: nn.Module) -> set[str]:
    """Return the names of those that are finite throughout. Some models keep infinities on purpose."""
    return {name for name, weight in model.named_parameters() if weight.isfinite().all()}


def check_batch_norm(model: nn.Module, rows_by_step: Sequence[int], batch_size: int) -> None:
    """Refuse batches on this rank that are too small for the model's batch norm."""
    fewest = min(rows_by_step)
    for name, layer in model.named_modules():
        if (needed := _rows_needed(layer, batch_size)) > fewest:
            raise ValueError(
                f"the batch norm layer {name or type(layer).__name__!r} needs {needed} row(s) in every "
                f"batch, but rank {rank()} of {size()} has {sum(rows_by_step)} training row(s) for "
                f"{len(rows_by_step)} step(s); use a larger batch_size, fewer workers or more rows"
            )


def _rows_needed(layer: nn.Module, batch_size: int) -> int:
    """The fewest rows in a batch that a layer can train on."""
    scripted = getattr(layer, "original_name", "") if isinstance(layer, torch.jit.ScriptModule) else ""
    is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm) or "BatchNorm" in scripted
    if not (is_batch_norm and layer.training):
        return 0
    # One image has many positions to take statistics over, so asking for batches of one is sound.
    spatial = isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d) or scripted.endswith(("2d", "3d"))
    return 1 if spatial and batch_size == 1 else 2

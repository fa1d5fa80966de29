"""What differs between the ranks that train one module: devices, random numbers and buffers."""

import warnings
from collections.abc import Sequence

import torch
from torch import nn

from roundel._estimator.procedure import Plan
from roundel._runtime import collectives
from roundel._runtime.objects import allgather_object
from roundel._runtime.state import rank, size
from roundel.torch import broadcast_parameters


def check_device(use_gpu: bool | None) -> None:
    """Check the `use_gpu` parameter against this worker's hardware."""
    if use_gpu is not False and torch.cuda.is_available():
        if use_gpu:
            raise ValueError("use_gpu=True is not supported yet; give use_gpu=False to train on the CPU")
        warnings.warn("this worker has a GPU, but trains on the CPU; use_gpu=False hides this", stacklevel=1)


def seed(plan: Plan, saved_states: Sequence[torch.Tensor], saved_seed: int | None) -> None:
    """Seed torch, or go on from a checkpoint's `random_states` if they came from the same seed."""
    start = plan.start
    if len(saved_states) == size() and saved_seed == start.seed:
        torch.set_rng_state(saved_states[rank()])
    else:
        # The user's seed is the same on every rank, as in Horovod. A drawn one need not be.
        offset = 0 if plan.seed_was_given else rank()
        torch.manual_seed(start.seed + start.epochs * size() + offset)


def random_states() -> list[torch.Tensor]:
    """Return the state of each rank's generator. Collective."""
    return [torch.tensor(row) for row in collectives.allgather(torch.get_rng_state().numpy()[None])]


def synchronize_buffers(model: nn.Module, own_rows: int) -> None:
    """Copy them from the rank with the most rows. Not every buffer can be averaged. Collective."""
    stored = model.state_dict().keys()  # the others are caches, whose shapes may differ
    if buffers := {name: buffer for name, buffer in model.named_buffers() if name in stored}:
        rows = allgather_object(own_rows)
        broadcast_parameters(buffers, root_rank=rows.index(max(rows)))

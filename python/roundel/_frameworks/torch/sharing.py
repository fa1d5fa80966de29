"""When a fit divides the optimizer's update among its ranks: only if that is faster, and changes no bit."""

import torch
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._comm import session
from roundel._comm.objects import allgather_object
from roundel._comm.process_sets import global_process_set
from roundel._frameworks.torch import optimizers
from roundel._frameworks.torch.rates import schedulers_in
from roundel.torch._shares import ELEMENTWISE, Shares, is_divisible
from roundel.torch._wrappers import has_step_hooks

FEWEST_UPDATES = 16  # between two points at which the state must be whole; joining it costs a few updates
_FEWEST_BYTES = 4 << 20


def shares_for(model: nn.Module, optimizer: Optimizer, each_step: LRScheduler | None) -> Shares | None:
    """Decide for one epoch, given any scheduler that runs within it. Collective."""
    ranks = session.size()
    # SGD's update costs less than sending its result, and so does any update between hosts.
    if type(optimizer) not in ELEMENTWISE or type(optimizer) is SGD or session.local_size() != ranks:
        return None
    weights = [each for each in optimizers.weights_of(optimizer) if each.requires_grad]
    if sum(each.nbytes for each in weights if is_divisible(each, ranks)) < _FEWEST_BYTES:
        return None
    is_same = (
        all(each.is_cpu for each in weights)
        and torch.get_num_threads() == 1  # threads cut a tensor at odd places, which decide its last bits
        and not _may_be_watched(model, optimizer, each_step)
    )
    if not all(allgather_object(is_same, "whether to share the update")):
        return None
    return Shares(type(optimizer), "the fit's weights", global_process_set)


def _may_be_watched(model: nn.Module, optimizer: Optimizer, each_step: LRScheduler | None) -> bool:
    """Return whether the user's code could read the state or the gradients while they are in shares."""
    return bool(
        has_step_hooks(optimizer)
        or optimizer.defaults.get("differentiable")
        or optimizers.has_own_step(optimizer)
        or (
            each_step
            and any(not type(each).__module__.startswith("torch.") for each in schedulers_in(each_step))
        )
        or any(value is optimizer for module in model.modules() for value in vars(module).values())
    )

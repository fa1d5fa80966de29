"""The model, optimizer and scheduler: objects are checked on the driver, and functions called on a worker."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._frameworks.torch import agreement, optimizers, per_rank
from roundel._frameworks.torch.rates import schedulers_in
from roundel._frameworks.torch.several import Optimizers, Schedulers
from roundel._job.failure import InputError
from roundel.torch._optimizer import Distributed


def is_function(given: Any) -> bool:
    is_optimizers_class = isinstance(given, type) and issubclass(given, Optimizer)  # it takes no model
    return callable(given) and not (
        is_optimizers_class or isinstance(given, nn.Module | Optimizer | LRScheduler)
    )


def check_order(**given: Any) -> None:
    """What is made on the workers cannot be part of an object that is made before."""
    for (first, maker), (second, user) in zip(given.items(), list(given.items())[1:], strict=False):
        if is_function(maker) and not (user is None or is_function(user)):
            raise ValueError(f"{first} is a function, so {second} must be a function of what that returns")


def build_model(given: Any) -> nn.Module:
    """Return the model, which is the same on every rank. Collective."""
    if not is_function(given):
        return given  # type: ignore[no-any-return]
    if not isinstance(model := given(), nn.Module):
        raise InputError(f"the function given as model must return a torch.nn.Module, not {model!r}")
    agreement.copy_from_first({k: v for k, v in model.named_parameters() if not nn.parameter.is_lazy(v)})
    per_rank.synchronize_buffers(model, 0)
    return model


def check_optimizer(given: Any, error: type[ValueError] = ValueError) -> Optimizer:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(each, Optimizer) for each in listed):
        raise error(
            "optimizer must be an instance of torch.optim.Optimizer, a list of them, or a function of the "
            f"model that returns either, not {given!r}"
        )
    if any(isinstance(each, Distributed) for each in listed):
        raise error("optimizer must not be a DistributedOptimizer: fit wraps it on each worker")
    if len(listed) == 1 and (listed[0] is given or optimizers.needs_closure(listed[0])):
        return listed[0]  # type: ignore[no-any-return]
    if any(map(optimizers.needs_closure, listed)):
        raise error("an optimizer that takes a closure, such as LBFGS, cannot be one of several")
    return Optimizers(listed)


def check_scheduler(
    given: Any, optimizer: Optimizer, error: type[ValueError] = ValueError
) -> LRScheduler | None:
    listed = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(
        isinstance(each, LRScheduler) and each.optimizer in optimizers.within(optimizer) for each in listed
    ):
        raise error(f"lr_scheduler must be a scheduler that is built on optimizer, not {given!r}")
    return Schedulers(listed) if len(listed) > 1 else next(iter(listed), None)


def refuse_own_rates(used: Iterable[Optimizer], schedulers: Iterable[Any]) -> None:
    """OneCycleLR and CyclicLR ignore the optimizer's."""
    is_cyclic = any(hasattr(inner, "max_lrs") for each in schedulers for inner in schedulers_in(each))
    if is_cyclic or any("max_lr" in group for each in used for group in each.param_groups):
        raise InputError("learning_rate would have no effect, since the scheduler sets its own rates")


def set_rate(rate: float | None, used: Iterable[Optimizer], schedulers: Iterable[Any]) -> None:
    """Make it as if every group had been given `rate`, before any scheduler was built."""
    if rate is None:
        return
    schedulers = [inner for each in schedulers for inner in schedulers_in(each)]
    refuse_own_rates(used := list(used), schedulers)
    groups = {
        id(g): g for own in used for each in optimizers.within(own) for g in getattr(each, "param_groups", ())
    }
    for group in groups.values():
        first, now = group.get("initial_lr", group["lr"]), group["lr"]
        new = rate * (float(now) / float(first)) if first and now != first else rate
        group["lr"] = now.clone().fill_(new) if isinstance(now, Tensor) else new
        if "initial_lr" in group:
            group["initial_lr"] = rate
    for each in schedulers:
        if hasattr(each, "base_lrs"):
            each.base_lrs = [rate] * len(each.base_lrs)
        if hasattr(each, "_last_lr") and hasattr(each, "optimizer"):
            each._last_lr = [group["lr"] for group in each.optimizer.param_groups]

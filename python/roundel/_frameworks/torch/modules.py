"""The user's module: its checks, its modes and its device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._frameworks.torch import optimizers, pickler, pickling
from roundel._frameworks.torch.several import Optimizers

Modes = list[tuple[nn.Module, bool]]


def check_module(model: Any) -> nn.Module:
    """Check the `model` parameter."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not {model!r}")
    if devices := {weight.device.type for weight in model.parameters()} - {"cpu"}:
        raise ValueError(f"model must be on the CPU, but has parameters on {', '.join(sorted(devices))}")
    return model


def check_global_hooks() -> None:
    """Refuse hooks that belong to this process and not to any object, since no worker would run them."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    on_modules = [
        getattr(nn.modules.module, f"_global_{kind}_hooks")
        for kind in ("forward", "forward_pre", "backward", "backward_pre")
    ]
    for hooks in (*on_modules, _global_optimizer_pre_hooks, _global_optimizer_post_hooks):
        for hook in hooks.values():
            if not str(getattr(hook, "__module__", "")).startswith("torch."):
                raise ValueError(
                    f"the global hook {getattr(hook, '__name__', hook)!r} would not run on the workers; "
                    "remove it, or register it on the model's own modules or on the optimizer"
                )


def twins(optimizer: Optimizer, model: nn.Module, *users: Any) -> dict[Tensor, Tensor]:
    """Check that `optimizer` trains the model, or tensors that it or its `users`, such as the loss, hold.

    If it was made for a twin of the model, return the model's parameter for each of its own, by position.
    """
    own, held = list(model.parameters()), optimizers.weights_of(optimizer)
    strangers = set(held) - set(own)
    if strangers:
        strangers -= set(pickling.reachable((model, users), Tensor, but_not_through=Optimizer))
    if not strangers:
        return {}
    if len(strangers) < len(held) or _shapes(held) != _shapes(own):
        raise ValueError(
            "optimizer holds parameters that are not the model's or the loss's; "
            "build it on model.parameters()"
        )
    return dict(zip(held, own, strict=True))


def _shapes(weights: Sequence[Tensor]) -> list[torch.Size | None]:
    return [None if nn.parameter.is_lazy(weight) else weight.shape for weight in weights]


def bind(optimizer: Optimizer, model: nn.Module, *users: Any) -> None:
    """Move an optimizer that was made for a twin of the model over to the model."""
    if own := twins(optimizer, model, *users):
        for each in optimizers.within(optimizer):
            for group in each.param_groups:
                group["params"] = [own.get(weight, weight) for weight in group["params"]]
            for weight in own.keys() & each.state.keys():
                each.state[own[weight]] = each.state.pop(weight)


def move(model: nn.Module, device: torch.device) -> None:
    """As `model.to(device)`, but weights that share their memory go on sharing it."""
    blocks: dict[Any, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def moved(tensor: Tensor) -> Tensor:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
        if not is_plain or tensor.is_quantized or tensor.is_conj() or tensor.device == device:
            return tensor.to(device)
        if (key := pickler.memory_key(block := tensor.untyped_storage())) not in blocks:
            blocks[key] = block, pickler.flat(block, torch.uint8).to(device).untyped_storage()
        view = pickler.flat(blocks[key][1], tensor.dtype)
        return view.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    model._apply(moved)


def start_training(model: nn.Module) -> None:
    """A model in eval mode, as a pretrained one arrives, trains whole. Otherwise each part keeps its mode."""
    if not model.training:
        model.train()


def modes_of(model: nn.Module) -> Modes:
    return [(layer, layer.training) for _, layer in model.named_modules(remove_duplicate=False)]


def set_modes(modes: Modes) -> None:
    """Go through `train`, in which a layer may do more, as an adapter that unmerges its weights does."""
    for layer, training in modes:
        if layer.training != training:
            layer.train(training)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards each part back in its own."""
    modes = modes_of(model)
    try:
        if any(training for _, training in modes):
            model.eval()
        yield
    finally:
        set_modes(modes)


def as_fitted(model: nn.Module, used: Sequence[Optimizer], loss: Any) -> dict[str, Any]:
    """Drop the gradients, and return what goes back to the driver."""
    trained = [weight for optimizer in used for weight in optimizers.weights_of(optimizer)]
    for weight in (*model.parameters(), *trained):
        weight.grad = None
    used = [inner for each in used for inner in (each if isinstance(each, Optimizers) else [each])]
    result = {"model": model, "optimizer": used[0] if len(used) == 1 else list(used) or None}
    has_trained_loss = set(trained) - set(model.parameters())
    return result | ({"loss": loss} if has_trained_loss else {})


def spoilt_parameters(model: nn.Module) -> list[str]:
    return [f"the parameter {name!r}" for name, weight in model.named_parameters() if not _is_finite(weight)]


def _is_finite(weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight):
        return True
    values = weight.detach() if weight.layout is torch.strided else weight.detach().to_sparse()._values()
    # In parts, since `isfinite` takes as much memory again.
    parts = (
        values.view(-1).split(1 << 20) if values.numel() > 1 << 20 and values.is_contiguous() else [values]
    )
    return all((each.float() if each.element_size() == 1 else each).isfinite().all() for each in parts)


def batch_norms(model: nn.Module) -> dict[str, bool]:
    """Return those that train, by name, with whether each is spatial."""
    found = {}
    for name, layer in model.named_modules():
        kind = getattr(layer, "original_name", "") if isinstance(layer, torch.jit.ScriptModule) else ""
        is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm) or "BatchNorm" in kind
        if is_batch_norm and layer.training:
            kinds = [kind, *(each.__name__ for each in type(layer).__mro__)]
            spatial = any(each.endswith(("BatchNorm2d", "BatchNorm3d")) for each in kinds)
            found[name or type(layer).__name__] = spatial
    return found

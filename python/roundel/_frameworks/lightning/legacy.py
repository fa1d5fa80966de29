"""The hooks of Lightning 1 that Lightning 2 refuses, or silently never calls."""

import collections
from typing import Any

import torch

_STAGES = ("training", "validation", "test")


def hide_refused_hooks(module: Any) -> dict[str, Any]:
    """Make `*_epoch_end` look absent while the trainer checks the module. Return what undoes that."""
    names = [name for stage in _STAGES if callable(getattr(module, name := f"{stage}_epoch_end", None))]
    own = {name: vars(module).get(name) for name in names}
    vars(module).update(dict.fromkeys(names))
    return own


def reveal_hooks(module: Any, hidden: dict[str, Any]) -> None:
    while hidden:
        name, own = hidden.popitem()
        del vars(module)[name]
        if own is not None:
            vars(module)[name] = own


def call_hook(trainer: Any, name: str) -> None:
    """Call a hook that takes no arguments of its own, on the callbacks and then on the module."""
    module = trainer.lightning_module
    for callback in trainer.callbacks:
        if hook := getattr(callback, name, None):
            hook(trainer, module)
    if hook := getattr(type(module), name, None):  # on the instance, a miss is slow
        hook(module)


def end_step(module: Any, stage: str, output: Any) -> Any:
    """Pass a step's output through `*_step_end`."""
    hook = getattr(type(module), f"{stage}_step_end", None)
    replacement = hook(module, output) if hook else None
    return output if replacement is None else replacement


class Outputs:
    """What the steps of an epoch returned. It is kept only for a module that has `*_epoch_end`."""

    def __init__(self, module: Any, stage: str) -> None:
        self._hook = getattr(module, f"{stage}_epoch_end", None)
        self._by_loader: dict[int, list[Any]] = collections.defaultdict(list)
        self._stand_ins: dict[int, Any] = {}

    def add(self, output: Any, rows: int, loader: int = 0) -> None:
        if self._hook is None or output is None or (isinstance(output, dict) and not output):
            return
        from lightning_utilities.core.apply_func import apply_to_collection

        output = apply_to_collection(output, torch.Tensor, torch.Tensor.detach)
        if rows:
            self._by_loader[loader].append(output)
        else:
            self._stand_ins[loader] = output

    def of_loader(self, loader: int) -> list[Any]:
        return self._by_loader[loader]

    def hand_over(self, loaders: int = 1) -> None:
        """A rank without any rows passes a stand-in's output, since hooks assume that there is one."""
        for loader, output in self._stand_ins.items():
            self._by_loader.setdefault(loader, [output])
        lists = [self._by_loader[loader] for loader in range(loaders)]
        self._by_loader.clear()
        self._stand_ins.clear()
        if self._hook is not None:
            self._hook(lists[0] if loaders == 1 else lists)

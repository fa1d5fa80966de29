"""What a checkpoint of a torch fit holds, and going on from one."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roundel._comm.objects import allgather_object
from roundel._comm.state import rank, size
from roundel._fit.state import FitState
from roundel._frameworks.torch import changes, container, metrics, optimizers, per_rank, stateful_metrics


def state_of(model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler | None) -> dict[str, Any]:
    """Return these objects' part of a checkpoint, sharing their tensors."""
    contents = {"model": container.weights_of(model), **optimizers.dump_optimizer(optimizer)}
    if scheduler is not None:
        contents["scheduler"] = optimizers.dump_scheduler(scheduler, [optimizer])
        contents["scheduler_class"] = type(scheduler).__name__
    return contents


class Keeper:
    """It is made before anything is trained or loaded, to know what the user gave."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None,
        losses: nn.Module,
        held_metrics: nn.ModuleList,
        device: torch.device,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._scaler = scaler
        self._model, self._optimizer, self._scheduler = model, optimizer, scheduler
        self._losses, self._metrics, self._device = losses, held_metrics, device
        self.changes = changes.Changes(model)
        self._given_buffers = copy.deepcopy(self._loss_buffers())

    def encode(
        self, state: FitState, best: Mapping[str, Any] | None, mid_epoch: Mapping[str, Any] | None = None
    ) -> bytes | None:
        """Return the checkpoint on rank 0. Collective."""
        own = {"changes": self.changes.dump()}
        if self._metrics:
            kinds = [type(metric).__name__ for metric in self._metrics]
            own["metrics"] = {"classes": kinds, "states": stateful_metrics.states(self._metrics)}
        if mid_epoch is not None:
            own["mid_epoch"] = {**mid_epoch, "buffers": per_rank.stored_buffers(self._model)}
        everyone = allgather_object(container.plain(own, "the state of the epoch and of its metrics"))
        contents: dict[str, Any] = {
            key: [each[key] for each in everyone] for key in own
        } | per_rank.random_states(self._device)
        if rank() != 0:
            return None
        contents |= state_of(self._model, self._optimizer, self._scheduler) | self._dump_others()
        if self._scaler is not None:
            contents |= {"loss_scale": self._scaler.state_dict()}
        return container.encode(contents | ({} if best is None else {"best": best}), state)

    def load(self, saved: Mapping[str, Any]) -> None:
        """Take all that a checkpoint holds of the model and of what trains it."""
        for role, ours in {"optimizer": self._optimizer, "scheduler": self._scheduler}.items():
            theirs, name = saved.get(f"{role}_class", "none"), "none" if ours is None else type(ours).__name__
            if theirs != name:
                raise ValueError(f"its {role} is {theirs}, not {name}")
        if by_rank := saved.get("changes"):
            own = by_rank[rank() if len(by_rank) == size() else 0]
            changes.redo(self._model, own, saved["model"], self._device)
            self._load_others(saved)
        else:  # format 1
            self._model.load_state_dict(saved["model"])
        optimizers.load_optimizer(self._optimizer, saved)
        if self._scheduler is not None:
            optimizers.load_scheduler(self._scheduler, [self._optimizer], saved["scheduler"])
        if self._scaler is not None and "loss_scale" in saved:
            self._scaler.load_state_dict(saved["loss_scale"])
        if "metrics" in saved and saved["metrics"][0]["classes"] == [type(m).__name__ for m in self._metrics]:
            metrics.load_held(self._metrics, [each["states"] for each in saved["metrics"]])

    def _dump_others(self) -> dict[str, Any]:
        """A callback may have added a group, and the optimizer may train weights that are not the model's."""
        names: dict[Tensor, Any] = {weight: name for name, weight in self._model.named_parameters()}
        groups = [
            [names.get(each, each) for each in group["params"]] for group in self._optimizer.param_groups
        ]
        given, buffers = self._given_buffers, self._loss_buffers().items()
        changed = {name: each for name, each in buffers if name not in given or not each.equal(given[name])}
        return container.plain({"groups": groups, "loss_buffers": changed}, "the loss")  # type: ignore[no-any-return]

    @torch.no_grad()
    def _load_others(self, saved: Mapping[str, Any]) -> None:
        named: dict[str, Tensor] = dict(self._model.named_parameters())
        known, groups = set(named.values()), self._optimizer.param_groups
        others = [weight for group in groups for weight in group["params"] if weight not in known]
        values = [each for group in saved["groups"] for each in group if isinstance(each, Tensor)]
        if [each.shape for each in others] != [each.shape for each in values]:
            raise ValueError("its optimizer trains other parameters besides the model's than this fit's does")
        for weight, value in zip(others, values, strict=True):
            weight.copy_(value)
        del groups[len(saved["groups"]) :]
        groups.extend({"params": []} for _ in saved["groups"][len(groups) :])
        for group, listed in zip(groups, saved["groups"], strict=True):
            group["params"][:] = [named[each] if isinstance(each, str) else others.pop(0) for each in listed]
        for name, buffer in self._loss_buffers().items():
            if name in saved["loss_buffers"]:
                buffer.data = saved["loss_buffers"][name].to(buffer.device)

    def _loss_buffers(self) -> dict[str, Tensor]:
        of_model, buffers = set(self._model.buffers()), self._losses.named_buffers()
        return {
            name: each.detach() if each.requires_grad else each
            for name, each in buffers
            if each not in of_model
        }

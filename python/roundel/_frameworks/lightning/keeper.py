"""Taking a running `Trainer`'s checkpoint, and starting a `Trainer` from one."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from roundel._comm.objects import allgather_object
from roundel._comm.state import rank, size
from roundel._fit.fit import Fit, Saved
from roundel._fit.state import FitState
from roundel._frameworks.lightning import checkpoint
from roundel._frameworks.lightning.checkpoint import plain_weights
from roundel._frameworks.lightning.packages import around, find
from roundel._frameworks.lightning.strategy import RoundelStrategy
from roundel._frameworks.torch import changes, container, optimizers, per_rank
from roundel._frameworks.torch.building import set_rate
from roundel._job.failure import InputError


class KeepingStrategy(RoundelStrategy):
    """Hands the run's checkpoint to its keeper. Any other is a file that a callback has saved."""

    keeper: "Keeper"
    learning_rate: float | None

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        set_rate(self.learning_rate, self.optimizers, [each.scheduler for each in self.lr_scheduler_configs])

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self.keeper.set_up(trainer, self._package)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        if path == self.keeper.path:
            return self.keeper.for_lightning(self.lightning_module.trainer, self._package)
        return self.broadcast(super().load_checkpoint(path, *args, **kwargs) if self.is_global_zero else None)

    def load_model_state_dict(self, saved: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        if "roundel" not in saved or not self.keeper.defers(saved["state_dict"]):
            super().load_model_state_dict(saved, *args, **kwargs)

    def load_optimizer_state_dict(self, saved: Mapping[str, Any]) -> None:
        if "roundel" in saved:
            self.keeper.load_optimizers(self.lightning_module.trainer, saved)
        else:
            super().load_optimizer_state_dict(saved)

    def save_checkpoint(self, dumped: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if rank() == 0 and self.keeper.best:
            self.keeper.best.note_saved(dumped, filepath)
        super().save_checkpoint(dumped, filepath, storage_options)


class Keeper:
    """`model` is the user's module, whose state dict is the checkpoint's."""

    def __init__(self, fit: Fit, model: nn.Module) -> None:
        plan = fit.plan
        self.fit, self._model = fit, model
        self.best: Best | None = None
        self._deferred: Mapping[str, Any] | None = None
        self._warm: Saved = {}  # another run's checkpoint, until the model can take its weights
        self.resumed = fit.restore(lambda _: None, self._warm.update)
        # What Lightning is told to resume from.
        self.path = (plan.file.path if plan.file else "the last checkpoint") if self.resumed else None

    def blame_checkpoint(self, trainer: Any) -> None:
        """Have an error in Lightning's own loading reported as the checkpoint's."""
        connector = trainer._checkpoint_connector
        for name in ("_restore_modules_and_callbacks", "restore_training_state") if self.resumed else ():
            setattr(connector, name, self.fit.resuming()(getattr(connector, name)))

    def for_lightning(self, trainer: Any, package: str) -> dict[str, Any]:
        saved, objects = dict(self.resumed), self.resumed.get("objects", {})
        saved["callbacks"], saved["lr_schedulers"] = dict(saved.get("callbacks", {})), []
        judges = find(package, "callbacks.EarlyStopping"), find(package, "callbacks.ModelCheckpoint")
        for each in trainer.callbacks:
            if isinstance(each, judges) and not self.fit.plan.keeps_best:
                saved["callbacks"].pop(each.state_key, None)
            elif (key := each.state_key) in objects.get("callbacks", ()):
                saved["callbacks"][key] = checkpoint.revive(key, objects["callbacks"][key], each.state_dict())
        is_overridden = find(package, "utilities.model_helpers.is_overridden")
        if any(
            is_overridden("on_load_checkpoint", x) for x in (trainer.lightning_module, *trainer.callbacks)
        ):
            saved |= {key: checkpoint.revive(key, each) for key, each in objects.get("entries", {}).items()}
        return saved

    def defers(self, weights: Mapping[str, Any]) -> bool:
        """Return whether these wait for `set_up`: the optimizers are made for the model as it was given."""
        if _shapes(weights) != _shapes(self._model.state_dict()):
            self._deferred = weights
        return self._deferred is not None

    def set_up(self, trainer: Any, package: str) -> None:
        """Once the optimizers are made, say which fit this is, and load what Lightning has not."""
        fit, model, plan = self.fit, self._model, self.fit.plan
        fit.identify(**optimizers.describe(model, trainer.optimizers, _schedulers(trainer)))
        of_lightning = vars(find(package, "LightningModule")()).keys() - {"training"}
        self._changes = changes.Changes(model, of_lightning)
        kind = find(package, "callbacks.ModelCheckpoint")
        if judge := next((x for x in trainer.callbacks if isinstance(x, kind) and x.monitor), None):
            self.best = Best(judge, self.resumed if plan.keeps_best else {})
        if self.resumed:
            with fit.resuming():
                self._resume(trainer)
        elif self._warm:
            with fit.resuming():
                trainer.lightning_module.on_load_checkpoint(self._warm)
                model.load_state_dict(self._warm["state_dict"], trainer.lightning_module.strict_loading)
            self._warm.clear()
        elif plan.takes_checkpoints:
            try:
                container.weights_of(model), _dump_schedulers(trainer)
                list(map(optimizers.dump_optimizer, trainer.optimizers))
            except ValueError as error:
                raise InputError(str(error)) from error

    def _resume(self, trainer: Any) -> None:
        if "changes" not in self.resumed:  # format 1, which has no identity
            for role, ours in (("optimizer", trainer.optimizers), ("scheduler", _schedulers(trainer))):
                if (theirs := self.resumed[f"{role}_classes"]) != _classes(ours):
                    raise ValueError(f"its {role}s are {theirs}, not {_classes(ours)}")
        elif self._deferred is not None:
            changes.reshape(self._model, self._own_changes(), self._deferred, trainer.strategy.root_device)
        if self._deferred is not None:
            self._model.load_state_dict(self._deferred, trainer.lightning_module.strict_loading)
        self.set_attributes()

    def set_attributes(self) -> None:
        """Give the model the modes, the frozen weights and the numbers that it had at the checkpoint."""
        if "changes" in self.resumed:
            changes.set_attributes(self._model, self._own_changes())

    def _own_changes(self) -> Any:
        by_rank = self.resumed["changes"]
        return by_rank[rank() if len(by_rank) == size() else 0]

    def load_optimizers(self, trainer: Any, saved: Mapping[str, Any]) -> None:
        # A hook may have emptied the states, or a callback the schedulers, on purpose.
        for i, (optimizer, own) in enumerate(
            zip(trainer.optimizers, saved["optimizer_states"], strict=False)
        ):
            others = {key: saved[key][i] for key in ("optimizer_attributes",) if key in saved}
            optimizers.load_optimizer(optimizer, {"optimizer": own, **others})
        for scheduler, own in zip(_schedulers(trainer), self.resumed["lr_schedulers"], strict=False):
            optimizers.load_scheduler(scheduler, trainer.optimizers, own)

    def encode(self, trainer: Any, state: FitState, edit: Callable[[Any], None]) -> bytes | None:
        """Return the checkpoint on rank 0, after `edit` has seen Lightning's dict. Collective."""
        attributes = []

        def dump_optimizer(_: Any, optimizer: Any) -> Any:
            if rank() != 0:
                return {}
            own = optimizers.dump_optimizer(optimizer)
            attributes.append(own["optimizer_attributes"])
            return own["optimizer"]

        with around(trainer.strategy, "optimizer_state", dump_optimizer):
            dumped = trainer._checkpoint_connector.dump_checkpoint(False)  # its hooks may be collective
        edit(dumped)
        by_rank = per_rank.random_states(trainer.strategy.root_device)
        by_rank["changes"] = allgather_object(self._changes.dump())
        if rank() != 0:
            return None
        return checkpoint.encode(
            dumped | {"lr_schedulers": _dump_schedulers(trainer)},
            state,
            optimizer_attributes=attributes,
            optimizer_classes=_classes(trainer.optimizers),
            scheduler_classes=_classes(_schedulers(trainer)),
            best=self.best and self.best.record(dumped["state_dict"]),
            **by_rank,
        )

    def take_best(self, trainer: Any) -> None:
        """Give the model the weights that a `ModelCheckpoint` has chosen, if one has."""
        if self.best and (weights := self.best.weights):
            strict = trainer.lightning_module.strict_loading
            changes.reshape(self._model, {}, weights, "cpu")
            # What a module's own `on_save_checkpoint` has left out stays as it is.
            is_overridden = find(trainer.strategy._package, "utilities.model_helpers.is_overridden")
            is_whole = strict and not is_overridden("on_save_checkpoint", trainer.lightning_module)
            self._model.load_state_dict(weights, is_whole)


def _shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
    known = (
        name for name, each in weights.items() if torch.is_tensor(each) and not nn.parameter.is_lazy(each)
    )
    return {name: weights[name].shape for name in known}


def _schedulers(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def _dump_schedulers(trainer: Any) -> list[Any]:
    return [optimizers.dump_scheduler(each, trainer.optimizers) for each in _schedulers(trainer)]


def _classes(objects: Any) -> list[str]:
    return [type(each).__name__ for each in objects]


class Best:
    """The weights at the `best_model_path` of a callback with a `monitor`, over all the fits of a run."""

    def __init__(self, callback: Any, resumed: Mapping[str, Any]) -> None:
        self._callback = callback
        self._judge = [callback.monitor, callback.mode]
        self._record: dict[str, Any] | None = None
        if (earlier := resumed.get("best")) and earlier["judge"] == self._judge:
            self._record = {"state_dict": resumed["state_dict"], **earlier}

    @property
    def weights(self) -> Any:
        return self._record and self._record["state_dict"]

    def note_saved(self, checkpoint: Mapping[str, Any], path: Any) -> None:
        callback = self._callback
        if str(path) != callback.best_model_path:
            return
        score = float(callback.best_model_score)
        if self._record:
            gain = score - self._record["score"]
            if not (gain < 0 if callback.mode == "min" else gain > 0):
                return
        weights = copy.copy(checkpoint["state_dict"])
        for name, value in weights.items():
            weights[name] = value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        step = checkpoint["global_step"]
        self._record = {"judge": self._judge, "score": score, "global_step": step, "state_dict": weights}

    def record(self, own: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the entry of a checkpoint whose weights are `own`. It does not repeat those."""
        if self._record is None:
            return None
        figures = {key: value for key, value in self._record.items() if key != "state_dict"}
        is_own = self.weights.keys() == own.keys() and all(map(_is_same, self.weights.values(), own.values()))
        return figures if is_own else figures | {"state_dict": plain_weights(self.weights)}


def _is_same(kept: Any, now: Any) -> bool:
    return torch.is_tensor(kept) and kept.layout is torch.strided and torch.equal(kept, now.cpu())

"""The estimator's strategy with virtual workers.

The `Trainer` sees one batch a step, and calls its hooks once. The module's step runs for each virtual worker.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._comm import place
from roundel._fit.epochs import Batch
from roundel._fit.virtual.turns import Turn
from roundel._frameworks.lightning.keeper import KeepingStrategy
from roundel._frameworks.lightning.packages import around, find
from roundel._frameworks.lightning.plain import PlainModule
from roundel._frameworks.torch import optimizers, stateful_metrics
from roundel._frameworks.torch.carried import on_host
from roundel._frameworks.torch.virtual_steps import VirtualSteps
from roundel._job.failure import InputError

Logged = dict[tuple[str, str], tuple[Any, dict[str, Any]]]  # by hook and name: the value, and the options


class VirtualStrategy(KeepingStrategy):
    on_loss: Callable[[Tensor, Any, int], None]  # gets each virtual worker's loss, its batch and its rows
    held: torch.nn.ModuleList  # the metrics that the module and the callbacks have
    _steps: VirtualSteps | None = None

    @property
    def global_rank(self) -> int:
        """So that only the leader logs and saves."""
        return place.rank()

    def setup(self, trainer: Any) -> None:
        module = self.lightning_module
        self._lr_scale = self.keeper.fit.lr_scale
        self._cleanup.enter_context(around(module, "_on_before_batch_transfer", _unless_a_turn))
        super().setup(trainer)
        self._refuse(trainer)

    def _refuse(self, trainer: Any) -> None:
        module, package = self.lightning_module, self._package
        takes = find(package, "utilities.signature_utils.is_param_in_hook_signature")
        of_kind = {name: find(package, f"callbacks.{name}") for name in ("Timer", "LearningRateFinder")}
        found = {
            "manual optimization": not module.automatic_optimization,
            "LBFGS": any(map(optimizers.needs_closure, self.optimizers)),
            "a step that takes dataloader_iter": any(
                takes(step, "dataloader_iter", explicit=True)
                for step in (module.training_step, module.validation_step)
            ),
            "a lazy layer": any(map(torch.nn.parameter.is_lazy, module.parameters())),
            "max_time or a Timer": any(isinstance(each, of_kind["Timer"]) for each in trainer.callbacks),
            "LearningRateFinder": any(
                isinstance(each, of_kind["LearningRateFinder"]) for each in trainer.callbacks
            ),
            "an interval of time": getattr(trainer, "_val_check_time_interval", None) is not None
            or any(getattr(each, "_train_time_interval", None) for each in trainer.callbacks),
        }
        for name in (name for name, is_used in found.items() if is_used):
            raise InputError(f"virtual_workers cannot be used with {name}")

    def _to_device(self, batch: Any, device: Any, index: int) -> Any:
        return batch if isinstance(batch, Turn) else super()._to_device(batch, device, index)

    def training_step(self, turn: Turn, *args: Any) -> Any:
        return self._take(super().training_step, turn, args, optimizers.weights_of(self.optimizers[0]))

    def validation_step(self, turn: Turn, *args: Any) -> Any:
        return self._take(super().validation_step, turn, args, ())

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Any:
        precision, module = self.precision_plugin, self.lightning_module
        loss = precision.pre_backward(closure_loss, module)
        assert self._steps is not None
        self._steps.add_gradients(1 / (self._total or 1) / module.trainer.accumulate_grad_batches)
        return precision.post_backward(loss, module)

    def _take(
        self, step: Callable[..., Any], turn: Turn, args: Sequence[Any], weights: Sequence[Tensor]
    ) -> Any:
        module, precision = self.lightning_module, self.precision_plugin
        trainer, scaler = module.trainer, getattr(precision, "scaler", None)
        if self._steps is None:
            held = torch.nn.ModuleList(
                [*self.held, *(module.tallies() if isinstance(module, PlainModule) else ())]
            )
            ignored = {
                *vars(find(self._package, "LightningModule")()),
                "terms" if isinstance(module, PlainModule) else "",
            }
            self._steps = VirtualSteps([module, held], self.root_device, ignored)

        def work(batch: Batch) -> tuple[tuple[Any, int, Logged], float]:
            data = module._on_before_batch_transfer(precision.convert_input(batch.data))
            data, logged = module._apply_batch_transfer_handler(data, self.root_device), Logged()
            with around(trainer._results, "log", functools.partial(_note, logged, batch.rows)):
                output = step(data, *args)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if weights and isinstance(loss, Tensor):
                self.on_loss(loss, data, batch.rows)
                precision.backward(loss if scaler is None else scaler.scale(loss), module, self.optimizers[0])
            share = module.terms if isinstance(module, PlainModule) else batch.rows
            return (on_host(output), batch.rows, logged), share

        taken = self._steps.take(turn, work, weights)
        find(self._package, "utilities.rank_zero_only").rank = self.global_rank
        self._total = sum(share for _, share in taken)
        self._log([logged for (_, _, logged), _ in taken])
        given = [(output, rows, share) for (output, rows, _), share in taken if output is not None]
        if not given:
            return None
        outputs, rows, shares = zip(*given, strict=True)
        return _joined(outputs, rows, shares, self.root_device)

    def _log(self, by_worker: Sequence[Logged]) -> None:
        """Log each name once, for the whole batch."""
        module = self.lightning_module
        for key in dict.fromkeys(key for logged in by_worker for key in logged):
            values, (options, *_) = parts = [
                *zip(*(each[key] for each in by_worker if key in each), strict=True)
            ]
            sizes = [each["batch_size"] for each in parts[1]]
            if values[0] is None:
                value = self._metric(module.get_submodule(options["metric_attribute"]), options["on_step"])
            else:
                stacked, how = torch.stack(values), options["reduce_fx"]
                how = getattr(how, "__name__", how).lower()
                value = _mean(values, sizes) if how in ("mean", "avg") else getattr(torch, how)(stacked)
                value = value.to(self.root_device)
            module.trainer._results.log(*key, value, **options | {"batch_size": sum(sizes)})

    def _metric(self, metric: Any, on_step: bool) -> Any:
        assert self._steps is not None
        i = next(i for i, each in enumerate(self._steps.carried.metrics) if each is metric)
        parts = [each.counted[i] for each in self._steps.left if i in each.counted]
        metric._forward_cache = (
            stateful_metrics.value_of(metric, parts).squeeze() if on_step and parts else None
        )
        return metric


def _unless_a_turn(own: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    return batch if isinstance(batch, Turn) else own(batch, *args, **kwargs)


def _note(logged: Logged, rows: int, _: Any, hook: str, name: str, value: Any, **options: Any) -> None:
    options = {key: each for key, each in options.items() if not key.startswith("sync_dist")}
    options["batch_size"] = options["batch_size"] or rows
    logged[hook, name] = on_host(value) if isinstance(value, Tensor) else None, options


def _mean(values: Sequence[Tensor], sizes: Sequence[float]) -> Tensor:
    total = sum(value.double() * size for value, size in zip(values, sizes, strict=True))
    return torch.as_tensor(total / (sum(sizes) or 1)).to(torch.promote_types(values[0].dtype, torch.float32))


def _joined(
    outputs: tuple[Any, ...], rows: Sequence[int], shares: Sequence[float], device: torch.device
) -> Any:
    """Return what one step on the whole batch would: means of fractions, sums of counts, and all the rows."""
    first = outputs[0]
    if isinstance(first, Mapping):
        joined = {}
        for key in dict.fromkeys(key for each in outputs for key in each):
            having = (
                (each[key], *rest) for each, *rest in zip(outputs, rows, shares, strict=True) if key in each
            )
            values, own_rows, own_shares = zip(*having, strict=True)
            joined[key] = _joined(values, own_rows, own_shares, device)
        return joined
    if isinstance(first, list) and [*map(len, outputs)] == [*rows] and not any(map(torch.is_tensor, first)):
        return [item for each in outputs for item in each]
    if isinstance(first, list | tuple):
        return getattr(first, "_make", type(first))(
            _joined(each, rows, shares, device) for each in zip(*outputs, strict=True)
        )
    if type(first) in (int, float):
        return sum(outputs) if type(first) is int else _mean([*map(torch.tensor, outputs)], shares).item()
    if not isinstance(first, Tensor):
        return first
    if first.ndim and [*map(len, outputs)] == [*rows]:
        return torch.cat(outputs).to(device) if len({each.shape[1:] for each in outputs}) == 1 else [*outputs]
    if len({each.shape for each in outputs}) > 1:
        return [*outputs]
    return (_mean(outputs, shares) if first.is_floating_point() else torch.stack(outputs).sum(0)).to(device)

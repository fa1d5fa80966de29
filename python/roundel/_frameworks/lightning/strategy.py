"""Data-parallel training for Lightning's `Trainer`, on Roundel's collectives."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._comm import collectives, state
from roundel._comm.compression import Compression, Compressor
from roundel._comm.objects import allgather_object, broadcast_object
from roundel._comm.ops import Average, Max, Min, Product, Sum
from roundel._frameworks.lightning import hooks, legacy, logged
from roundel._frameworks.lightning.environment import RoundelEnvironment
from roundel._frameworks.lightning.feeds import Feed, Rows, Share, feed_from, share_in, unpadded
from roundel._frameworks.lightning.gradients import Gradients
from roundel._frameworks.lightning.packages import Mixin, around, derive, find
from roundel._frameworks.lightning.rates import ScaledRates, View
from roundel._frameworks.torch import stateful_metrics
from roundel._frameworks.torch.per_rank import stored_buffers
from roundel.torch import broadcast_parameters
from roundel.torch._compiling import uncompiled

T = TypeVar("T")

BASE = "strategies.ParallelStrategy"
_OPS = {"mean": Average, "avg": Average, "sum": Sum, "min": Min, "max": Max, "product": Product}


class RoundelStrategy(Mixin):
    """Trains on the ranks that Roundel's launcher started, and calls `init` if need be.

    `scale_lr` multiplies the learning rates by the number of ranks. `compression` is how gradients travel.
    """

    strategy_name = "roundel"
    is_distributed = True

    def __init__(self, *, scale_lr: bool = False, compression: Compressor = Compression.none) -> None:
        if not state.is_initialized():
            state.init()
        environment = derive(self._package, RoundelEnvironment, "plugins.environments.ClusterEnvironment")
        super().__init__(cluster_environment=environment())
        find(self._package, "utilities.rank_zero_only").rank = self.global_rank
        _allow_compiled_modules(self._package)
        self._lr_scale = self.world_size if scale_lr else 1
        self._compression = compression
        self._rates: ScaledRates | None = None
        self._share = Share()
        self._own_output: Any = None  # what this rank's last training step returned
        self._pulled: list[Rows] = []  # by a step that takes the iterator, since its last backward pass
        self._hidden_hooks: dict[str, Any] = {}
        self._cleanup = contextlib.ExitStack()

    @property
    def root_device(self) -> torch.device:
        device: torch.device = self.parallel_devices[self.local_rank % len(self.parallel_devices)]
        return device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def connect(self, model: Any) -> None:
        super().connect(model)
        self._hidden_hooks = legacy.hide_refused_hooks(model)

    def setup_environment(self) -> None:
        legacy.reveal_hooks(self.lightning_module, self._hidden_hooks)
        if self._layer_sync is not None:
            raise ValueError(
                "sync_batchnorm is not supported: build the model with roundel.torch.SyncBatchNorm"
            )
        super().setup_environment()

    def setup(self, trainer: Any) -> None:
        for results in logged.make_global(trainer, self._package):
            self._cleanup.callback(results.end_batch)
        hooks.surround_callbacks(trainer, self._package)
        super().setup(trainer)
        stateful_metrics.gather_until_shutdown()
        self._gradients = Gradients(self, self._compression)
        self._share_state()
        if trainer.state.fn == "fit":
            self._surround_training(trainer)

    def teardown(self) -> None:
        legacy.reveal_hooks(self.lightning_module, self._hidden_hooks)  # if the trainer's checks failed
        self._cleanup.close()
        self._rates = None
        super().teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        if self.lightning_module.trainer.predicting:
            return dataloader
        self._cleanup.enter_context(unpadded(dataloader))
        return feed_from(dataloader, self._fetched)

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        """Each loop calls this once for each batch, before its other hooks."""
        module = self.lightning_module
        if (
            module is not None
            and module._current_fx_name == "batch_to_device"
            and not module.trainer.predicting
        ):
            loaders = module.trainer._active_loop._combined_loader
            feeds = (
                [loaders.flattened[dataloader_idx]] if loaders._mode == "sequential" else loaders.flattened
            )
            self._take_part(share_in([rows for feed in feeds for rows in feed.take_rows()]))
            module.trainer._results.begin_batch(self._share.rows)
        return self._to_device(batch, device, dataloader_idx)

    def _to_device(self, batch: Any, device: Any, index: int) -> Any:
        return super().batch_to_device(batch, device, index)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return legacy.end_step(self.lightning_module, "training", super().training_step(*args, **kwargs))

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return legacy.end_step(self.lightning_module, "validation", super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return legacy.end_step(self.lightning_module, "test", super().test_step(*args, **kwargs))

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._gradients.accumulating = self._gradients.accumulating, True
        try:
            yield
        finally:
            self._gradients.accumulating = before

    @uncompiled
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Any:
        """The gradients are averaged before `on_after_backward`, and so before any clipping."""
        precision, module = self.precision_plugin, self.lightning_module
        loss = precision.pre_backward(closure_loss, module)
        self._gradients.backward(loss, lambda: precision.backward(loss, module, optimizer, *args, **kwargs))
        self._pulled.clear()
        return precision.post_backward(loss, module)

    @uncompiled
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        def reducing_closure() -> Any:
            loss = self._with_rates(View.SHOWN, closure)
            self._gradients.finish()
            if self.world_size == 1:
                return loss
            if isinstance(optimizer, torch.optim.LBFGS):  # every rank's line search must take the same turns
                return self.reduce(torch.as_tensor(loss).detach() * self._share.weight)
            if loss is None and self.lightning_module.automatic_optimization and self._gradients.exist():
                return torch.zeros(())  # or a loss scaler would skip on this rank a step that the others take
            return loss

        return self._with_rates(
            View.USED, super().optimizer_step, optimizer, reducing_closure, model, **kwargs
        )

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        return self._with_rates(View.OWN, super().optimizer_state, optimizer)

    def on_train_start(self) -> None:
        self._agree_on_stopping()
        for held in vars(self.lightning_module).values():
            if self._rates and isinstance(held, torch.optim.lr_scheduler.LRScheduler):
                self._rates.shield(held)

    def on_validation_end(self) -> None:
        self._agree_on_stopping()
        self._share_state()

    def on_train_end(self) -> None:
        self._share_state()

    def barrier(self, name: str | None = None) -> None:
        if self.lightning_module is None or not self._was_interrupted():  # the others are elsewhere then
            collectives.barrier()

    @uncompiled
    def broadcast(self, obj: T, src: int = 0) -> T:
        return broadcast_object(obj, src)

    @uncompiled
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        _refuse_group(group)
        name = "sum" if reduce_op is None else str(getattr(reduce_op, "name", reduce_op)).lower()
        if name not in _OPS:
            raise ValueError(f"reduce_op must be one of {list(_OPS)}, not {reduce_op!r}")
        return collectives.allreduce(tensor, op=_OPS[name]) if isinstance(tensor, Tensor) else tensor

    @uncompiled
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        _refuse_group(group)
        part = (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        if part.requires_grad:  # Lightning sums the ranks' gradients, and Horovod's allgather averages them
            part.register_hook(lambda grad: grad * self.world_size)
        return collectives.allgather(part)

    def _surround_training(self, trainer: Any) -> None:
        """A tuner trains without the callbacks, so none of this can be left to them."""
        loop, enter = trainer.fit_loop.epoch_loop, self._cleanup.enter_context
        enter(around(loop, "run", self._run_epoch))
        for optimization in (loop.automatic_optimization, loop.manual_optimization):
            enter(around(optimization, "run", self._run_step))
        enter(around(loop.automatic_optimization, "_training_step", self._skippable_step))
        if getattr(trainer, "_val_check_time_interval", None) is not None:  # it goes by rank 0's clock
            enter(around(loop, "_should_check_val_fx", lambda due, *args: self.broadcast(due(*args))))
        if self._lr_scale != 1:
            self._rates = ScaledRates(lambda: self.optimizers, self._lr_scale)
            self._cleanup.callback(self._rates.close)
            showing = functools.partial(self._with_rates, View.SHOWN)
            enter(around(self.precision_plugin, "_after_closure", showing))

    def _run_epoch(self, run: Callable[..., None], *args: Any) -> None:
        self._share_state()
        run(*args)

    def _run_step(self, run: Callable[..., Any], *args: Any) -> Any:
        """Return the step's output with the loss over all ranks' rows, which callbacks may act on."""
        module = self.lightning_module
        for config in self.lr_scheduler_configs if self._rates else ():
            self._rates.shield(config.scheduler)  # type: ignore[union-attr]
        is_manual = not module.automatic_optimization and self.world_size > 1
        with self._gradients.catching_backward() if is_manual else contextlib.nullcontext():
            output = self._own_output = self._with_rates(View.SHOWN, run, *args)
        self._pulled.clear()
        loss, rows = output.get("loss"), self._share.rows
        is_number = isinstance(loss, Tensor) and loss.numel() == 1
        by_rank = module.trainer._logger_connector.settle(True, (loss.item(), rows) if is_number else None)
        parts = [part for part in by_rank if part and part[1]]
        if not (is_number and parts) or self.world_size == 1:
            return output
        mean = sum(value * count for value, count in parts) / sum(count for _, count in parts)
        return output | {"loss": torch.full_like(loss, mean)}

    def _skippable_step(self, _: Any, arguments: dict[str, Any]) -> Any:
        """Lightning's own refuses a step that returns None on several ranks, where DDP would hang."""
        trainer = self.lightning_module.trainer
        call = find(self._package, "trainer.call._call_strategy_hook")
        output = call(trainer, "training_step", *arguments.values())
        kind = trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls
        return kind.from_training_step_output(output, trainer.accumulate_grad_batches)

    def _with_rates(self, view: View, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        if self._rates is None:
            return call(*args, **kwargs)
        with self._rates.seen_as(view):
            return call(*args, **kwargs)

    def _fetched(self, feed: Feed) -> None:
        """A step that takes `dataloader_iter` fetches its own batches, any number, and moves them itself."""
        trainer = self.lightning_module.trainer
        if hasattr(getattr(trainer._active_loop, "_data_fetcher", None), "iterator_wrapper"):
            batch = feed.take_rows()
            self._pulled = self._pulled + batch if trainer.training else []
            self._take_part(share_in(self._pulled or batch))
            trainer._results.begin_batch(share_in(batch).rows)

    def _take_part(self, share: Share) -> None:
        self._share, self._gradients.weight = share, share.weight

    def _share_state(self) -> None:
        """Hooks run on every rank, and what they draw at random, such as a pruning mask, differs."""
        if self.world_size > 1:
            self._gradients.share_weights()
            broadcast_parameters(stored_buffers(self.lightning_module), root_rank=0)

    def _was_interrupted(self) -> bool:
        trainer = self.lightning_module._trainer
        return trainer is not None and bool(trainer.interrupted)

    def _agree_on_stopping(self) -> None:
        trainer = self.lightning_module.trainer
        trainer.should_stop = any(allgather_object(bool(trainer.should_stop), "lightning.stop"))


def publish(package: str, module: str) -> Any:
    """Return the package's strategy as a member of `module`, and let `strategy="roundel"` mean it."""
    strategy = derive(package, RoundelStrategy, BASE)
    strategy.__module__ = module
    registry = find(package, "strategies.StrategyRegistry")
    registry.register(strategy.strategy_name, strategy, description="Roundel's collectives", override=True)
    return strategy


@functools.cache
def _allow_compiled_modules(package: str) -> None:
    """Lightning lists the strategies that take one by class, and all others are refused."""
    trainer, name = find(package, "trainer.trainer"), "_verify_strategy_supports_compile"

    def verify(own: Callable[[Any, Any], None], module: Any, strategy: Any) -> None:
        if not isinstance(strategy, RoundelStrategy):
            own(module, strategy)

    setattr(trainer, name, functools.partial(verify, getattr(trainer, name)))


def _refuse_group(group: Any) -> None:
    if group is not None:
        raise ValueError("RoundelStrategy takes no group; use roundel.torch's collectives with a process set")

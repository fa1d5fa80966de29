"""Data-parallel training for Lightning's `Trainer`, on Roundel's collectives."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._estimator import stateful_metrics
from roundel._estimator.lightning import hooks, legacy, logged
from roundel._estimator.lightning.environment import RoundelEnvironment
from roundel._estimator.lightning.feeds import Share, feed_from
from roundel._estimator.lightning.packages import Mixin, derive, find
from roundel._estimator.lightning.rates import ScaledRates
from roundel._runtime import collectives, state
from roundel._runtime.calls import Call, Kind
from roundel._runtime.compression import Compression, Compressor
from roundel._runtime.objects import allgather_object, broadcast_object
from roundel._runtime.ops import Average, Max, Min, Product, Sum
from roundel._runtime.process_sets import global_process_set
from roundel.torch import broadcast_parameters
from roundel.torch._reducer import Reducer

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
        self._lr_scale = self.world_size if scale_lr else 1
        self._compression = compression
        self._rates: ScaledRates | None = None
        self._share = Share()
        self._accumulating = False
        self._reduced = False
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
        logged.make_global(trainer, self._package)
        hooks.surround_callbacks(trainer, self._package)
        super().setup(trainer)
        module = self.lightning_module
        stateful_metrics.gather_until_shutdown()
        weights = module.state_dict().items()
        broadcast_parameters({name: each for name, each in weights if isinstance(each, Tensor)}, root_rank=0)
        call = Call(Kind.ALLREDUCE, (), "lightning.gradients", global_process_set, in_place=True, op=Average)
        self._reducer = Reducer(call, self._compression, sparse_as_dense=False)

    def teardown(self) -> None:
        legacy.reveal_hooks(self.lightning_module, self._hidden_hooks)  # if the trainer's checks failed
        self._cleanup.close()
        self._rates = None
        super().teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        return dataloader if self.lightning_module.trainer.predicting else feed_from(dataloader)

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
            self._share = max(feed.take_share() for feed in feeds)
            module.trainer._results.begin_batch(self._share.rows, module)
        return super().batch_to_device(batch, device, dataloader_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return legacy.end_step(self.lightning_module, "training", super().training_step(*args, **kwargs))

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return legacy.end_step(self.lightning_module, "validation", super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return legacy.end_step(self.lightning_module, "test", super().test_step(*args, **kwargs))

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Any:
        """The gradients are averaged before `on_after_backward`, and so before any clipping."""
        precision, module, weight = self.precision_plugin, self.lightning_module, self._share.weight
        loss = precision.pre_backward(closure_loss, module)
        with loss.register_hook(lambda grad: grad * weight) if weight != 1 else contextlib.nullcontext():
            precision.backward(loss, module, optimizer, *args, **kwargs)
        self._reduced = False
        if not self._accumulating:
            self._reduce_gradients()
        return precision.post_backward(loss, module)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        def reducing_closure() -> Any:
            loss = closure()
            if not self._reduced:  # the module may have called the loss's own backward
                self._reduce_gradients()
            self._reduced = False
            if isinstance(optimizer, torch.optim.LBFGS):  # every rank's line search must take the same turns
                return self.reduce(torch.as_tensor(loss).detach() * self._share.weight)
            return loss

        return super().optimizer_step(optimizer, reducing_closure, model, **kwargs)

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        with self._rates.unscaled() if self._rates else contextlib.nullcontext():
            return super().optimizer_state(optimizer)

    def on_train_start(self) -> None:
        self._agree_on_stopping()

    def on_validation_end(self) -> None:
        self._agree_on_stopping()

    def barrier(self, name: str | None = None) -> None:
        collectives.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return broadcast_object(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        _refuse_group(group)
        name = "sum" if reduce_op is None else str(getattr(reduce_op, "name", reduce_op)).lower()
        if name not in _OPS:
            raise ValueError(f"reduce_op must be one of {list(_OPS)}, not {reduce_op!r}")
        return collectives.allreduce(tensor, op=_OPS[name]) if isinstance(tensor, Tensor) else tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        _refuse_group(group)
        part = (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        if part.requires_grad:  # Lightning sums the ranks' gradients, and Horovod's allgather averages them
            part.register_hook(lambda grad: grad * self.world_size)
        return collectives.allgather(part)

    def _scale_rates(self) -> None:
        if self._lr_scale != 1:
            schedulers = [config.scheduler for config in self.lr_scheduler_configs]
            self._rates = ScaledRates(self.optimizers, schedulers, self._lr_scale)
            self._cleanup.callback(self._rates.close)

    def _reduce_gradients(self) -> None:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        trained = {id(each): each for group in groups for each in group["params"] if each.requires_grad}
        if trained and self.world_size > 1:
            self._reducer.reduce(list(trained.values()))
        self._reduced = True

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


def _refuse_group(group: Any) -> None:
    if group is not None:
        raise ValueError("RoundelStrategy takes no group; use roundel.torch's collectives with a process set")

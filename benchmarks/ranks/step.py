"""A training step: alone, under a library's `DistributedOptimizer`, and under DDP."""

import importlib
import inspect

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ranks.job import TimedJob
from ranks.libraries import start_torch_distributed
from ranks.workloads import WORKLOADS, Workload

# With none of these does DDP send buffers, which `DistributedOptimizer` does not either.
_TAKES = inspect.signature(DistributedDataParallel).parameters
_PLAIN = {"forward_sync_buffers" if "forward_sync_buffers" in _TAKES else "broadcast_buffers": False}
_STATIC = _PLAIN | {"gradient_as_bucket_view": True, "static_graph": True}
_BATCHED = _STATIC | ({"batched_grad_copy": True} if "batched_grad_copy" in _TAKES else {})
DDP_SETTINGS = {"DDP": _PLAIN, "static DDP": _STATIC, "batched DDP": _BATCHED, "ZeRO": _STATIC}
OPTIMIZER_SETTINGS = {"optimizer": {}, "sharded": {"sharded": True}, "one bucket": {"groups": 1}}


class Trainer:
    def __init__(self, workload: Workload, rank: int, device: str) -> None:
        torch.manual_seed(0)
        self.model = workload.model().to(device)
        self.optimizer = workload.optimizer(self.model.parameters())
        self.rank = rank
        torch.manual_seed(rank + 1)
        rows = workload.batch_shape[0]
        self.inputs = torch.randn(workload.batch_shape, device=device)
        if workload.vocabulary:
            self.inputs = torch.randint(workload.vocabulary, workload.batch_shape, device=device)
        self.labels = (
            torch.randint(workload.categories, (rows,)) if workload.categories else torch.randn(rows, 1)
        ).to(device)
        self.loss = nn.functional.cross_entropy if workload.categories else nn.functional.mse_loss

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        self.loss(self.model(self.inputs), self.labels).backward()
        self.optimizer.step()

    def first_gradients(self) -> torch.Tensor:
        torch.manual_seed(self.rank)  # for dropout
        self()
        return torch.cat([param.grad.to_dense().flatten() for param in self.model.parameters()])


def _zero(like: torch.optim.Optimizer, model: nn.Module) -> torch.optim.Optimizer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    settings = {name: like.defaults[name] for name in ("lr", "fused")}
    return ZeroRedundancyOptimizer(model.parameters(), type(like), parameters_as_bucket_view=True, **settings)


class Job(TimedJob):
    def make(self, model: str, work: str) -> Trainer:
        """`work` is "floor", or a setting of `DistributedOptimizer` or of DDP."""
        trainer = Trainer(WORKLOADS[model], self.group.rank, self.device)
        if work in OPTIMIZER_SETTINGS:
            hvd = importlib.import_module(f"{self.group.library}.torch")
            named = trainer.model.named_parameters(prefix=model)
            trainer.optimizer = hvd.DistributedOptimizer(trainer.optimizer, named, **OPTIMIZER_SETTINGS[work])
        elif work != "floor":
            start_torch_distributed(self.group.library)
            trainer.model = DistributedDataParallel(trainer.model, **DDP_SETTINGS[work])
            if work == "ZeRO":
                trainer.optimizer = _zero(trainer.optimizer, trainer.model)
        return trainer

    def prepare(self, model: str, works: list[str]) -> None:
        for work in works:
            trainer = self.works[work] = self.make(model, work)
            trainer()
            trainer()  # in which DDP rebuilds its buckets

    def check(self, model: str, works: list[str]) -> None:
        """Call it after timing: freeing its large tensors makes glibc keep memory, as a loop would not."""
        self.works.clear()
        workload = WORKLOADS[model]
        torch.backends.cudnn.deterministic = True  # so that the gradients repeat
        by_rank = [Trainer(workload, rank, self.device).first_gradients() for rank in range(self.group.size)]
        average = torch.stack(by_rank).mean(0)
        for work in works:
            trainer = self.make(model, work)
            expected = by_rank[self.group.rank] if work == "floor" else average
            message = f"{work} on {self.group.library} gave wrong gradients"
            torch.testing.assert_close(trainer.first_gradients(), expected, msg=message)
            if work in ("sharded", "ZeRO"):
                trainer()
                self._check_update(workload, trainer)

    def _check_update(self, workload: Workload, trainer: Trainer) -> None:
        """Its two steps must give the weights that plain torch does with the ranks' mean gradient."""
        plain, *others = (Trainer(workload, rank, self.device) for rank in range(self.group.size))
        for _ in range(2):
            plain.optimizer.zero_grad()
            for each in (plain, *others):
                (each.loss(plain.model(each.inputs), each.labels) / self.group.size).backward()
            plain.optimizer.step()
        torch.testing.assert_close(
            [*trainer.model.parameters()], [*plain.model.parameters()], atol=1e-7, rtol=0
        )

"""Time a training step on two ranks, beside DDP and the floor: the same work with no communication."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import roundel.torch as hvd
from contest import micros, on_ranks, print_table, race


def taxi() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([21, 256, 128, 64, 16]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.BatchNorm1d(outputs)]
    return nn.Sequential(*layers, nn.Linear(16, 1))


def mnist() -> nn.Module:
    first = [nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()]
    second = [nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, 10)]
    return nn.Sequential(*first, *second, *head)


def wide() -> nn.Module:
    return nn.Sequential(
        nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 1)
    )


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    categories: int = 0


SGD = functools.partial(torch.optim.SGD, lr=1e-4)
WORKLOADS = {
    "linear": Workload(lambda: nn.Linear(24, 1), (5, 24), SGD),
    "taxi": Workload(taxi, (64, 21), functools.partial(torch.optim.Adam, lr=1e-5, fused=True)),
    "mnist": Workload(mnist, (64, 1, 28, 28), functools.partial(SGD, momentum=0.5), categories=10),
    "wide": Workload(wide, (64, 1024), SGD),
}
# DDP is shown at the best of these. With none does it send buffers, which Roundel does not either.
DDP_SETTINGS = [
    {"forward_sync_buffers": False},
    {"forward_sync_buffers": False, "gradient_as_bucket_view": True, "static_graph": True},
    {
        "forward_sync_buffers": False,
        "gradient_as_bucket_view": True,
        "static_graph": True,
        "batched_grad_copy": True,
    },
]


class Trainer:
    def __init__(self, workload: Workload, distribute: bool = False, **ddp: object) -> None:
        torch.manual_seed(0)
        model = workload.model()
        self.model = DistributedDataParallel(model, **ddp) if ddp else model
        self.optimizer = workload.optimizer(model.parameters())
        if distribute:
            self.optimizer = hvd.DistributedOptimizer(self.optimizer, model.named_parameters())
        torch.manual_seed(hvd.rank() + 1)
        rows = workload.batch_shape[0]
        self.inputs = torch.randn(workload.batch_shape)
        self.labels = (
            torch.randint(workload.categories, (rows,)) if workload.categories else torch.randn(rows, 1)
        )
        self.loss = nn.functional.cross_entropy if workload.categories else nn.functional.mse_loss

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        self.loss(self.model(self.inputs), self.labels).backward()
        self.optimizer.step()

    def first_gradients(self) -> torch.Tensor:
        torch.manual_seed(hvd.rank())  # for dropout
        self()
        return torch.cat([param.grad.flatten() for param in self.model.parameters()])


def measure(workload: Workload, groups: dict[str, dist.ProcessGroup], turns: int) -> dict[str, float]:
    trainers = {"floor": Trainer(workload), "Roundel": Trainer(workload, distribute=True)}
    for (backend, group), (number, settings) in itertools.product(groups.items(), enumerate(DDP_SETTINGS)):
        trainers[f"{backend} {number}"] = Trainer(workload, process_group=group, **settings)
    gradients = {name: trainer.first_gradients() for name, trainer in trainers.items()}
    expected = hvd.allgather(gradients.pop("floor")[None]).mean(0)
    for name, found in gradients.items():
        torch.testing.assert_close(found, expected, msg=f"{name} gave wrong gradients")
    times = race(trainers, turns, turn_seconds=0.1)
    return times | {
        backend: min(times[f"{backend} {i}"] for i in range(len(DDP_SETTINGS))) for backend in groups
    }


def measure_all(names: list[str], turns: int) -> dict[str, dict[str, float]]:
    groups = {backend: dist.new_group(backend=backend) for backend in ("gloo", "roundel")}
    return {name: measure(WORKLOADS[name], groups, turns) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=21)
    options = parser.parse_args()
    print_table(
        [
            "Model",
            "Floor, µs",
            "`DistributedOptimizer`, µs",
            "Of the floor",
            "DDP on Gloo, µs",
            "Speed-up",
            'DDP on `"roundel"`, µs',
            "Speed-up",
        ],
        (
            [
                name,
                micros(times["floor"]),
                micros(times["Roundel"]),
                f"{times['Roundel'] / times['floor']:.2f}x",
                micros(times["gloo"]),
                f"{times['gloo'] / times['Roundel']:.2f}x",
                micros(times["roundel"]),
                f"{times['gloo'] / times['roundel']:.2f}x",
            ]
            for name, times in on_ranks(measure_all, options.workloads, options.turns).items()
        ),
    )


if __name__ == "__main__":
    main()

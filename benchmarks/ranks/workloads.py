"""The models that the benchmarks train."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import torch
from torch import nn

FEATURES = [f"f{i}" for i in range(21)]
LABEL = "fare"
BATCH, RATE = 64, 0.001
VOCABULARY = 1_000_000


def taxi() -> nn.Module:
    layers: list[nn.Module] = []
    widths = [len(FEATURES), 256, 128, 64, 16]
    for inputs, outputs in zip(widths, widths[1:]):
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


def sparse() -> nn.Module:
    return nn.Sequential(nn.Embedding(VOCABULARY, 16, sparse=True), nn.Flatten(), nn.Linear(8 * 16, 1))


def adam(parameters: Iterable[nn.Parameter], lr: float) -> torch.optim.Optimizer:
    """The quickest that this torch has on a CPU."""
    return torch.optim.Adam(parameters, lr, **{"fused" if torch.__version__ >= "2.4" else "foreach": True})


class TaxiOfColumns(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = taxi()

    def forward(self, *columns: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat(columns, dim=1))


def taxi_arguments(epochs: int) -> dict[str, object]:
    """What both Roundel's `TorchEstimator` and Horovod's are given."""
    model = TaxiOfColumns()
    return {
        "model": model,
        "optimizer": adam(model.parameters(), RATE),
        "loss": nn.functional.mse_loss,
        "feature_cols": FEATURES,
        "input_shapes": [[-1, 1]] * len(FEATURES),
        "label_cols": [LABEL],
        "batch_size": BATCH,
        "epochs": epochs,
        "verbose": 0,
    }


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    categories: int = 0
    vocabulary: int = 0  # if the inputs are codes


_SGD = functools.partial(torch.optim.SGD, lr=1e-4)
WORKLOADS = {
    "linear": Workload(lambda: nn.Linear(24, 1), (5, 24), _SGD),
    "taxi": Workload(taxi, (BATCH, len(FEATURES)), functools.partial(adam, lr=1e-5)),
    "mnist": Workload(mnist, (BATCH, 1, 28, 28), functools.partial(_SGD, momentum=0.5), categories=10),
    "wide": Workload(wide, (BATCH, 1024), _SGD),
    "wide, Adam": Workload(wide, (BATCH, 1024), functools.partial(torch.optim.Adam, lr=1e-5)),
    "wide, fused Adam": Workload(wide, (BATCH, 1024), functools.partial(adam, lr=1e-5)),
    "sparse": Workload(sparse, (BATCH, 8), _SGD, vocabulary=VOCABULARY),
}

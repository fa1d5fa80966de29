"""The fitted torch model."""

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from roundel._fit.parameters.fields import parameter, with_accessors
from roundel._fit.prediction.model import Model
from roundel._frameworks.torch import pickling, saving
from roundel._frameworks.torch.modules import check_module, evaluating
from roundel._frameworks.torch.objective import outputs_of


@with_accessors
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class TorchModel(Model):
    """A trained `torch.nn.Module` that adds its predictions to frames. `TorchEstimator.fit` returns one.

    Each keyword is an attribute too, and has Horovod's getter and setter, such as `getHistory`.
    """

    __module__ = "roundel"
    _saved_as = "TorchModel"
    _freeze, _thaw = staticmethod(saving.freeze), staticmethod(saving.thaw)

    model: nn.Module | None = parameter("the trained module")
    optimizer: Optimizer | None = parameter("the optimizer, as the last epoch left it")
    loss: Any = parameter("the loss that the module was trained with")
    loss_constructors: Any = parameter("the functions that made that loss")

    def _make_network(self, outputs: int) -> "TorchNetwork":
        return TorchNetwork(check_module(self.model), outputs)


@dataclasses.dataclass
class TorchNetwork:
    model: nn.Module
    outputs: int

    @torch.no_grad()
    def __call__(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        # This may be the caller's own module, so its modes are put back.
        with evaluating(self.model):
            result = self.model(*map(torch.from_numpy, inputs))
        return [output.detach().double().numpy() for output in outputs_of(result, self.outputs)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (pickling.dumps(vars(self)),)


def _unpickle(pickled: bytes) -> TorchNetwork:
    network = TorchNetwork(**pickle.loads(pickled))
    network.model.eval()
    return network

"""The fitted Lightning model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from roundel._data.schema import find
from roundel._fit.parameters.fields import parameter, with_accessors
from roundel._fit.prediction.predictor import VECTOR, Network, describe_outputs
from roundel._fit.tensors import TensorSpec
from roundel._frameworks.lightning.packages import package_of
from roundel._frameworks.lightning.plain import Caller
from roundel._frameworks.torch.model import TorchModel, TorchNetwork
from roundel._frameworks.torch.modules import check_module
from roundel._frameworks.torch.objective import outputs_of


@with_accessors
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class LightningModel(TorchModel):
    """A trained module that adds its predictions to frames. `LightningEstimator.fit` returns one.

    Each keyword is an attribute too, and has Horovod's getter and setter, such as `getHistory`.
    """

    __module__ = "roundel"
    _saved_as = "LightningModel"

    history: Any = parameter("the last value of everything that was logged, by name")
    epoch_history: Any = parameter("the loss and the logged values of each epoch")

    def get_prediction_fn(self) -> Callable[[Any, Any], Any]:
        """Return `fn(model, row)`. If a subclass returns its own, `transform` calls it for each row."""
        return _PredictRow(self._features())

    def _epoch_history(self) -> Any:
        return self.epoch_history

    def _make_network(self, outputs: int) -> TorchNetwork:
        model, function, features = check_module(self.model), self.get_prediction_fn(), self._features()
        if isinstance(function, _PredictRow):
            return TorchNetwork(_callable(model, features), outputs)
        return TorchNetwork(_RowByRow(model, function, [spec.column for spec in features], outputs), outputs)

    def _describe_outputs(
        self, network: Network, features: Sequence[TensorSpec], schema: pa.Schema
    ) -> list[dict[str, Any]]:
        fitted = super()._describe_outputs(network, features, schema)
        if isinstance(self.get_prediction_fn(), _PredictRow):
            return fitted
        found = describe_outputs(schema, self.label_columns or (), self._output_sizes(network, features))
        pairs = zip(fitted, found, strict=True)
        return [old if old["size"] == new["size"] and old["type"] != VECTOR else new for old, new in pairs]

    def _learn_forward(self, schema: pa.Schema, choices: Sequence[Sequence[str]]) -> None:
        """Settle on the first of these lists of dtypes that `forward` takes, and note what it returns.

        Only the module's steps know how a batch reaches `forward`, and a module may train without one.
        """
        labels = self.label_columns or ()
        for dtypes in choices:
            self.input_dtypes = list(dtypes)
            try:
                sizes = self._output_sizes(self._make_network(len(labels)), self._features())
            except Exception:  # if no choice works, `transform` raises the first one's error
                continue
            self._metadata = (self._metadata or {}) | {"outputs": describe_outputs(schema, labels, sizes)}
            return
        self.input_dtypes = list(choices[0])


def dtype_choices(schema: pa.Schema, columns: Sequence[str], transformed: bool) -> list[list[str]]:
    """Return the columns' own dtypes, as a batch has them, and then those that a step may cast them to."""
    own = [np.result_type(*(leaf.dtype for leaf in find(column, schema))).name for column in columns]
    narrowed = ["float32" if dtype.startswith("float") else dtype for dtype in own]
    indices = ["float32" if dtype.startswith("float") else "int64" for dtype in own]
    choices = [own, narrowed, indices, ["float32"] * len(own)]
    return choices[::-1] if transformed else choices  # what a transformation makes is not in the schema


def _callable(model: nn.Module, features: Sequence[TensorSpec]) -> nn.Module:
    return model if package_of(model) else Caller(model, [spec.column for spec in features])


@dataclasses.dataclass
class _PredictRow:
    """What `transform` does by default, for a single row."""

    features: Sequence[TensorSpec]

    @torch.no_grad()
    def __call__(self, model: nn.Module, row: Any) -> Any:
        arrays = [np.array(row[spec.column], spec.dtype).reshape(spec.shape or -1) for spec in self.features]
        return _callable(model, self.features)(*map(torch.from_numpy, arrays))


class _Row(dict[str, Any]):
    """Like Spark's, it has its columns as attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the row has only the feature columns {list(self)}, not {name!r}")
        return self[name]


class _RowByRow(nn.Module):
    def __init__(self, module: nn.Module, function: Any, columns: Sequence[str], outputs: int) -> None:
        super().__init__()
        self.module = module
        self._function, self._columns, self._outputs = function, columns, outputs

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        rows = zip(*(tensor.numpy() for tensor in inputs), strict=True)
        results = [self._function(self.module, _Row(zip(self._columns, row, strict=True))) for row in rows]
        by_output = zip(*(outputs_of(result, self._outputs) for result in results), strict=True)
        return [torch.stack(list(values)) for values in by_output]

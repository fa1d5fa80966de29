"""The fitted Lightning model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from roundel._data.schema import find
from roundel._fit.evaluation import Judge
from roundel._fit.parameters.fields import parameter, with_accessors
from roundel._fit.plan import Plan
from roundel._fit.prediction.examples import ROWS
from roundel._fit.prediction.model import output_sizes
from roundel._fit.prediction.outputs import VECTOR, describe_outputs
from roundel._fit.preprocess import Preprocess
from roundel._fit.tensors import TensorSpec
from roundel._frameworks.lightning.packages import find as find_in
from roundel._frameworks.lightning.packages import package_of, uncompiled
from roundel._frameworks.lightning.plan import ColumnPlan
from roundel._frameworks.lightning.validation import LightningJudge
from roundel._frameworks.torch import pickling
from roundel._frameworks.torch.calling import Call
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
        model, function = check_module(self.model), self.get_prediction_fn()
        if isinstance(function, _PredictRow):
            return TorchNetwork(model, self._call(prefers_names=not package_of(model)), outputs)
        features, has_functions = self._features(), bool(Preprocess.of(self.preprocess).rest)
        by_row = _RowByRow(model, function, [spec.name for spec in features], outputs)
        return TorchNetwork(by_row, Call(by_row, features, has_functions), outputs)

    def _make_judge(self, plan: Plan, prefers_names: bool = True) -> tuple[Plan, Judge]:
        model, metadata = check_module(self.model), self._metadata or {}
        if not (package := package_of(model)):
            return super()._make_judge(plan, prefers_names)
        if not find_in(package, "utilities.model_helpers.is_overridden")(
            "validation_step", uncompiled(model)
        ):
            raise ValueError("evaluate calls the module's validation_step, and it has none")
        cast = metadata.get("cast") or [False] * len(plan.features)  # input_dtypes is what `forward` takes
        features = [
            dataclasses.replace(s, is_typed=flag) for s, flag in zip(plan.features, cast, strict=True)
        ]
        plan = dataclasses.replace(plan, features=features)
        plan = ColumnPlan(**vars(plan), removed_fields=metadata.get("removed_fields", ()))
        return plan, LightningJudge(pickling.Shipment({"model": model}), metadata.get("precision"))

    def _describe_outputs(
        self, try_sizes: Callable[[], list[int]], schema: pa.Schema
    ) -> list[dict[str, Any]]:
        fitted = super()._describe_outputs(try_sizes, schema)
        if isinstance(self.get_prediction_fn(), _PredictRow):
            return fitted
        pairs = zip(fitted, describe_outputs(schema, self.label_columns or (), try_sizes()), strict=True)
        return [old if old["size"] == new["size"] and old["type"] != VECTOR else new for old, new in pairs]

    def _learn_forward(self, schema: pa.Schema, choices: Sequence[Sequence[str]]) -> None:
        """Settle on the first of these lists of dtypes that `forward` takes, and note what it returns.

        Only the module's steps know how a batch reaches `forward`, and a module may train without one.
        """
        labels = self.label_columns or ()
        for dtypes in choices:
            self.input_dtypes = list(dtypes)
            try:
                sizes = output_sizes(self._make_network(len(labels)), self._blank_inputs() or {}, ROWS)
            except Exception:  # if no choice works, `transform` raises the first one's error
                continue
            self._metadata = (self._metadata or {}) | {"outputs": describe_outputs(schema, labels, sizes)}
            return
        self.input_dtypes = list(choices[0])


def dtype_choices(schema: pa.Schema, specs: Sequence[TensorSpec], transformed: bool) -> list[list[str]]:
    """Return the dtypes that a batch has, and then those that a step may cast the columns' own to."""
    own = [
        spec.dtype or np.result_type(*(leaf.dtype for leaf in find(spec.column, schema))).name
        for spec in specs
    ]
    narrowed = ["float32" if dtype.startswith("float") else dtype for dtype in own]
    indices = ["float32" if dtype.startswith("float") else "int64" for dtype in own]
    choices = [own, narrowed, indices, ["float32"] * len(own)]
    choices = [[spec.dtype or dtype for spec, dtype in zip(specs, each, strict=True)] for each in choices]
    choices = choices[::-1] if transformed else choices  # what a transformation makes is not in the schema
    return [
        *choices,
        ["float64" if dtype.startswith("float") else dtype for dtype in own],
    ]  # for double precision


@dataclasses.dataclass
class _PredictRow:
    """What `transform` does by default, for a single row."""

    features: Sequence[TensorSpec]

    @torch.no_grad()
    def __call__(self, model: nn.Module, row: Any) -> Any:
        arrays = {spec.key: np.array(row[spec.name], spec.dtype)[None] for spec in self.features}
        inputs = {
            s.key: torch.from_numpy(arrays[s.key].reshape(s.shape or arrays[s.key].shape))
            for s in self.features
        }
        args, keywords = Call(model, self.features, False, prefers_names=not package_of(model)).bind(inputs)
        return model(*args, **keywords)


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

    def forward(self, *inputs: Tensor, **named: Tensor) -> list[Tensor]:
        named = named or dict(zip(self._columns, inputs, strict=True))
        rows = zip(*(tensor.cpu().numpy() for tensor in named.values()), strict=True)
        results = [self._function(self.module, _Row(zip(named, row, strict=True))) for row in rows]
        by_output = zip(*(outputs_of(result, self._outputs) for result in results), strict=True)
        return [torch.stack(list(values)) for values in by_output]

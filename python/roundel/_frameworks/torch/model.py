"""The fitted torch model."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from roundel._fit.evaluation import Judge
from roundel._fit.parameters import checks
from roundel._fit.parameters.fields import parameter, with_accessors
from roundel._fit.plan import Plan
from roundel._fit.prediction.model import Model
from roundel._fit.prediction.predictor import Inputs
from roundel._fit.preprocess import Preprocess
from roundel._fit.tensors import LABELS, LENGTHS
from roundel._frameworks.torch import pickling, saving
from roundel._frameworks.torch.calling import Call, parameters_of
from roundel._frameworks.torch.modules import check_module, evaluating, move
from roundel._frameworks.torch.objective import is_models_own, make_objective, outputs_of, plan_for
from roundel._frameworks.torch.validation import TorchJudge
from roundel._job.resources import ASSIGNED, gpu_index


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
    optimizer: Any = parameter("the optimizer or the list of them, as the last epoch left it")
    loss: Any = parameter("the loss that the module was trained with")
    loss_constructors: Any = parameter("the functions that made that loss")
    loss_weights: Any = parameter("for evaluate: each loss's weight")
    metrics: Any = parameter("for evaluate: the metrics, given as to the estimator")

    def _labels(self) -> list[str]:
        return [] if is_models_own(self.loss) and self.label_columns is None else super()._labels()

    def _predicted(self) -> list[str]:
        return self._labels() or [LABELS]

    def _not_inputs(self) -> list[str]:
        return [*super()._not_inputs(), *([LABELS] if is_models_own(self.loss) else [])]

    def _call(self, prefers_names: bool = False) -> Call:
        has_functions = bool(Preprocess.of(self.preprocess).rest)
        return Call(check_module(self.model), self._features(), has_functions, prefers_names)

    def _make_network(self, outputs: int) -> "TorchNetwork":
        model: Any = self.model
        generates = (
            getattr(getattr(model, "config", None), "is_encoder_decoder", False) and model.can_generate()
        )
        if generates and "decoder_input_ids" not in (self._blank_inputs() or ["decoder_input_ids"]):
            raise ValueError("an encoder-decoder has no logits without its target: use getModel().generate")
        return TorchNetwork(check_module(self.model), self._call(), outputs, is_models_own(self.loss))

    def _make_judge(self, plan: Plan, prefers_names: bool = False) -> tuple[Plan, Judge]:
        plan = plan_for(plan, self.loss)
        objects = {"model": check_module(self.model), "objective": make_objective(plan, self, prefers_names)}
        return plan, TorchJudge(pickling.Shipment(objects, {"loss": self.loss, "metrics": self.metrics}))

    def _libraries(self) -> list[str]:
        return [__name__]

    def _count_gpus(self) -> int:
        return torch.cuda.device_count()

    def _free_lengths(self, given_shapes: Any) -> None:
        """Lists that were all as long in the fit need not be later, if the model takes their lengths."""
        features, names = self._features(), parameters_of(check_module(self.model))[0]
        given = checks.some_of("input_shapes", given_shapes, [spec.name for spec in features])
        for i, spec in enumerate(features):
            if spec.name + LENGTHS in names and given[i] is None:
                self.input_shapes[i] = None


@dataclasses.dataclass
class TorchNetwork:
    model: nn.Module
    call: Call
    count: int  # of the outputs
    has_own_loss: bool = False
    device: str = "cpu"

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Any:
        tensors = {
            key: _as_tensor(v) for key, v in inputs.items() if not (self.has_own_loss and key == LABELS)
        }
        args, keywords = self.call.bind(tensors).to(self.device)
        # This may be the caller's own module, so its modes are put back.
        with evaluating(self.model):
            return self.model(*args, **keywords)

    def outputs(self, result: Any, inputs: Inputs) -> list[NDArray[Any]]:
        """The logits of a sequence's padding would make a row's result depend on its neighbours."""
        arrays = [output.detach().cpu().double().numpy() for output in outputs_of(result, self.count)]
        mask = np.asarray(inputs.get("attention_mask", ()))
        if isinstance(result, Mapping) and arrays[0].ndim == 3 and arrays[0].shape[:2] == mask.shape:
            return [np.ma.masked_array(arrays[0], np.broadcast_to(mask[..., None] == 0, arrays[0].shape))]
        return arrays

    def on_gpu(self, address: str) -> "TorchNetwork":
        if not torch.cuda.is_available():
            return self
        index = gpu_index(torch.cuda.device_count(), 0, {**os.environ, ASSIGNED: address})
        copied = _unpickle(pickling.dumps(vars(self) | {"device": f"cuda:{index}"}))
        move(copied.model, torch.device(copied.device))
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (pickling.dumps(vars(self)),)


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return (
        value.tolist() if value.dtype.kind in "OUS" else torch.from_numpy(np.require(value, None, ["C", "W"]))
    )


def _unpickle(pickled: bytes) -> TorchNetwork:
    network = TorchNetwork(**pickling.loads(pickled))
    network.model.eval()
    return network

"""An epoch's loss and metrics, over the rows of all ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from roundel._comm.objects import allgather_object
from roundel._frameworks.keras import arrays
from roundel._frameworks.keras.backends import backend
from roundel._job.failure import InputError


class Figures:
    """Keras's metrics keep sums in variables, so adding those over the ranks gives exact results.

    What a model's own step returns without keeping it in a metric is averaged by rows.
    """

    def __init__(self, model: Any, step: str) -> None:
        model.reset_metrics()
        self.rows, self.step = 0, step
        self.so_far: Mapping[str, Any] | None = None  # the state, while virtual workers use the variables
        self._model = model
        self._has_own_step = getattr(getattr(model, step), "__func__", None) is not getattr(keras.Model, step)
        self._sums: dict[str, Any] = {}

    def add(self, logs: Mapping[str, Any], rows: int) -> float:
        """Take a step's logs. Return its loss, which is usually the mean over this epoch so far."""
        self.rows += rows
        if self._has_own_step:
            for name, value in _flat(logs).items():
                self._sums[name] = self._sums.get(name, 0.0) + _number(value) * rows
        loss = logs.get("loss", 0.0)
        return float(loss.detach() if hasattr(loss, "detach") else loss)

    def state(self) -> dict[str, Any]:
        variables = arrays.values_of(self._model.metrics_variables)
        return {"rows": self.rows, "sums": dict(self._sums), "variables": variables}

    def load(self, state: Mapping[str, Any]) -> None:
        """Go back to `state`, or to the start if it has other metrics: Keras makes them at the first step."""
        if arrays.shapes_match(self._model.metrics_variables, state["variables"]):
            arrays.assign(self._model.metrics_variables, state["variables"])
            self.rows, self._sums = state["rows"], dict(state["sums"])
        else:
            self._model.reset_metrics()

    def over_all_ranks(self) -> dict[str, Any]:
        """Return the logs, the same on every rank. The metrics are left with the global state. Collective."""
        return self._merge(
            [state for state in allgather_object(self.state(), "keras.metrics") if state["rows"]]
        )

    def add_states(self, states: list[Mapping[str, Any]]) -> dict[str, Any]:
        """Take those of one step's virtual workers, and return the logs so far."""
        if self.so_far and arrays.shapes_match(self._model.metrics_variables, self.so_far["variables"]):
            states = [self.so_far, *states]
        logs, self.rows = self._merge(states), sum(state["rows"] for state in states)
        self._sums = {
            name: sum(state["sums"].get(name, 0.0) for state in states) for name in states[-1]["sums"]
        }
        self.so_far = self.state()
        return logs

    def _merge(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        model = self._model
        rows = [state["rows"] for state in states]
        for i, variable in enumerate(model.metrics_variables):
            values = np.stack([state["variables"][i] for state in states])
            if variable.aggregation == "sum":
                variable.assign(values.sum(0).astype(values.dtype))
            elif variable.aggregation == "mean":
                variable.assign(np.average(values, 0, rows).astype(values.dtype))
            else:
                variable.assign(values[0])
        logs = {name: _number(value) for name, value in _flat(model.get_metrics_result()).items()}
        if self._has_own_step:
            trackers = [metric for metric in model.metrics if metric.name == "loss"]
            if not any(np.any(arrays.to_array(each)) for metric in trackers for each in metric.variables):
                logs.pop("loss", None)  # the step never told Keras's tracker
            for name in states[0]["sums"].keys() - logs.keys():
                logs[name] = sum(state["sums"].get(name, 0.0) for state in states) / sum(rows)
        return logs


def refuse_unsummable(model: Any, data: Callable[[], tuple[Any, ...]], outputs: Callable[[int], Any]) -> None:
    """Give the user's own metrics one batch twice. A sum then moves twice, and a maximum only once."""
    given = keras.tree.flatten(getattr(model._compile_metrics, "_user_metrics", None))
    given += keras.tree.flatten(getattr(model._compile_metrics, "_user_weighted_metrics", None))
    kinds = {type(each) for each in given if isinstance(each, keras.metrics.Metric)}
    if not (own := {kind for kind in kinds if not kind.update_state.__module__.startswith("keras.")}):
        return
    x, y, *weights = backend.tensors(data())
    predictions, states = backend.tensors(outputs(len(keras.tree.flatten(y)[0]))), []
    for _ in range(3):
        model.compute_metrics(x, y, predictions, *weights)
        metrics = [each for each in model._compile_metrics.metrics if type(each) in own]
        summed = [(m, v) for m in metrics for v in m.variables if v.aggregation == "sum"]
        states.append([arrays.to_array(variable).astype(np.float64) for _, variable in summed])
    model.reset_metrics()
    for (metric, variable), *values in zip(summed, *states, strict=True):
        if not np.allclose(values, np.multiply.outer([1, 2, 3], values[0]), rtol=1e-2, equal_nan=True):
            raise InputError(
                f"the variable {variable.name!r} of the metric {metric.name!r} is not a sum over batches, so "
                "the workers' values cannot be added up; keep sums from zero, give the variable another "
                "aggregation, or use one worker"
            )


def _flat(logs: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in logs.items():
        flat |= _flat(value) if isinstance(value, Mapping) else {name: value}
    return flat


def _number(value: Any) -> Any:
    array = arrays.to_array(value).astype(np.float64)
    return array if array.ndim else float(array)


def summarize(logs: Mapping[str, Any], validates: bool) -> dict[str, Any]:
    """Return an epoch's entry of the shared history. Its `logs` are Keras's own, as JSON's types."""
    plain: dict[str, Any] = {}
    for name, value in logs.items():
        array = arrays.to_array(value) if keras.ops.is_tensor(value) else np.asarray(value, object)
        if all(isinstance(item, int | float | str | np.number) for item in array.flat):
            plain[name] = np.array(array.tolist()).tolist()

    def side(prefix: str) -> dict[str, Any]:
        figures = {
            name.removeprefix(prefix): value
            for name, value in plain.items()
            if isinstance(value, float) and name.startswith("val_") == bool(prefix)
        }
        loss = {"loss": figures.pop("loss")} if "loss" in figures else {}
        return loss | {"all_metrics": [figures]}

    return {"train": side(""), **({"validation": side("val_")} if validates else {}), "logs": plain}

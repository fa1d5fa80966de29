"""The loop with virtual workers: `train_step` runs for each, and the optimizer applies their sum once."""

import functools
import math
import zlib
from typing import Any

import keras
import numpy as np

from roundel._fit.epochs import Batch
from roundel._frameworks.keras import arrays, randomness
from roundel._frameworks.keras.backends import backend
from roundel._frameworks.keras.figures import Figures
from roundel._frameworks.keras.loop import KerasLoop
from roundel._job.failure import InputError
from roundel.keras._backend import bridge

_Taken = tuple[dict[str, Any], list[Any] | None]  # a virtual worker's figures, and number 0's buffers


class VirtualLoop(KerasLoop):
    def _make_steps(self) -> None:
        model = self._model
        self._variables: list[Any] = []
        self._is_new = True
        self._seed = randomness.reseeder(model)
        self._gradients_of = backend.compiled(model, self._without_update, len(self._fit.plan.labels))
        self._apply = backend.compiled(model, self._update, 0)
        self._test_step = backend.steps(model, len(self._fit.plan.labels))[1]

    def _without_update(self, data: tuple[Any, ...]) -> tuple[dict[str, Any], list[Any]]:
        optimizer, given = self._model.optimizer, []

        def note_stateless(state: Any, grads: Any, values: Any) -> Any:
            given.append((grads, None))
            return values, state

        vars(optimizer)["apply"] = lambda grads, trainable_variables=None: given.append(
            (grads, trainable_variables)
        )
        vars(optimizer)["stateless_apply"] = note_stateless
        try:
            logs = backend.train_step(self._model, data)
        finally:
            del vars(optimizer)["apply"], vars(optimizer)["stateless_apply"]
        if len(given) != 1:
            raise InputError(
                "with virtual_workers the model's train_step must apply self.optimizer exactly once"
            )
        grads, variables = given[0]
        self._variables = list(optimizer._trainable_variables if variables is None else variables)
        return logs, [None if each is None else bridge.dense(each) for each in grads]

    def _checked_gradients(self, data: tuple[Any, ...]) -> Any:
        weights, self._is_new = self._model.trainable_weights, False
        before = [zlib.crc32(arrays.to_array(each).tobytes()) for each in weights]
        result = self._gradients_of(data)
        for weight, digest in zip(weights, before, strict=True):
            if zlib.crc32(arrays.to_array(weight).tobytes()) != digest:
                raise InputError(
                    f"with virtual_workers a step cannot change a weight, as it does {weight.path!r}"
                )
        return result

    def _update(self, totals: dict[int, Any]) -> None:
        pairs = [
            (keras.ops.cast(each, self._variables[i].dtype), self._variables[i])
            for i, each in sorted(totals.items())
        ]
        backend.apply(self._model.optimizer, *map(list, zip(*pairs, strict=True)))

    def _train(self, batch: Batch) -> dict[str, Any]:
        turn: Any = batch.data
        logs = self._each(turn, self._figures, self._fit.steps + 1, True)
        sizes = zip(self._variables, turn.tree.present(), strict=True)
        totals = [np.empty(each.shape, _summed_as(each)) if has else None for each, has in sizes]
        turn.tree.read(totals, 1 / batch.rows)
        self._apply({i: each for i, each in enumerate(totals) if each is not None})
        self._loss = float(logs.get("loss", 0.0))
        return logs

    def _resume_within_epoch(self, batch: Batch) -> None:
        self._resume(again=True)
        self._figures.so_far = self._saved["ranks"][0]["figures"]

    def _measure(self, step: int, batch: Batch, figures: Figures) -> dict[str, Any]:
        return self._each(batch.data, figures, step, False)

    def _each(self, turn: Any, figures: Figures, step: int, trains: bool) -> dict[str, Any]:
        """Each virtual worker starts from the same buffers, and number 0's are kept."""
        buffers = self._learner.buffers() if trains else []
        before = arrays.values_of(buffers)

        def work(worker: int, batch: Batch) -> _Taken:
            own, data = Figures(self._model, figures.step), self._learner.data_of(batch.data)
            if trains:
                logs, grads = self._checked_gradients(data) if self._is_new else self._gradients_of(data)
                terms = zip(grads, self._variables, strict=True)
                turn.tree.add(
                    worker,
                    [
                        g if g is None else np.asarray(arrays.to_array(g), _summed_as(v), "C")
                        for g, v in terms
                    ],
                    batch.rows,
                )
            else:
                logs = self._test_step(data)
            left = arrays.values_of(buffers) if worker == 0 else None
            arrays.assign(buffers, before)
            if not math.isfinite(loss := own.add(logs, batch.rows)):
                self._fit.check_loss(loss, step, functools.partial(self._blame, batch, True), trains)
            return own.state(), left

        taken: list[_Taken] = turn.run(work, self._seed)
        arrays.assign(buffers, taken[0][1] or [])
        return figures.add_states([state for state, _ in taken])


def _summed_as(variable: Any) -> Any:
    return np.float64 if variable.dtype == "float64" else np.float32

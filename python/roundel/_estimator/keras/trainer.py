"""A Keras model with all that trains it, as the shared fit procedure sees it."""

import dataclasses
import pickle
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from roundel._engine.failure import InputError
from roundel._estimator.devices import choose_gpu
from roundel._estimator.guards import check_batch_norm_rows
from roundel._estimator.keras import callbacks, checkpoint, optimizers, randomness, saving
from roundel._estimator.keras.backend_choice import Choice
from roundel._estimator.keras.backends import backend
from roundel._estimator.keras.learner import Learner
from roundel._estimator.keras.run import Run
from roundel._estimator.keras.saving import Frozen
from roundel._estimator.position import Position
from roundel._estimator.procedure import Session
from roundel._estimator.scratch import Scratch, scratch_folder
from roundel._runtime.objects import allgather_object
from roundel._runtime.session import rank
from roundel.keras import broadcast_variables

_RESULT = ("model", "custom_objects")


@dataclasses.dataclass
class KerasTrainer:
    """A worker gets only the files, and opens them once it has its device and its seed."""

    choice: Choice
    frozen: Frozen
    batch_norms: Mapping[str, bool]  # by name, whether one row may give the layer enough values

    def count_gpus(self) -> int:
        return backend.gpus()

    def position_of(self, packed: bytes) -> Position:
        return checkpoint.decode(packed)[0]

    def check(self, session: Session) -> None:
        for name, is_spatial in self.batch_norms.items():
            check_batch_norm_rows(name, is_spatial, session.training.rows_by_step, session.plan.batch_size)

    def train(self, session: Session) -> bytes | None:
        plan = session.plan
        gpu = choose_gpu(plan.use_gpu, 0 if plan.use_gpu is False else backend.gpus())
        with (
            backend.on(gpu),
            self.choice.applied(),
            randomness.seeded(plan.start.seed),
            scratch_folder() as folder,
        ):
            learner = Learner(self.frozen.open(), plan)
            given = len(learner.model.weights)
            try:
                learner.build(_feature_shapes(session))
                if len(learner.model.weights) != given:  # so the driver could not try whether they come back
                    saving.Freezer({name: learner.values[name] for name in _RESULT}, compiled=False)
            except ValueError as error:
                raise InputError(str(error)) from error
            if len(learner.model.weights) != given:
                broadcast_variables(learner.model.weights, 0)
            session.identify(**learner.describe(), scheduler=callbacks.describe(learner.values["callbacks"]))
            if session.own_seed != plan.start.seed:
                randomness.diverge(learner.model, session.own_seed)
            jit_compile = learner.model.jit_compile
            Run(session, learner, Scratch(folder, session), gpu).train()
            learner.model.jit_compile = jit_compile
            if rank() != 0:
                return None
            optimizers.rescale(learner.model.optimizer, learner.lr_scale, 1)
            values = {name: learner.values[name] for name in _RESULT}
            return pickle.dumps((saving.freeze(values), learner.shapes))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.choice.reduction(KerasTrainer, self.choice, self.frozen, self.batch_norms)


def open_result(result: bytes) -> tuple[Any, list[list[int]]]:
    """Return the model that rank 0 ended with, and the shapes of its features."""
    files, shapes = pickle.loads(result)
    return saving.thaw(files)["model"], shapes


def batch_norms_in(model: Any) -> dict[str, bool]:
    return {
        layer.name: not layer.built or (layer.input_spec.ndim or 0) > 2
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    }


def _feature_shapes(session: Session) -> list[list[int]]:
    """Where neither the model nor `input_shapes` says, a column's own shape is taken. Collective."""
    features = session.plan.features
    if all(spec.shape is not None for spec in features):
        return [list(spec.shape or ()) for spec in features]
    batch = session.training.peek()
    own = [[-1, *(spec.shape or np.shape(batch[spec.key]))[1:]] for spec in features]
    return max(allgather_object((len(batch[features[0].key]), own)))[1]

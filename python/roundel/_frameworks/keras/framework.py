"""Keras as a fit's framework."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras

from roundel._comm.session import rank
from roundel._fit.devices import choose_gpu
from roundel._fit.epochs import Passes
from roundel._fit.fit import Fit, Saved
from roundel._fit.plan import Plan
from roundel._fit.scratch import Scratch, scratch_folder
from roundel._fit.state import FitState
from roundel._frameworks.keras import callbacks, checkpoint, optimizers, randomness, saving
from roundel._frameworks.keras.backend_choice import Choice
from roundel._frameworks.keras.backends import backend
from roundel._frameworks.keras.figures import Figures
from roundel._frameworks.keras.learner import Learner
from roundel._frameworks.keras.loop import KerasLoop
from roundel._frameworks.keras.saving import Frozen
from roundel._frameworks.keras.virtual_loop import VirtualLoop
from roundel._job.failure import InputError
from roundel.keras import broadcast_variables

_RESULT = ("model", "custom_objects")


@dataclasses.dataclass
class KerasFramework:
    """A worker gets only the files, and opens them once it has its device and its seed."""

    choice: Choice
    frozen: Frozen
    batch_norms: Mapping[str, bool]  # by name, whether one row may give the layer enough values

    def libraries(self) -> list[str]:
        """Keras settles its backend as it is imported, and TensorFlow does not survive a fork."""
        return []

    def count_gpus(self) -> int:
        return backend.gpus()

    def load(self, packed: bytes, /) -> tuple[FitState, Saved]:
        return checkpoint.decode(packed)

    def run(self, fit: Fit) -> dict[str, bytes] | None:
        with backend.threads(fit.plan.start.threads):
            return self._run(fit)

    def _run(self, fit: Fit) -> dict[str, bytes] | None:
        fit.check_batch_norms(self.batch_norms)
        plan = fit.plan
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
                learner.build_for(fit.training)
                if len(learner.model.weights) != given:  # so the driver could not try whether they come back
                    saving.Freezer({name: learner.values[name] for name in _RESULT}, compiled=False)
            except ValueError as error:
                raise InputError(str(error)) from error
            if len(learner.model.weights) != given:
                broadcast_variables(learner.model.weights, 0)
            fit.identify(**learner.describe(), scheduler=callbacks.describe(learner.values["callbacks"]))
            if fit.own_seed != plan.start.seed:
                randomness.diverge(learner.model, fit.own_seed)
            jit_compile = learner.model.jit_compile
            (VirtualLoop if plan.virtual_workers else KerasLoop)(
                fit, learner, Scratch(folder, fit), gpu
            ).run()
            learner.model.jit_compile = jit_compile
            if rank() != 0:
                return None
            optimizers.rescale(learner.model.optimizer, learner.lr_scale, 1)
            values = {name: learner.values[name] for name in _RESULT}
            return saving.freeze(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.choice.reduction(KerasFramework, self.choice, self.frozen, self.batch_norms)


def batch_norms_in(model: Any) -> dict[str, bool]:
    return {
        layer.name: not layer.built or (layer.input_spec.ndim or 0) > 2
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    }


@dataclasses.dataclass
class KerasJudge:
    choice: Choice
    frozen: Frozen

    def __call__(self, plan: Plan, passes: Passes) -> dict[str, Any]:
        gpu = choose_gpu(plan.use_gpu, 0 if plan.use_gpu is False else backend.gpus())
        with backend.on(gpu), self.choice.applied():
            learner = Learner(self.frozen.open(), plan)
            learner.build_for(passes)
            model, step = learner.model, backend.steps(learner.model, len(plan.labels))[1]
            if (stand_in := passes.stand_in()) is not None:  # Keras makes its metrics at the first step
                step(learner.data_of(stand_in))
            figures = Figures(model, "test_step")
            backend.set_training(model, False)
            for batch, rows, _ in passes.epoch():
                if rows:
                    figures.add(step(learner.data_of(batch)), rows)
            return figures.over_all_ranks()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.choice.reduction(KerasJudge, self.choice, self.frozen)

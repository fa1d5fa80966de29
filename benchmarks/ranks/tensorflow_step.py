"""An allreduce and a training step in `tf.function`: the floor, Roundel, or `MultiWorkerMirroredStrategy`."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import roundel.tensorflow as hvd
from ranks import keras_models
from ranks.job import TimedJob
from ranks.libraries import Group


class Job(TimedJob):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._shared: dict[str, Callable[[], Any]] = {}  # what every rank must have alike

    def prepare(self, task: str | int, work: str) -> None:
        """`task` is a model's name, or a number of allreduces."""
        strategy = self.group.context if work == "peer" else None
        function, arguments = (
            self._training(task, work, strategy) if isinstance(task, str) else self._reducing(task, work)
        )
        if strategy:
            function = functools.partial(lambda step, *given: strategy.run(step, given), function)
        self.works[work] = functools.partial(
            tf.function(function).get_concrete_function(*arguments), *arguments
        )
        self.works[work]()

    def digest(self, work: str) -> int:
        return zlib.crc32(self._shared[work]().numpy().tobytes())

    def _reducing(self, count: int, work: str) -> tuple[Any, list[Any]]:
        def by_strategy(x: Any) -> Any:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(x))  # which places it

        self._shared[work] = lambda: self.works[work]()
        by_work = {
            "floor": lambda x: tf.identity(x),
            "Roundel": lambda x: hvd.allreduce(x, op=hvd.Sum),
            "peer": by_strategy,
        }

        def chain(x: Any) -> Any:
            for _ in range(count):
                x = by_work[work](x)
            return x

        return chain, [tf.fill([1024], float(self.group.rank))]

    def _training(self, name: str, work: str, strategy: Any) -> tuple[Any, list[Any]]:
        with strategy.scope() if strategy else contextlib.nullcontext():
            model = keras_models.seeded(name)
            model.optimizer.build(variables := model.trainable_variables)

        def step(x: Any, y: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = model.loss(y, model(x, training=True))
            if work == "Roundel":
                tape = hvd.DistributedGradientTape(tape)
            model.optimizer.apply(tape.gradient(loss, variables), variables)
            return loss

        self._shared[work] = lambda: variables[0]
        return step, list(map(tf.constant, keras_models.make_rows(name, keras_models.BATCH, self.group.rank)))

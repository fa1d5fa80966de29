"""Horovod's backends. This module does not need pyspark."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from roundel._engines.spark.options import Options
from roundel._job.task import Task

_PUBLIC_MODULE = "roundel.spark.common.backend"
_T = TypeVar("_T")


class Backend(abc.ABC):
    """Runs a function on several processes at once."""

    __module__ = _PUBLIC_MODULE

    @abc.abstractmethod
    def run(
        self,
        fn: Callable[..., _T],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[_T]:
        """Call `fn(*args, **kwargs)` on every rank with `env` set, and return the results by rank."""

    @abc.abstractmethod
    def num_processes(self) -> int:
        """Return the number of ranks."""


class SparkBackend(Backend):
    """Runs each rank as a task of one Spark barrier stage.

    Args:
        num_proc: the number of ranks. By default it is Spark's default parallelism, or its slots if fewer.
        env: variables for the workers, besides the job's settings. `CUDA_VISIBLE_DEVICES` is never sent.
        **kwargs: further options of `roundel.spark.run`.
    """

    __module__ = _PUBLIC_MODULE

    def __init__(
        self, num_proc: int | None = None, env: Mapping[str, str] | None = None, **kwargs: Any
    ) -> None:
        Options(num_proc, env=env, **kwargs)  # a bad option is refused here, and not at the first fit
        self._num_proc = num_proc
        self._env = env
        self._kwargs = kwargs

    def run(
        self,
        fn: Callable[..., _T],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[_T]:
        """Call `fn(*args, **kwargs)` on every rank, with `env` added to the backend's own variables."""
        from roundel._engines.spark.crew import run_task

        return run_task(Task.of(fn, args, kwargs), self._options(env))

    def num_processes(self) -> int:
        """Return `num_proc`, or else the default on the active session."""
        if self._num_proc is not None:
            return self._num_proc
        from roundel._engines.spark.sessions import active_cluster

        return active_cluster().default_size(self._options().timeout())

    def _options(self, extra_env: Mapping[str, str] | None = None) -> Options:
        env = {**(self._env or {}), **(extra_env or {})}
        env.pop("CUDA_VISIBLE_DEVICES", None)
        return Options(self._num_proc, env=env, **self._kwargs)

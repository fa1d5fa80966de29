"""A Spark Connect session, which shows only its settings, its plans and the progress of its queries."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import pyspark
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from roundel._engines.spark.cluster import Cluster

_PARALLELISM_SETTINGS = ("spark.default.parallelism", "spark.sql.leafNodeDefaultParallelism")


class ConnectCluster(Cluster):
    reaches_driver = False

    def __init__(self, session: SparkSession) -> None:
        if pyspark.__version__.startswith("3."):
            raise NotImplementedError(f"Spark Connect needs Spark 4, but pyspark is {pyspark.__version__}")
        self.session = session
        self._settings: dict[str, str | None] = {}
        self._idle: dict[str, bool] = {}  # by tag, as the server last reported it
        started = self.setting("spark.app.startTime", "")
        master = self.setting("spark.master", "")
        super().__init__(session, master, int(started) / 1000 if started else time.time())

    def is_one_host(self) -> bool:
        return False

    def feeds_barrier_stage(self, df: DataFrame, size: int) -> bool:
        return False  # a client cannot see partitions

    def estimate_bytes(self, df: DataFrame) -> int | None:
        return None

    def workers_running(
        self, python: str | os.PathLike[str] | None
    ) -> contextlib.AbstractContextManager[None]:
        if python is not None:
            raise ValueError(
                "executable cannot be given under Spark Connect, where the server chooses the Python; "
                "set spark.sql.execution.pyspark.python instead"
            )
        return contextlib.nullcontext()

    def start_tagged(self, tag: str, action: Callable[[], None]) -> threading.Thread:
        tags = {*self.session.getTags(), tag}

        def note_progress(stages: Any, inflight_tasks: int, operation_id: Any, done: bool) -> None:
            if threading.current_thread() is thread:  # a handler hears of all the session's queries
                self._idle[tag] = not inflight_tasks and not done

        def run() -> None:
            for each in tags:
                self.session.addTag(each)
            handler: Any = note_progress
            self.session.registerProgressHandler(handler)
            try:
                action()
            finally:
                with contextlib.suppress(ValueError):  # the user has cleared the handlers
                    self.session.removeProgressHandler(handler)

        thread = threading.Thread(target=run, name="roundel-spark", daemon=True)
        thread.start()
        return thread

    def cancel(self, tag: str) -> None:
        def interrupt() -> None:
            with contextlib.suppress(PySparkException, ValueError):  # the latter from a closed channel
                self.session.interruptTag(tag)

        # The client would retry for ten minutes if the server had gone.
        thread = threading.Thread(target=interrupt, name="roundel-cancel", daemon=True)
        thread.start()
        thread.join(1.0)

    def is_waiting_for_slots(self, tag: str) -> bool:
        # Silence proves nothing: a server can be set to report no progress.
        return self._idle.get(tag, False)

    def setting(self, name: str, default: str) -> str:
        if name not in self._settings:
            try:
                self._settings[name] = self.session.conf.get(name, None)
            except PySparkException:  # managed services hide most settings
                self._settings[name] = None
        return self._settings[name] or default

    def _executor_memory(self) -> str:
        size = self.setting("spark.executor.memory", "1g" if self._master else "")
        return f"{size}m" if size.isdecimal() else size

    def _parallelism(self) -> int:
        """Spark plans a range with that many splits, and explaining it runs no job."""
        (plan,) = self.session.sql("EXPLAIN SELECT * FROM range(1)").collect()[0]
        splits = re.search(r"splits=(\d+)", plan)
        return int(splits[1]) if splits else 1

    def _slots(self) -> int | None:
        if (cores := self._cores()) is None:
            return None
        each = self._executor_cores() or cores or 1
        tasks = int(each / float(self.setting("spark.task.cpus", "1")))
        if gpus := float(self.setting("spark.task.resource.gpu.amount", "0")):
            tasks = min(tasks, int(float(self.setting("spark.executor.resource.gpu.amount", "0")) / gpus))
            if not self._executor_cores() and not self._is_local:
                return None  # the number of executors is not known
        return -(-cores // each) * tasks

    def _executors_are_due(self) -> bool:
        cores = self._cores()
        return cores is not None and cores < self._executors_asked_for() * (self._executor_cores() or 1)

    def _cores(self) -> int | None:
        """The default parallelism counts the executors' cores (but at least two), unless it has been set."""
        if local := re.fullmatch(r"local(?:\[\s*(\d+)[\s\d,]*\])?", self._master):
            return int(local[1] or 1)
        if not self._master or any(self.setting(name, "") for name in _PARALLELISM_SETTINGS):
            return None
        return self._parallelism()

    def _executor_cores(self) -> int | None:
        cores = "" if self._is_local else self.setting("spark.executor.cores", "")
        return int(cores) if cores else None

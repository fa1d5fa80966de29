"""What only the driver's JVM can tell or do: slots, plans, and the state of jobs."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession

_EXECUTOR_START_SECONDS = 60.0  # for executors that have been asked for and have not yet registered
_SETTLE_SECONDS = 3.0  # for one more, when their number is not known

# Plans made of these read their input row by row, with no exchange and no job of their own.
_PLAIN_NODES = frozenset(
    {"Project", "Filter", "Range", "LocalRelation", "LogicalRDD", "LogicalRelation", "InMemoryRelation"}
)

_choosing_python = threading.Lock()


class Cluster:
    def __init__(self, session: SparkSession) -> None:
        if type(session).__module__.startswith("pyspark.sql.connect"):
            raise NotImplementedError("Spark Connect is not supported yet; use a classic SparkSession")
        self.session = session
        self._context = session.sparkContext
        if self._context._jsc is None:
            raise RuntimeError("this DataFrame's SparkSession has been stopped")
        self._jvm_context: Any = self._context._jsc.sc()
        self._master = str(self._context.master)
        self._is_local: bool = self._jvm_context.isLocal()

    @staticmethod
    def active() -> "Cluster":
        session = SparkSession.getActiveSession()
        if session is None and SparkContext._active_spark_context is None:
            raise RuntimeError("there is no active Spark session; start one first, or use roundel.run")
        return Cluster(session or SparkSession.builder.getOrCreate())

    def default_size(self) -> int:
        """Spark's default parallelism, unless that is more than it can run at once."""
        started = self._context.startTime / 1000
        while self._executors_are_due() and time.time() - started < _EXECUTOR_START_SECONDS:
            time.sleep(0.1)
        wanted = self._context.defaultParallelism
        return min(wanted, self._slots() or wanted)

    def require_slots(self, size: int, timeout: float) -> None:
        """Refuse what Spark would answer with a JVM exception, or with ten minutes of retries."""
        if self._allocates_dynamically():
            raise ValueError(
                "Spark cannot run a barrier stage under dynamic allocation; "
                "start the session with spark.dynamicAllocation.enabled=false"
            )
        slots, changed = self._slots(), time.monotonic()
        while slots < size:
            patience = _EXECUTOR_START_SECONDS if self._executors_are_due() else _SETTLE_SECONDS
            if self._is_local or time.monotonic() - changed > min(patience, timeout):
                raise ValueError(
                    f"num_proc is {size}, but Spark has only {slots} task slot{'' if slots == 1 else 's'}, "
                    "and all workers must run at once; lower num_proc, or give Spark more cores"
                )
            time.sleep(0.1)
            if (now := self._slots()) != slots:
                slots, changed = now, time.monotonic()

    def is_one_host(self) -> bool:
        """Whether the executors are all on the driver's host."""
        return self._master.startswith("local") or len(set(self._hosts())) == 1

    def memory_variables(self) -> dict[str, str]:
        """A shard's default limit follows the executor's size, which Spark sets only on Kubernetes."""
        return {} if self._is_local else {"SPARK_EXECUTOR_MEMORY": f"{self._jvm_context.executorMemory()}m"}

    def feeds_barrier_stage(self, df: DataFrame, size: int) -> bool:
        """Whether `df` can be read by `size` barrier tasks as it is.

        The right number of partitions is not enough. Spark refuses a coalesce or a union anywhere in the
        stage, adaptive execution may change the number, and rows from a shuffle come in no fixed order.
        """
        execution: Any = df._jdf.queryExecution()
        node = execution.optimizedPlan()
        while node.nodeName() in _PLAIN_NODES and not node.children().isEmpty():
            node = node.children().head()
        if node.nodeName() not in _PLAIN_NODES or execution.executedPlan().nodeName() == "AdaptiveSparkPlan":
            return False
        rdd = execution.toRdd()
        while rdd.getNumPartitions() == size and not rdd.isBarrier():
            parents = rdd.dependencies()
            if parents.isEmpty():
                return True
            if parents.size() > 1 or parents.head().getClass().getSimpleName() != "OneToOneDependency":
                return False
            rdd = parents.head().rdd()
        return False

    @contextlib.contextmanager
    def workers_running(self, python: str | os.PathLike[str] | None) -> Iterator[None]:
        """Make the Python functions that are defined meanwhile run in `python`."""
        with _choosing_python:
            usual = self._context.pythonExec
            self._context.pythonExec = os.fspath(python or usual)
            try:
                yield
            finally:
                self._context.pythonExec = usual

    def start_tagged(self, tag: str, action: Callable[[], None]) -> threading.Thread:
        """Run `action` on a thread whose jobs carry `tag`, and this thread's job group and pool too."""
        properties = self._jvm_context.getLocalProperties().clone()

        def run() -> None:
            self._jvm_context.setLocalProperties(properties)
            self._context.addJobTag(tag)
            action()

        thread = threading.Thread(target=run, name="roundel-spark", daemon=True)
        thread.start()
        return thread

    def cancel(self, tag: str) -> None:
        if self._context._jsc is not None:
            self._context.cancelJobsWithTag(tag)

    def is_waiting_for_slots(self, tag: str) -> bool:
        """Whether a job with `tag` has been submitted and has no task running."""
        tracker = self._context.statusTracker()
        jobs = map(tracker.getJobInfo, self._jvm_context.statusTracker().getJobIdsForTag(tag))
        stages = [stage for job in jobs if job and job.status == "RUNNING" for stage in job.stageIds]
        return bool(stages) and not any(
            info and info.numActiveTasks for info in map(tracker.getStageInfo, stages)
        )

    def _setting(self, name: str, default: str) -> str:
        return str(self._jvm_context.conf().get(name, default))

    def _slots(self) -> int:
        profile = self._jvm_context.resourceProfileManager().defaultResourceProfile()
        return int(self._jvm_context.maxNumConcurrentTasks(profile))

    def _hosts(self) -> list[str]:
        """The driver's host and each executor's."""
        return [info.host() for info in self._jvm_context.statusTracker().getExecutorInfos()]

    def _allocates_dynamically(self) -> bool:
        enabled = self._setting("spark.dynamicAllocation.enabled", "").strip().lower() == "true"
        return enabled and not self._is_local

    def _executors_are_due(self) -> bool:
        """Whether fewer have registered than were asked for."""
        if self._is_local or self._allocates_dynamically():
            return False
        test_cluster = re.match(r"local-cluster\[\s*(\d+)", self._master)
        expected = int(test_cluster[1] if test_cluster else self._setting("spark.executor.instances", "1"))
        return len(self._hosts()) - 1 < expected

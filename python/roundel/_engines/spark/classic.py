"""A classic session, whose JVM can be asked about slots, plans and the state of jobs."""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import DataFrame, Row, SparkSession

from roundel._engines.spark.cluster import Cluster

# Plans made of these read their input row by row, with no exchange and no job of their own.
_PLAIN_NODES = frozenset(
    {"Project", "Filter", "Range", "LocalRelation", "LogicalRDD", "LogicalRelation", "InMemoryRelation"}
)

_choosing_python = threading.Lock()


class Partitions:
    """A stage whose partitions are computed one by one."""

    def __init__(self, stage: DataFrame, gateway: Any) -> None:
        """This runs the stages before it."""
        self._frame: Any = stage._jdf
        self._gateway = gateway
        self.count: int = self._frame.javaToPython().getNumPartitions()

    def collect(self, partition: int) -> list[Row]:
        wanted = self._gateway.new_array(self._gateway.jvm.int, 1)
        wanted[0] = partition
        rdd = self._frame.javaToPython()  # a new one, since a failure ends every job that has the same
        return [row for batch in rdd.collectPartitions(wanted)[0] for row in pickle.loads(batch)]

    def release(self) -> None:
        """Dynamic allocation keeps an executor for as long as it has shuffled data."""
        self._frame.javaToPython().rdd().cleanShuffleDependencies(False)


class ClassicCluster(Cluster):
    reaches_driver = True

    def __init__(self, session: SparkSession) -> None:
        self._context = session.sparkContext
        if self._context._jsc is None:
            raise RuntimeError("this DataFrame's SparkSession has been stopped")
        self._jvm_context: Any = self._context._jsc.sc()
        self._properties = self._jvm_context.getLocalProperties().clone()  # the caller's job group and pool
        super().__init__(session, str(self._context.master), self._context.startTime / 1000)

    def is_one_host(self) -> bool:
        return self.stays_on_one_host() or len(set(self._hosts())) == 1

    def stays_on_one_host(self) -> bool:
        """Whether no executor can ever arrive on another."""
        return self._master.startswith("local")

    def feeds_barrier_stage(self, df: DataFrame, size: int) -> bool:
        # The right number of partitions is not enough. Spark refuses a coalesce or a union anywhere in the
        # stage, adaptive execution may change the number, and rows from a shuffle come in no fixed order.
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

    def estimate_bytes(self, df: DataFrame) -> int | None:
        plan: Any = df._jdf.queryExecution().optimizedPlan()
        # No task reads these rows: Spark computes their columns on the driver, as if in one partition.
        if plan.nodeName() == "LocalRelation":
            return None
        return int(str(plan.stats().sizeInBytes()))

    @contextlib.contextmanager
    def workers_running(self, python: str | os.PathLike[str] | None) -> Iterator[None]:
        with _choosing_python:
            usual = self._context.pythonExec
            self._context.pythonExec = os.fspath(python or usual)
            try:
                yield
            finally:
                self._context.pythonExec = usual

    def start_tagged(self, tag: str, action: Callable[[], None]) -> threading.Thread:
        properties = self._properties.clone()

        def run() -> None:
            self._jvm_context.setLocalProperties(properties)
            self._context.addJobTag(tag)
            action()

        thread = threading.Thread(target=run, name="roundel-spark", daemon=True)
        thread.start()
        return thread

    def partitions_of(self, stage: DataFrame) -> Partitions:
        return Partitions(stage, self._context._gateway)

    def gpu_tasks(self, least: int, timeout: float) -> tuple[ResourceProfile, float] | None:
        """Return what gives a task a whole GPU, and how many such tasks there is room for.

        None unless a task's default share is less, a stage may ask for more, and the `least` fit.
        """
        gpus = int(self.setting("spark.executor.resource.gpu.amount", "0"))
        cores = int(self.setting("spark.executor.cores", "0"))
        has_stages = self._master.startswith(("spark://", "local-cluster", "yarn", "k8s"))
        is_shared = float(self.setting("spark.task.resource.gpu.amount", "0")) < 1
        if not (gpus and cores and is_shared and has_stages and self._context.version >= "4"):
            return None
        self.default_size(timeout)  # which waits for executors that are starting
        most = float(self.setting("spark.dynamicAllocation.maxExecutors", "inf"))
        cpus = max(int(self.setting("spark.task.cpus", "1")), cores // gpus)
        room = (most if self.allocates_dynamically() else len(self._hosts()) - 1) * min(gpus, cores // cpus)
        wanted = TaskResourceRequests().cpus(cpus).resource("gpu", 1)
        return (ResourceProfileBuilder().require(wanted).build, room) if room >= least else None

    def is_decommissioned(self, task: int) -> bool:
        """Return whether the executor of a running task is."""
        scheduler = self._jvm_context.taskScheduler()
        executor = scheduler.taskIdToExecutorId().get(task)
        return bool(
            executor.isDefined() and scheduler.getExecutorDecommissionState(executor.get()).isDefined()
        )

    def cancel(self, tag: str) -> None:
        if self._context._jsc is not None:
            self._context.cancelJobsWithTag(tag)

    def is_waiting_for_slots(self, tag: str) -> bool:
        tracker = self._context.statusTracker()
        jobs = map(tracker.getJobInfo, self._jvm_context.statusTracker().getJobIdsForTag(tag))
        stages = [stage for job in jobs if job and job.status == "RUNNING" for stage in job.stageIds]
        return bool(stages) and not any(
            info and info.numActiveTasks for info in map(tracker.getStageInfo, stages)
        )

    def setting(self, name: str, default: str) -> str:
        return str(self._jvm_context.conf().get(name, default))

    def _executor_memory(self) -> str:
        return f"{self._jvm_context.executorMemory()}m"

    def _parallelism(self) -> int:
        return self._context.defaultParallelism

    def _slots(self) -> int:
        profile = self._jvm_context.resourceProfileManager().defaultResourceProfile()
        return int(self._jvm_context.maxNumConcurrentTasks(profile))

    def _hosts(self) -> list[str]:
        """The driver's host and each executor's."""
        return [info.host() for info in self._jvm_context.statusTracker().getExecutorInfos()]

    def _executors_are_due(self) -> bool:
        return len(self._hosts()) - 1 < self._executors_asked_for()

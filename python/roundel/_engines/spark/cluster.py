"""What a job needs to know about Spark and to have it do, for classic sessions and Spark Connect alike."""

import abc
import contextlib
import math
import os
import re
import threading
import time
from collections.abc import Callable
from typing import ClassVar

from pyspark.sql import DataFrame, SparkSession

_YOUNG_SECONDS = 60.0  # in which a standalone cluster, which gives what it has, may still add executors
_SETTLE_SECONDS = 3.0  # for one more, when their number is not known

ADVICE_ON_SLOTS = "all workers must run at once; lower num_proc, or give Spark more cores"

# The size of the last job that each application had the slots for. Fewer now means that an executor was lost.
_last_size: dict[tuple[str, float], int] = {}


def _bytes_in(size: str, unit: str) -> int:
    """Read one of Spark's sizes, which without a suffix is in `unit`. Anything else is 0."""
    found = re.fullmatch(r"(\d+)([kmgtp]?)(b?)", size.strip().lower())
    return int(found[1]) << 10 * "bkmgtp".index(found[2] or found[3] or unit) if found else 0


class Cluster(abc.ABC):
    reaches_driver: ClassVar[bool]  # whether executors can be expected to connect to this process

    def __init__(self, session: SparkSession, master: str, started: float) -> None:
        self.session = session
        self._master = master
        self._is_local = master == "local" or master.startswith("local[")
        self._started = started
        self._application = (master, started)

    def default_size(self, timeout: float) -> int:
        """Spark's default parallelism, unless that is more than it can run at once."""
        while self._is_starting() and time.time() - self._started < timeout:
            time.sleep(0.1)
        slots, changed = self._slots(), time.monotonic()
        while self._may_grow() and time.monotonic() - changed < min(2 * _SETTLE_SECONDS, timeout):
            time.sleep(0.1)
            if (now := self._slots()) != slots:
                slots, changed = now, time.monotonic()
        # A restarted fit must not shrink while the lost executor's successor starts.
        deadline, earlier = (
            time.monotonic() + min(_YOUNG_SECONDS, timeout),
            _last_size.get(self._application, 0),
        )
        while (slots := self._slots()) is not None and slots < earlier and time.monotonic() < deadline:
            time.sleep(0.1)
        wanted = self._parallelism()
        return int(min(wanted, self._most_slots() if self.allocates_dynamically() else slots or wanted))

    def slots_now(self, timeout: float) -> int:
        self.default_size(timeout)  # which waits for executors that are starting
        return self._slots() or 0

    def require_slots(self, size: int, timeout: float) -> None:
        """Refuse what Spark would answer with a JVM exception, or with ten minutes of retries."""
        if self.allocates_dynamically():
            if not self.reaches_driver:
                raise ValueError(
                    "under Spark Connect the ranks meet in a barrier stage, which dynamic allocation rules "
                    "out; use a classic session, or spark.dynamicAllocation.enabled=false"
                )
            if size > (most := self._most_slots()):
                raise ValueError(
                    f"num_proc is {size}, but maxExecutors allows {most:g} task(s), and {ADVICE_ON_SLOTS}"
                )
            return
        slots, changed = self._slots(), time.monotonic()
        while slots is not None and slots < size:
            patience = (1 + self._may_grow()) * _SETTLE_SECONDS
            if self._is_starting() or size <= _last_size.get(self._application, 0):
                patience = timeout
            if self._is_local or time.monotonic() - changed > min(patience, timeout):
                raise ValueError(
                    f"num_proc is {size}, but Spark has only {slots} task slot{'' if slots == 1 else 's'}, "
                    f"and {ADVICE_ON_SLOTS}"
                )
            time.sleep(0.1)
            if (now := self._slots()) != slots:
                slots, changed = now, time.monotonic()
        _last_size[self._application] = size

    def memory_variables(self) -> dict[str, str]:
        """A shard's default limit follows the executor's size, which Spark sets only on Kubernetes."""
        size = "" if self._is_local else self._executor_memory()
        found = {"SPARK_EXECUTOR_MEMORY": size} if size else {}
        if (
            size
            and self._master.startswith(("yarn", "k8s"))
            and not self.setting("spark.executor.pyspark.memory", "")
        ):
            # Python lives beside the heap, in what Spark adds to the container for it.
            factor = self.setting(
                "spark.executor.memoryOverheadFactor", "0.4" if "k8s" in self._master else "0.1"
            )
            usual = max(float(factor) * _bytes_in(size, "m"), 384 << 20)
            given = _bytes_in(self.setting("spark.executor.memoryOverhead", ""), "m")
            found["ROUNDEL_EXECUTOR_OVERHEAD"] = str(int(given or usual))
        return found

    def max_result_bytes(self) -> int | None:
        """The most that one query may bring to the driver, if there is a limit."""
        return _bytes_in(self.setting("spark.driver.maxResultSize", "1g"), "b") or None

    @abc.abstractmethod
    def is_one_host(self) -> bool:
        """Whether the executors are known to be all on this process's host."""

    @abc.abstractmethod
    def feeds_barrier_stage(self, df: DataFrame, size: int) -> bool:
        """Whether `df` can be read by `size` barrier tasks as it is."""

    @abc.abstractmethod
    def estimate_bytes(self, df: DataFrame) -> int | None:
        """Spark's estimate of what tasks would read for `df`, if there is one."""

    @abc.abstractmethod
    def workers_running(
        self, python: str | os.PathLike[str] | None
    ) -> contextlib.AbstractContextManager[None]:
        """Make the Python functions that are defined meanwhile run in `python`."""

    @abc.abstractmethod
    def start_tagged(self, tag: str, action: Callable[[], None]) -> threading.Thread:
        """Run `action` on a thread whose jobs carry `tag`, and whatever marks this thread's jobs."""

    @abc.abstractmethod
    def cancel(self, tag: str) -> None:
        """Cancel the jobs with `tag`, unless the session has gone."""

    @abc.abstractmethod
    def is_waiting_for_slots(self, tag: str) -> bool:
        """Whether a job with `tag` has been submitted and has no task running."""

    @abc.abstractmethod
    def setting(self, name: str, default: str) -> str: ...

    @abc.abstractmethod
    def _executor_memory(self) -> str:
        """A size with its unit, or nothing if it is not known."""

    @abc.abstractmethod
    def _parallelism(self) -> int: ...

    @abc.abstractmethod
    def _slots(self) -> int | None:
        """The most tasks that can run at once, if that can be known."""

    @abc.abstractmethod
    def _executors_are_due(self) -> bool:
        """Whether fewer have registered than were asked for."""

    def _is_starting(self) -> bool:
        return not self._is_local and not self.allocates_dynamically() and self._executors_are_due()

    def _most_slots(self) -> float:
        """Under dynamic allocation. Where an executor's cores are not set, it may have any number."""
        each = float(self.setting("spark.executor.cores", "inf")) / float(
            self.setting("spark.task.cpus", "1")
        )
        executors = float(self.setting("spark.dynamicAllocation.maxExecutors", "inf"))
        return executors * (each if math.isinf(each) else int(each))

    def _may_grow(self) -> bool:
        if self.allocates_dynamically():
            return False
        if not self._master.startswith("spark://") or time.time() - self._started > _YOUNG_SECONDS:
            return False
        most = float(self.setting("spark.cores.max", "inf")) / float(self.setting("spark.task.cpus", "1"))
        return (self._slots() or 0) + 1 <= most

    def allocates_dynamically(self) -> bool:
        enabled = self.setting("spark.dynamicAllocation.enabled", "").strip().lower() == "true"
        return enabled and not self._is_local

    def _executors_asked_for(self) -> int:
        test_cluster = re.match(r"local-cluster\[\s*(\d+)", self._master)
        return int(test_cluster[1] if test_cluster else self.setting("spark.executor.instances", "1"))

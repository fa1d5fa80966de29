"""Running a task as a barrier stage, or as ordinary tasks, from the driver."""

import contextlib
import dataclasses
import functools
import math
import sys
import threading
import time
import uuid
from typing import Any

from pyspark.sql import DataFrame, Row

from roundel._comm.channel import Message
from roundel._comm.settings import LONGEST_WAIT
from roundel._engines.spark import barrier_task, handoff, outcomes
from roundel._engines.spark.artifacts import for_executors
from roundel._engines.spark.classic import ClassicCluster, Partitions
from roundel._engines.spark.cluster import Cluster
from roundel._engines.spark.layout import choose
from roundel._engines.spark.loose import Arrivals
from roundel._engines.spark.options import Options
from roundel._engines.spark.sessions import active_cluster
from roundel._job.engine import Crew, Offer, Workers
from roundel._job.link import OPTIONAL_DIAL_SECONDS
from roundel._job.output import Output
from roundel._job.reused_process import project_path
from roundel._job.supervisor import Supervisor
from roundel._job.task import Task

_CHECK_SECONDS = 1.0
_CANCEL_SECONDS = 1.5
_STOP_SECONDS = 0.5


def run_task(task: Task, options: Options) -> list[Any]:
    """Run a task that takes no data, in the active session."""
    return crew_for(task, active_cluster(), options).attend().results()


def crew_for(
    task: Task,
    cluster: Cluster,
    options: Options,
    df: DataFrame | None = None,
    workers: Workers | None = None,
) -> "SparkCrew":
    workers, timeout = workers or Workers(), options.timeout()
    chosen = None if df is None or task.shard is None else choose(df, task.shard.columns)
    count = workers.count or options.num_proc
    profile, room = _gpu_tasks(cluster, workers, count or workers.least, timeout)
    size = int(count or workers.bounded(min(cluster.default_size(timeout), room)))
    if not workers.is_elastic:  # which waits for its slots
        cluster.require_slots(size, timeout)
    kind = LooseCrew if workers.is_elastic or cluster.allocates_dynamically() else SparkCrew
    return kind(task, cluster, options, size, chosen, profile)


def _gpu_tasks(cluster: Cluster, workers: Workers, least: int, timeout: float) -> tuple[Any, float]:
    if isinstance(cluster, ClassicCluster) and workers.use_gpu is not False:
        return cluster.gpu_tasks(least, timeout) or (None, math.inf)
    return None, math.inf


class SparkCrew(Crew):
    def __init__(
        self,
        task: Task,
        cluster: Cluster,
        options: Options,
        size: int,
        chosen: Any = None,
        profile: Any = None,
    ) -> None:
        """`chosen` is what `choose` gives, and `profile` what each task asks Spark for."""
        self.size, self._chosen, self._profile = size, chosen, profile
        self._cluster = cluster
        self._task = task
        self._options = options
        self._tag = f"roundel-{uuid.uuid4().hex}"
        # Ranks that reach the driver send their results over their own connections, which have no limit.
        self._limit = None if cluster.reaches_driver else cluster.max_result_bytes()
        self._rows: list[Row] | None = None
        self._action: threading.Thread | None = None
        self._last_ran = time.monotonic()
        timestamps = options.prefix_output_with_timestamp
        output = Output(self.size, stdout=options.stdout, stderr=options.stderr, timestamps=timestamps)
        self.supervisor = Supervisor(
            self.size,
            output,
            loopback_only=self._is_on_loopback(),
            interfaces=options.interfaces(),
        )

    def wait(self) -> None:
        if self._options.verbose and self._options.verbose > 1:
            print(f"roundel: starting {self.size} barrier tasks, tagged {self._tag}", file=sys.stderr)
        stage = self._plan()
        self._action = self._cluster.start_tagged(self._tag, lambda: self._collect(stage))
        while self._rows is None:
            self.supervisor.wait(lambda: self._rows is not None, _CHECK_SECONDS)
            self._check()
        self._take(self._rows)

    def stop(self, cause: BaseException | None) -> None:
        try:
            if cause is not None and self._action is not None:
                self._cancel(self._action)
        finally:
            self.supervisor.close()

    def _is_on_loopback(self) -> bool:
        return not self._cluster.reaches_driver or self._cluster.is_one_host()

    def _plan(self) -> DataFrame:
        cluster, shard = self._cluster, self._task.shard
        if self._chosen is None or shard is None:
            return self._stage(cluster.session.range(0, self.size, 1, self.size))
        df, layout = self._chosen
        if not isinstance(self, LooseCrew) and cluster.feeds_barrier_stage(df, self.size):
            return self._stage(df, schema=layout.schema, read=layout.restore)
        with cluster.workers_running(self._options.executable):
            size = cluster.estimate_bytes(df)
            pieces, read = handoff.shuffled(df, layout, self.size, bool(shard.balance), size)
        return self._stage(pieces, schema=layout.schema, read=read)

    def _stage(self, frame: DataFrame, **data: Any) -> DataFrame:
        """Return the barrier stage over `frame`, which has one partition for each rank."""
        relay, options = self.supervisor.relay, self._options
        linked = self._cluster.reaches_driver
        assignment = barrier_task.Assignment(
            dataclasses.replace(self._task, call=for_executors(self._task.call, self._cluster.session)),
            self.size,
            relay.address if linked else None,
            relay.secret if linked else None,
            self._cluster.memory_variables() | options.worker_environment(),
            project_path(),
            options.timeout(),
            options.interfaces(),
            outcomes.piece_bytes(self.size, self._limit),
            is_loose := isinstance(self, LooseCrew),
            **data,
        )

        def roundel_worker(batches: handoff.Batches) -> handoff.Batches:  # the name shows in Spark's UI
            return assignment.run(batches)

        with self._cluster.workers_running(options.executable):
            return frame.mapInArrow(
                roundel_worker, outcomes.SCHEMA, not is_loose, *filter(None, [self._profile])
            )

    def _collect(self, stage: DataFrame) -> None:
        try:
            self._rows = outcomes.fetch(stage, self.size, self._limit)
        except Exception as error:
            self._report(error)
        self.supervisor.inbox.put(Message("collected"))

    def _ranks(self) -> dict[int, int]:
        """By partition."""
        return {hello["partition"]: rank for rank, hello in [*self.supervisor.hellos.items()]}

    def _report(self, error: Exception, partition: int | None = None) -> None:
        for message in outcomes.explain(error, self.size, self._ranks(), partition):
            self.supervisor.inbox.put(message)

    def _waits_for_slots(self) -> bool:
        return not self.supervisor.hellos and self._cluster.is_waiting_for_slots(self._tag)

    def _check(self) -> None:
        supervisor, now = self.supervisor, time.monotonic()
        since = supervisor.board.waiting_since
        reachable = len(supervisor.links) + len(supervisor.results)
        if since is not None and now - since > OPTIONAL_DIAL_SECONDS and reachable < self.size:
            supervisor.board.give_up()
        if self._rows is not None or not self._waits_for_slots():
            self._last_ran = now
        elif now - self._last_ran > self._options.timeout():
            raise TimeoutError(
                f"{self.size} task slots did not come free within {self._options.timeout():g} s "
                "(start_timeout); other Spark jobs are holding them, or there are not so many"
            )

    def _take(self, rows: list[Row]) -> None:
        if (
            not rows and not self.supervisor.tolerates_losses
        ):  # adaptive execution has dropped the whole stage
            raise ValueError(barrier_task.NO_ROWS)
        supervisor, inbox = self.supervisor, self.supervisor.inbox
        while True:  # a slow receiver of events may still be behind
            supervisor.wait(lambda: inbox.is_empty() and not supervisor.links, OPTIONAL_DIAL_SECONDS)
            if inbox.is_empty():
                break
        unheard = [rank for rank in range(self.size) if rank not in supervisor.results]
        if unheard and self._cluster.reaches_driver:
            supervisor.output.warn(f"ranks {unheard} were cut off from the driver; see the executors' logs")
        for rank, output, result in outcomes.opened(rows):
            for stream, data in output:
                supervisor.output.write(rank, stream, data)
            if result:
                supervisor.results[rank] = [result]

    def _cancel(self, action: threading.Thread) -> None:
        # A job that is still being planned cannot be cancelled yet, hence the repetition.
        deadline = time.monotonic() + _CANCEL_SECONDS
        while action.is_alive() and time.monotonic() < deadline:
            self._cluster.cancel(self._tag)
            action.join(0.1)
        # Spark would take seconds to end the workers, and the next job would wait for their slots.
        supervisor = self.supervisor
        supervisor.drain(lambda: True, _STOP_SECONDS)
        for link in supervisor.links.values():
            link.send(Message("stop"))
        supervisor.drain(lambda: not supervisor.links, _STOP_SECONDS)


class LooseCrew(SparkCrew):
    """See loose.py."""

    _cluster: ClassicCluster
    _partitions: Partitions | None = None

    def wait(self) -> None:
        host = self._cluster.setting("spark.driver.host", "localhost")
        self._arrivals = Arrivals(self.size, host, self.supervisor.inbox, self._ranks)
        self.supervisor.handlers["arrival"] = self._arrivals.take
        self.supervisor.handlers["rows"] = lambda message: setattr(self, "_rows", message["rows"])
        super().wait()

    def stop(self, cause: BaseException | None) -> None:
        super().stop(cause)
        if self._partitions is not None and self._cluster.allocates_dynamically():
            with contextlib.suppress(Exception):  # the session may have been stopped
                self._partitions.release()

    def _is_on_loopback(self) -> bool:
        return self._cluster.stays_on_one_host()

    def recalled(self) -> list[int]:
        hellos = [*self.supervisor.hellos.items()]
        return [rank for rank, hello in hellos if self._cluster.is_decommissioned(hello["task"])]

    def _collect(self, stage: DataFrame) -> None:
        rows: list[Row] = []

        def collect(partitions: Partitions, number: int) -> None:
            try:
                rows.extend(partitions.collect(number))
            except Exception as error:
                self._report(error, number)

        try:
            self._partitions = partitions = self._cluster.partitions_of(stage)
            numbers = range(self.size if partitions.count == self.size else 0)
            jobs = [
                self._cluster.start_tagged(self._tag, functools.partial(collect, partitions, i))
                for i in numbers
            ]
            for job in jobs:
                job.join()
        except Exception as error:
            self._report(error)
        else:
            self.supervisor.inbox.put(Message("rows", rows=rows))  # after any failure

    def _check(self) -> None:
        """A task whose executor was lost fails no job: Spark waits for a slot to start it again."""
        super()._check()
        self.supervisor.mourn(_CHECK_SECONDS + (barrier_task.SPARK_REPORT_SECONDS if self._chosen else 0))

    def _waits_for_slots(self) -> bool:
        arrivals = self._arrivals
        return not arrivals.are_complete and (bool(arrivals.waiting) or super()._waits_for_slots())


def offer_of(cluster: ClassicCluster, options: Options, workers: Workers) -> Offer:
    """A further worker is a job that waits for a slot, which is also what makes Spark ask for executors."""
    patient, timeout = dataclasses.replace(options, start_timeout=LONGEST_WAIT), options.timeout()
    profile, room = _gpu_tasks(cluster, workers, workers.least, timeout)
    return Offer(
        room=lambda running: math.inf if running else min(room, cluster.slots_now(timeout)),
        hire=lambda task: LooseCrew(task, cluster, patient, 1, None, profile),
        timeout=timeout,
        loopback_only=cluster.stays_on_one_host(),
        interfaces=options.interfaces(),
    )

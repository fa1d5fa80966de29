"""Running a task as a barrier stage, from the driver."""

import dataclasses
import sys
import threading
import time
import uuid
from typing import Any

from pyspark.sql import DataFrame, Row

from roundel._comm.channel import Message
from roundel._engines.spark import barrier_task, handoff, outcomes
from roundel._engines.spark.artifacts import for_executors
from roundel._engines.spark.cluster import Cluster
from roundel._engines.spark.layout import choose
from roundel._engines.spark.options import Options
from roundel._engines.spark.sessions import active_cluster
from roundel._job.engine import Crew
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
    return SparkCrew(task, active_cluster(), options).attend().results()


class SparkCrew(Crew):
    def __init__(self, task: Task, cluster: Cluster, options: Options, df: DataFrame | None = None) -> None:
        self._chosen = None if df is None or task.shard is None else choose(df, task.shard.columns)
        self.size = int(options.num_proc or cluster.default_size(options.timeout()))
        cluster.require_slots(self.size, options.timeout())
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
            loopback_only=not cluster.reaches_driver or cluster.is_one_host(),
            interfaces=options.interfaces(),
        )

    def wait(self) -> None:
        if self._options.verbose and self._options.verbose > 1:
            print(f"roundel: starting {self.size} barrier tasks, tagged {self._tag}", file=sys.stderr)
        stage = self._plan()
        self._action = self._cluster.start_tagged(self._tag, lambda: self._collect(stage))
        while self._rows is None:
            self.supervisor.wait(lambda: self._rows is not None, _CHECK_SECONDS)
            self._check_start()
        self._take(self._rows)

    def stop(self, cause: BaseException | None) -> None:
        try:
            if cause is not None and self._action is not None:
                self._cancel(self._action)
        finally:
            self.supervisor.close()

    def _plan(self) -> DataFrame:
        cluster, shard = self._cluster, self._task.shard
        if self._chosen is None or shard is None:
            return self._stage(cluster.session.range(0, self.size, 1, self.size))
        df, layout = self._chosen
        if cluster.feeds_barrier_stage(df, self.size):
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
            **data,
        )

        def roundel_worker(batches: handoff.Batches) -> handoff.Batches:  # the name shows in Spark's UI
            return assignment.run(batches)

        with self._cluster.workers_running(options.executable):
            return frame.mapInArrow(roundel_worker, outcomes.SCHEMA, barrier=True)

    def _collect(self, stage: DataFrame) -> None:
        try:
            self._rows = outcomes.fetch(stage, self.size, self._limit)
        except Exception as error:
            ranks = {hello["partition"]: rank for rank, hello in [*self.supervisor.hellos.items()]}
            for message in outcomes.explain(error, self.size, ranks):
                self.supervisor.inbox.put(message)
        self.supervisor.inbox.put(Message("collected"))

    def _check_start(self) -> None:
        supervisor, now = self.supervisor, time.monotonic()
        since = supervisor.board.waiting_since
        reachable = len(supervisor.links) + len(supervisor.results)
        if since is not None and now - since > OPTIONAL_DIAL_SECONDS and reachable < self.size:
            supervisor.board.give_up()
        if self._rows is not None or supervisor.hellos or not self._cluster.is_waiting_for_slots(self._tag):
            self._last_ran = now
        elif now - self._last_ran > self._options.timeout():
            raise TimeoutError(
                f"{self.size} task slots did not come free within {self._options.timeout():g} s "
                "(start_timeout); other Spark jobs are holding them, or there are not so many"
            )

    def _take(self, rows: list[Row]) -> None:
        if not rows:  # adaptive execution has dropped the whole stage
            raise ValueError(barrier_task.NO_ROWS)
        supervisor, inbox = self.supervisor, self.supervisor.inbox
        while True:  # a slow receiver of events may still be behind
            supervisor.wait(lambda: inbox.is_empty() and not supervisor.links, OPTIONAL_DIAL_SECONDS)
            if inbox.is_empty():
                break
        unheard = [rank for rank in range(self.size) if rank not in supervisor.results]
        if unheard and self._cluster.reaches_driver:
            supervisor.output.warn(f"ranks {unheard} were cut off from the driver; see the executors' logs")
        for rank, (output, result) in enumerate(outcomes.opened(rows)):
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

"""Running a task as a barrier stage, from the driver."""

import dataclasses
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from pyspark.sql import DataFrame, Row, SparkSession

from roundel._channel import Message
from roundel._engine.borrowed import project_path
from roundel._engine.output import Output
from roundel._engine.supervisor import OnEvent, Supervisor
from roundel._engine.task import Task
from roundel.spark import _columns, _handoff, _report, _results, _worker
from roundel.spark._artifacts import for_executors
from roundel.spark._cluster import Cluster
from roundel.spark._options import Options

_CHECK_SECONDS = 1.0
_CANCEL_SECONDS = 1.5
_STOP_SECONDS = 0.5


def run_task(task: Task, options: Options, session: SparkSession | None = None) -> list[Any]:
    """Run a task that takes no data, by default in the active session."""
    cluster = Cluster.active() if session is None else Cluster.of(session)
    with _Job(cluster, task, options) as job:
        return job.run(lambda: job.stage(cluster.session.range(0, job.size, 1, job.size)))


def run_on_frame(
    task: Task,
    df: DataFrame,
    columns: Sequence[str] | None,
    options: Options,
    on_event: OnEvent | None = None,
) -> list[Any]:
    """Run a task on the rows of `df`."""
    if df.isStreaming:
        raise ValueError("a streaming DataFrame has no end, so it cannot be trained on; use foreachBatch")
    cluster = Cluster.of(df.sparkSession)
    chosen, layout = _columns.choose(df, columns)
    deal = task.shard is not None and task.shard.balance

    def plan() -> DataFrame:
        if cluster.feeds_barrier_stage(chosen, job.size):
            return job.stage(chosen, schema=layout.schema, read=layout.restore)
        with cluster.workers_running(options.executable):
            pieces, read = _handoff.shuffled(chosen, layout, job.size, deal, cluster.estimate_bytes(chosen))
        return job.stage(pieces, schema=layout.schema, read=read)

    with _Job(cluster, task, options, on_event) as job:
        return job.run(plan)


class _Job:
    def __init__(
        self, cluster: Cluster, task: Task, options: Options, on_event: OnEvent | None = None
    ) -> None:
        self.size = int(options.num_proc or cluster.default_size(options.timeout()))
        cluster.require_slots(self.size, options.timeout())
        self._cluster = cluster
        self._task = task
        self._options = options
        self._tag = f"roundel-{uuid.uuid4().hex}"
        # Ranks that reach the driver send their results over their own connections, which have no limit.
        self._limit = None if cluster.reaches_driver else cluster.max_result_bytes()
        self._rows: list[Row] | None = None
        self._last_ran = time.monotonic()
        timestamps = options.prefix_output_with_timestamp
        output = Output(self.size, stdout=options.stdout, stderr=options.stderr, timestamps=timestamps)
        self._supervisor = Supervisor(
            self.size,
            output,
            loopback_only=not cluster.reaches_driver or cluster.is_one_host(),
            interfaces=options.interfaces(),
            on_event=on_event,
        )

    def __enter__(self) -> "_Job":
        return self

    def __exit__(self, *_: object) -> None:
        self._supervisor.close()

    def stage(self, frame: DataFrame, **data: Any) -> DataFrame:
        """Return the barrier stage over `frame`, which has one partition for each rank."""
        relay, options = self._supervisor.relay, self._options
        linked = self._cluster.reaches_driver
        assignment = _worker.Assignment(
            dataclasses.replace(self._task, call=for_executors(self._task.call, self._cluster.session)),
            self.size,
            relay.address if linked else None,
            relay.secret if linked else None,
            self._cluster.memory_variables() | options.worker_environment(),
            project_path(),
            options.timeout(),
            options.interfaces(),
            _results.piece_bytes(self.size, self._limit),
            **data,
        )

        def roundel_worker(batches: _handoff.Batches) -> _handoff.Batches:  # the name shows in Spark's UI
            return assignment.run(batches)

        with self._cluster.workers_running(options.executable):
            return frame.mapInArrow(roundel_worker, _results.SCHEMA, barrier=True)

    def run(self, plan: Callable[[], DataFrame]) -> list[Any]:
        if self._options.verbose and self._options.verbose > 1:
            print(f"roundel: starting {self.size} barrier tasks, tagged {self._tag}", file=sys.stderr)
        stage = plan()
        action = self._cluster.start_tagged(self._tag, lambda: self._collect(stage))
        try:
            while self._rows is None:
                self._supervisor.wait(lambda: self._rows is not None, _CHECK_SECONDS)
                self._check_start()
            return self._results(self._rows)
        except BaseException:
            # A job that is still being planned cannot be cancelled yet, hence the repetition.
            deadline = time.monotonic() + _CANCEL_SECONDS
            while action.is_alive() and time.monotonic() < deadline:
                self._cluster.cancel(self._tag)
                action.join(0.1)
            self._stop_workers()
            raise

    def _collect(self, stage: DataFrame) -> None:
        try:
            self._rows = _results.fetch(stage, self.size, self._limit)
        except Exception as error:
            ranks = {hello["partition"]: rank for rank, hello in [*self._supervisor.hellos.items()]}
            for message in _report.explain(error, self.size, ranks):
                self._supervisor.inbox.put(message)
        self._supervisor.inbox.put(Message("collected"))

    def _check_start(self) -> None:
        supervisor, now = self._supervisor, time.monotonic()
        since = supervisor.board.waiting_since
        reachable = len(supervisor.links) + len(supervisor.results)
        if since is not None and now - since > _worker.DIAL_SECONDS and reachable < self.size:
            supervisor.board.give_up()
        if self._rows is not None or supervisor.hellos or not self._cluster.is_waiting_for_slots(self._tag):
            self._last_ran = now
        elif now - self._last_ran > self._options.timeout():
            raise TimeoutError(
                f"{self.size} task slots did not come free within {self._options.timeout():g} s "
                "(start_timeout); other Spark jobs are holding them, or there are not so many"
            )

    def _results(self, rows: list[Row]) -> list[Any]:
        if not rows:  # adaptive execution has dropped the whole stage
            raise ValueError(_worker.NO_ROWS)
        supervisor, inbox = self._supervisor, self._supervisor.inbox
        while True:  # a slow receiver of events may still be behind
            supervisor.wait(lambda: inbox.is_empty() and not supervisor.links, _worker.DIAL_SECONDS)
            if inbox.is_empty():
                break
        unheard = [rank for rank in range(self.size) if rank not in supervisor.results]
        if unheard and self._cluster.reaches_driver:
            supervisor.output.warn(f"ranks {unheard} were cut off from the driver; see the executors' logs")
        results = []
        for rank, (output, result) in enumerate(_results.opened(rows)):
            for stream, data in output:
                supervisor.output.write(rank, stream, data)
            results.append(pickle.loads(result or supervisor.results.pop(rank)[0]))
        return results

    def _stop_workers(self) -> None:
        """Spark would take seconds to end them, and the next job would wait for their slots."""
        supervisor = self._supervisor
        supervisor.drain(lambda: True, _STOP_SECONDS)
        for link in supervisor.links.values():
            link.send(Message("stop"))
        supervisor.drain(lambda: not supervisor.links, _STOP_SECONDS)

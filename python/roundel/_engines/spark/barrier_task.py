"""One rank, as a task of the barrier stage, or as one that stands in for that (see loose.py).

The link to the driver makes things quick, but the job does not depend on it: without it, as always
under Spark Connect, results and output travel as the stage's rows, a failure as the task's exception, and
rank 0's address by allGather.
"""

import contextlib
import dataclasses
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark import BarrierTaskContext, TaskContext

from roundel._comm import settings
from roundel._comm.channel import Message
from roundel._comm.launchers.board import ask_board
from roundel._comm.objects import broadcast_object
from roundel._engines.spark import loose, outcomes
from roundel._engines.spark.gathering import Gathering, LateLaunch
from roundel._engines.spark.handoff import Batches, Reader
from roundel._engines.spark.outcomes import Transcript, failure_text
from roundel._errors import HorovodInternalError
from roundel._job import resources, worker
from roundel._job.environment import LOOPBACK, rank_variables, spoiling_credentials, with_master
from roundel._job.failure import BLAME_SECONDS, Failure, InputError
from roundel._job.link import OPTIONAL_DIAL_SECONDS, Link
from roundel._job.ports import reserved_port
from roundel._job.reused_process import output_sent_to, process_state, torch_group_ended
from roundel._job.task import Task

NO_ROWS = "the data has zero rows"

SPARK_REPORT_SECONDS = 5.0  # only Spark knows why it broke off a rank's rows
_TASKS_START_SECONDS = 600.0  # Spark starts them together, but a cold Python worker can be slow


@dataclasses.dataclass(frozen=True)
class Assignment:
    """What the driver sends to every task."""

    task: Task
    size: int
    relay: str | None  # None if the driver is out of reach
    secret: str | None = dataclasses.field(repr=False)  # the relay's
    env: Mapping[str, str] = dataclasses.field(repr=False)
    path: Sequence[str]
    start_timeout: float
    interfaces: Sequence[str]
    piece_bytes: int
    is_loose: bool
    schema: pa.Schema | None = None
    read: Reader | None = None

    def run(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        context: Any = TaskContext.get() if self.is_loose else BarrierTaskContext.get()
        if not self.is_loose:
            hosts = [info.address.rpartition(":")[0] for info in context.getTaskInfos()]
            seat = _Seat(self, batches, context, hosts, len(set(hosts)) == 1 and _is_own(hosts[0]))
        elif met := loose.arrive(self.relay or "", self.secret or "", context.partitionId()):
            seat = _Seat(self, batches, context, met["hosts"], met["one_host"])
        else:
            return
        result = seat.run()
        yield from outcomes.rows_of(seat.rank, seat.transcript.pieces(), result, self.piece_bytes)


def order_of_partitions(hosts: Sequence[str], by_host: bool) -> list[int]:
    """Return the partition that each rank has."""
    partitions = range(len(hosts))
    return (
        sorted(partitions, key=lambda partition: hosts.index(hosts[partition])) if by_host else [*partitions]
    )


def _is_own(host: str) -> bool:
    """Executors behind one NAT all report its address, which none of them has."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


class _Seat(worker.Seat):
    owns_process = False

    def __init__(
        self, assignment: Assignment, batches: Batches, context: Any, hosts: list[str], one_host: bool
    ) -> None:
        self._job = assignment
        self._batches = batches
        self._context = context
        self.link = None
        self._input_failed = False
        self._own_port: int | None = None
        # With data the rank is the partition, so that the batches do not depend on where tasks are placed.
        partitions = order_of_partitions(hosts, by_host=assignment.read is None)
        self._hosts = [hosts[partition] for partition in partitions]
        self.rank = partitions.index(self._context.partitionId())
        self._place = rank_variables(self._hosts)[self.rank]
        self.transcript = Transcript()
        barrier: Any = loose.NoBarrier() if assignment.is_loose else context
        self._gathering = Gathering(barrier, self.rank, assignment.secret, assignment.start_timeout)
        self.launch = LateLaunch(
            rank=self.rank,
            size=assignment.size,
            share_address=self._share_address,
            one_host=one_host,
            start_timeout=assignment.start_timeout,
            interfaces=assignment.interfaces,
            gathers=True,
            find_secret=self._gathering.secret,
        )

    def run(self) -> bytes:
        """Return the pickled result, or nothing if the driver has it already."""
        self._connect()
        try:
            result = worker.work(self._job.task, self)
        except BaseException as error:
            if self._input_failed:
                raise  # Spark broke off the input, and knows why
            failure = Failure.from_exception(self.rank, error)
            if failure.blames is not None:
                time.sleep(
                    BLAME_SECONDS
                )  # Spark reports only the first task to fail, which should be the peer
            raise RuntimeError(failure_text(failure, self.transcript)) from None
        return (
            b"" if self.link is not None and self.link.result_arrived else bytes(result.in_one_piece().data)
        )

    def _connect(self) -> None:
        job, place = (
            self._job,
            {"partition": self._context.partitionId(), "task": self._context.taskAttemptId()},
        )
        if job.relay is not None and job.secret is not None:
            with contextlib.suppress(HorovodInternalError):
                self.link = Link(job.relay, job.secret, is_optional=True, rank=self.rank, **place)
                self.link.watch()
        self.transcript.link = self.link

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        job = self._job
        if len(self._hosts) != job.size:  # adaptive execution does away with a shuffle that turns out empty
            raise InputError(NO_ROWS)
        kept = spoiling_credentials(job.env)
        with contextlib.ExitStack() as stack:
            stack.enter_context(process_state(self._variables(kept), job.path))
            stack.enter_context(output_sent_to(self.transcript))
            if kept:
                print(f"roundel: this executor keeps its own {', '.join(kept)}", file=sys.stderr)
            if self.link is not None:
                self.link.start_pulse()
            stack.enter_context(torch_group_ended())
            if self.rank == 0:
                self._own_port = stack.enter_context(reserved_port(settings.port_range()))
            yield
        for _ in self._input():  # Spark reuses only a worker that has read all its input
            pass
        if job.relay is None and job.size > 1:
            self._gathering.leave()

    def _variables(self, kept: Sequence[str]) -> dict[str, str]:
        gpu = self._context.resources().get("gpu")
        assigned = {resources.ASSIGNED: gpu.addresses[0]} if gpu and gpu.addresses else {}
        return {
            **assigned,
            **{name: value for name, value in self._job.env.items() if name not in kept},
            **self._place,
        }

    def prepare(self) -> None:
        """Give every rank the port that rank 0 has found."""
        job, port = self._job, str(self._own_port or "")
        if job.task.shard is not None:
            port = broadcast_object(port, 0, "spark.master_port")  # an allGather would take a second
        elif job.size > 1:
            wait = max(job.start_timeout, _TASKS_START_SECONDS)
            port = self._ask_driver(port, wait) or self._gathering.share_port(port, wait)
        address = LOOPBACK if len(set(self._hosts)) == 1 else self._hosts[0].strip("[]")
        os.environ.update(with_master(self._place, address, int(port), job.env))

    def _input(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._batches
        except Exception as error:
            self._input_failed = True
            if self.link is not None:
                self.link.send(Message("report follows", seconds=SPARK_REPORT_SECONDS))
                self.link.close()  # so that this rank makes no report of its own
            # Arrow's own error can be a ValueError, which the other ranks would report as bad data.
            raise ConnectionError(f"Spark broke off the rows: {error}") from error

    def rows(self) -> pa.RecordBatchReader:
        assert self._job.read is not None
        return pa.RecordBatchReader.from_batches(self._job.schema, self._job.read(self._input()))

    def _share_address(self, address: str) -> str:
        return self._ask_driver(address, self._job.start_timeout) or self._gathering.share_address(address)

    def _ask_driver(self, text: str, timeout: float) -> str | None:
        """Return rank 0's `text`, or None if the ranks have to pass it through Spark."""
        job = self._job
        if job.relay is not None and self.link is not None and self.link.connected:
            try:
                return ask_board(
                    job.relay, self._gathering.secret(), self.rank, text, OPTIONAL_DIAL_SECONDS, timeout
                )
            except HorovodInternalError as error:
                if error.rank is not None:
                    raise
                self.link.close()  # which makes the driver send the other ranks to allGather too
        return None

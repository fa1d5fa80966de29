"""One rank, as a task of the barrier stage.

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

import pyarrow as pa
from pyspark import BarrierTaskContext

from roundel._channel import Message
from roundel._engine import gpus
from roundel._engine.borrowed import output_sent_to, process_state, torch_group_ended
from roundel._engine.environment import LOOPBACK, rank_variables, spoiling_credentials, with_master
from roundel._engine.failure import BLAME_SECONDS, Failure, InputError
from roundel._engine.link import Link
from roundel._engine.ports import reserved_port
from roundel._engine.task import Task
from roundel._errors import HorovodInternalError
from roundel._runtime import settings
from roundel._runtime.launchers.board import ask_board
from roundel._runtime.objects import broadcast_object
from roundel.spark import _results
from roundel.spark._gathering import Gathering, LateLaunch
from roundel.spark._handoff import Batches, Reader
from roundel.spark._report import Transcript, failure_text

DIAL_SECONDS = 3.0
NO_ROWS = "the data has zero rows"

_REPLY_SECONDS = 10.0
_SPARK_REPORT_SECONDS = 5.0  # only Spark knows why it broke off a rank's rows
_STALLED_LINK_MILLISECONDS = 60_000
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
    schema: pa.Schema | None = None
    read: Reader | None = None

    def run(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        rank = _Rank(self, batches)
        result = rank.run()
        yield from _results.rows_of(rank.rank, rank.transcript.pieces(), result, self.piece_bytes)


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


class _Rank:
    def __init__(self, assignment: Assignment, batches: Batches) -> None:
        self._job = assignment
        self._batches = batches
        self._context = BarrierTaskContext.get()
        self._link: Link | None = None
        self._input_error: BaseException | None = None
        hosts = [info.address.rpartition(":")[0] for info in self._context.getTaskInfos()]
        # With data the rank is the partition, so that the batches do not depend on where tasks are placed.
        partitions = order_of_partitions(hosts, by_host=assignment.read is None)
        self._hosts = [hosts[partition] for partition in partitions]
        self.rank = partitions.index(self._context.partitionId())
        self._place = rank_variables(self._hosts)[self.rank]
        self.transcript = Transcript()
        self._gathering = Gathering(self._context, self.rank, assignment.secret, assignment.start_timeout)

    def run(self) -> bytes:
        """Return the pickled result, or nothing if the driver has it already."""
        self._connect()
        self.transcript.link = self._link
        try:
            result = self._perform()
        except BaseException as error:
            if self._input_error is not None:
                raise  # Spark broke off the input, and knows why
            raise self._report(Failure.from_exception(self.rank, error)) from None
        else:
            if self._link is not None:
                self._link.succeed([result], _REPLY_SECONDS)
            return b"" if self._link is not None and self._link.result_arrived else result
        finally:
            if self._link is not None:
                self._link.close()

    def _connect(self) -> None:
        job, partition = self._job, self._context.partitionId()
        if job.relay is None or job.secret is None:
            return
        with contextlib.suppress(HorovodInternalError):
            self._link = Link(job.relay, job.secret, DIAL_SECONDS, rank=self.rank, partition=partition)
            stall = (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_LINK_MILLISECONDS)
            self._link.channel.socket.setsockopt(*stall)
            self._link.watch()

    def _perform(self) -> bytes:
        job = self._job
        if len(self._hosts) != job.size:  # adaptive execution does away with a shuffle that turns out empty
            raise InputError(NO_ROWS)
        one_host = len(set(self._hosts)) == 1 and _is_own(self._hosts[0])
        kept = spoiling_credentials(job.env)
        launch = LateLaunch(
            rank=self.rank,
            size=job.size,
            share_address=self._share_address,
            one_host=one_host,
            start_timeout=job.start_timeout,
            interfaces=job.interfaces,
            gathers=True,
            find_secret=self._gathering.secret,
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(process_state(self._variables(kept), job.path))
            stack.enter_context(output_sent_to(self.transcript))
            if kept:
                print(f"roundel: this executor keeps its own {', '.join(kept)}", file=sys.stderr)
            if self._link is not None:
                self._link.start_pulse(survives_cut=True)
            stack.enter_context(torch_group_ended())
            port = stack.enter_context(reserved_port(settings.port_range())) if self.rank == 0 else None
            result = job.task.perform(launch, self._link, self._open_data, lambda: self._set_master(port))
        for _ in self._input():  # Spark reuses only a worker that has read all its input
            pass
        if job.relay is None and job.size > 1:
            self._gathering.leave()
        return result

    def _variables(self, kept: Sequence[str]) -> dict[str, str]:
        gpu = self._context.resources().get("gpu")
        assigned = {gpus.ASSIGNED: gpu.addresses[0]} if gpu and gpu.addresses else {}
        return {
            **assigned,
            **{name: value for name, value in self._job.env.items() if name not in kept},
            **self._place,
        }

    def _set_master(self, own_port: int | None) -> None:
        """Give every rank the port that rank 0 has found."""
        job, port = self._job, str(own_port or "")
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
            self._input_error = error
            if self._link is not None:
                self._link.send(Message("report follows", seconds=_SPARK_REPORT_SECONDS))
            # Arrow's own error can be a ValueError, which the other ranks would report as bad data.
            raise ConnectionError(f"Spark broke off the rows: {error}") from error

    def _open_data(self) -> pa.RecordBatchReader:
        assert self._job.read is not None
        return pa.RecordBatchReader.from_batches(self._job.schema, self._job.read(self._input()))

    def _share_address(self, address: str) -> str:
        return self._ask_driver(address, self._job.start_timeout) or self._gathering.share_address(address)

    def _ask_driver(self, text: str, timeout: float) -> str | None:
        """Return rank 0's `text`, or None if the ranks have to pass it through Spark."""
        job = self._job
        if job.relay is not None and self._link is not None and self._link.connected:
            try:
                return ask_board(job.relay, self._gathering.secret(), self.rank, text, DIAL_SECONDS, timeout)
            except HorovodInternalError as error:
                if error.rank is not None:
                    raise
                self._link.close()  # which makes the driver send the other ranks to allGather too
        return None

    def _report(self, failure: Failure) -> Exception:
        """Tell the driver, which then ends this process. Failing that, return what Spark should carry."""
        if self._link is not None:
            self._link.fail(failure, _REPLY_SECONDS)
        if failure.blames is not None:
            time.sleep(BLAME_SECONDS)  # Spark reports only the first task to fail, which should be the peer
        return RuntimeError(failure_text(failure, self.transcript))

"""Sending a DataFrame's rows from Spark's tasks to receivers outside Spark, as Arrow streams."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from roundel._comm.channel import Channel, Message
from roundel._engines.spark.handoff import Batches
from roundel._engines.spark.layout import Layout, choose
from roundel._errors import HorovodInternalError

_BLOCK_BYTES = 16 << 20
_DIAL_SECONDS = 30.0
_ANSWER_SECONDS = 600.0  # a full object store first spills to disk
_SENT = "target long, partition long, number long, name string, rows long"


class Sent(NamedTuple):
    target: int
    partition: int
    number: int
    name: str  # differs between attempts of a task
    rows: int


def send_rows(df: DataFrame, doors: Sequence[tuple[str, str]]) -> tuple[pa.Schema, list[Sent]]:
    """Deal blocks round `doors`, each an address and its secret. Return the schema, and what was sent."""
    chosen, layout = choose(df, None)
    sender = _Sender(layout, doors, _BLOCK_BYTES)

    def roundel_sender(batches: Batches) -> Batches:  # the name shows in Spark's UI
        return sender.run(batches)

    listed = chosen.mapInArrow(roundel_sender, _SENT)
    return layout.schema, sorted(Sent(*row) for row in listed.collect())


@dataclasses.dataclass(frozen=True)
class _Sender:
    layout: Layout
    doors: Sequence[tuple[str, str]] = dataclasses.field(repr=False)
    block_bytes: int

    def run(self, batches: Batches) -> Batches:
        context = TaskContext.get()
        assert context is not None
        partition = context.partitionId()
        for number, block in enumerate(self._blocks(batches)):
            target, name = (partition + number) % len(self.doors), f"{context.taskAttemptId()}-{number}"
            self._send(*self.doors[target], name, block)
            yield pa.RecordBatch.from_pylist([Sent(target, partition, number, name, len(block))._asdict()])

    def _blocks(self, batches: Batches) -> Iterator[pa.Table]:
        held, size = [], 0
        for batch in filter(len, self.layout.restore(batches)):
            held.append(batch)
            size += batch.nbytes
            if size >= self.block_bytes:
                yield pa.Table.from_batches(held)
                held, size = [], 0
        if held:
            yield pa.Table.from_batches(held)

    @staticmethod
    def _send(address: str, secret: str, name: str, block: pa.Table) -> None:
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, block.schema) as writer:
            writer.write_table(block)
        try:
            channel = Channel.dial(address, secret.encode(), _DIAL_SECONDS)
        except HorovodInternalError as error:
            raise ConnectionError(f"this executor cannot reach Ray ({error}); give an fs_directory") from None
        with contextlib.closing(channel):
            channel.socket.settimeout(_ANSWER_SECONDS)
            channel.send(Message("block", [memoryview(stream.getvalue())], name=name))
            answer = channel.receive()
        if answer is None or answer.kind != "kept":
            reason = "the connection was lost" if answer is None else answer["reason"]
            raise ConnectionError(f"Ray did not take a block of rows: {reason}")

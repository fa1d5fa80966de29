"""Results, output and failures that travel through Spark, for want of a link to the driver.

Results and output are the barrier stage's rows. `spark.driver.maxResultSize` limits what one query brings, so
the executors keep those, and the driver fetches them in as many queries as that takes.
"""

import collections
import contextlib
import dataclasses
import io
import itertools
import json
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as sql

from roundel._comm.channel import Message
from roundel._engines.spark.cluster import ADVICE_ON_SLOTS
from roundel._errors import WorkerError
from roundel._job.failure import Failure
from roundel._job.link import Link

SCHEMA = "rank long, number long, pieces long, piece binary"

Printed = Sequence[tuple[str, bytes]]  # each piece with its stream

_LARGEST_PIECE = 32 << 20
_HEADROOM = 2  # Spark also counts each task's metrics
_MARK = "Roundel worker failure: "
_KEPT_BYTES = 1 << 20
_BYTES_WITH_A_FAILURE = 8 << 10
_OMISSION = b"roundel: earlier output is left out; the executor's log has all of it\n"
_FAILED_TASK = re.compile(r"barrier task ResultTask\(\d+, (\d+)\) finished unsuccessfully\.\s*(.*)")
_DEATH = re.compile("exited unexpectedly|ExecutorLostFailure|TaskResultLost|TaskKilled|Checkpoint block")


def piece_bytes(size: int, limit: int | None) -> int:
    """Return a size at which one query can bring a piece from every rank."""
    return _LARGEST_PIECE if limit is None else max(min(limit // _HEADROOM // size, _LARGEST_PIECE), 1)


def rows_of(rank: int, output: Printed, result: bytes, step: int) -> Iterator[pa.RecordBatch]:
    """On a worker: yield at least one row."""
    whole = pickle.dumps(output) + result
    starts = range(0, len(whole), step)
    for number, start in enumerate(starts):
        row = {"rank": rank, "number": number, "pieces": len(starts), "piece": whole[start : start + step]}
        yield pa.RecordBatch.from_pylist([row])


def fetch(stage: DataFrame, size: int, limit: int | None) -> list[Row]:
    """Run the stage once, and return all its rows."""
    if limit is None:
        return stage.collect()
    kept = stage.localCheckpoint(eager=False)  # a cache would run the stage again if it lost a block
    rows = kept.where("number = 0").collect()
    wanted = [number * size + row.rank for row in rows for number in range(1, row.pieces)]
    at_once = max(limit // _HEADROOM // piece_bytes(size, limit), 1)
    for first in range(0, len(wanted), at_once):
        rows += kept.where(
            sql.expr(f"number * {size} + rank").isin(wanted[first : first + at_once])
        ).collect()
    return rows


def opened(rows: Sequence[Row]) -> Iterator[tuple[int, Printed, memoryview]]:
    """Yield each rank with its output and its pickled result."""
    ordered = sorted(rows, key=lambda row: (row.rank, row.number))
    for rank, own in itertools.groupby(ordered, lambda row: row.rank):
        whole = b"".join(row.piece for row in own)
        output = pickle.load(file := io.BytesIO(whole))
        yield rank, output, memoryview(whole)[file.tell() :]


class Transcript:
    """The end of what a rank has printed and could not send."""

    def __init__(self) -> None:
        self.link: Link | None = None
        self._pieces: collections.deque[tuple[str, bytes]] = collections.deque()
        self._held = 0

    def send(self, message: Message) -> bool:
        """Send output over the link, or else keep it and return False."""
        if self.link is not None and self.link.send(message):
            return True
        data = bytes(message.blobs[0])
        self._pieces.append((message["stream"], data))
        self._held += len(data)
        while self._held - len(self._pieces[0][1]) > _KEPT_BYTES:
            self._held -= len(self._pieces.popleft()[1])
        return False

    def pieces(self, limit: int = _KEPT_BYTES) -> list[tuple[str, bytes]]:
        """Return the last `limit` bytes, with the stream of each piece."""
        excess = self._held - limit
        kept = [("stderr", _OMISSION)] if excess > 0 else []
        for stream, data in self._pieces:
            if excess < len(data):
                kept.append((stream, data[max(excess, 0) :]))
            excess -= len(data)
        return kept


def failure_text(failure: Failure, transcript: Transcript) -> str:
    """Return the text of the exception for a task to raise."""
    output = [(stream, data.decode("latin-1")) for stream, data in transcript.pieces(_BYTES_WITH_A_FAILURE)]
    return _MARK + json.dumps({"failure": dataclasses.asdict(failure), "output": output})


def explain(
    error: Exception, size: int, ranks: Mapping[int, int], partition: int | None = None
) -> list[Message]:
    """Turn Spark's error into messages for the supervisor. `ranks` are by partition, where they differ.

    `partition` is given if the job had only that one's task.
    """
    text = str(error)
    if (start := text.find(_MARK + "{")) >= 0:
        with contextlib.suppress(json.JSONDecodeError):  # a Connect server can be set to cut errors short
            report, _ = json.JSONDecoder().raw_decode(text, start + len(_MARK))
            failure = Failure(**report["failure"])
            output = [
                Message("output", [data.encode("latin-1")], rank=failure.rank, stream=stream)
                for stream, data in report["output"]
            ]
            return [*output, failure.passed_on().message()]
    if partition is not None and _DEATH.search(text):
        return [
            Failure(
                ranks.get(partition, partition), f"died, and Spark reports:\n{_less_frames(text)}"
            ).message()
        ]
    if match := _FAILED_TASK.search(text):
        died = _DEATH.search(match[2])
        report = f"{'died' if died else 'failed'}, and Spark reports:\n{_less_frames(text[match.start(2) :])}"
        return [Failure(ranks.get(int(match[1]), int(match[1])), report, raised=not died).message()]
    if "failed barrier ResultStage" in text and "FetchFailed" in text:
        lost = WorkerError(f"rows were lost on their way to a rank, and Spark reports:\n{_less_frames(text)}")
        lost._was_lost = True
        return [Message("error", error=lost)]
    if "SPARK-24819" in text:  # Spark's own check, which it repeats for ten minutes
        refusal = ValueError(f"num_proc is {size}, but Spark has fewer task slots, and {ADVICE_ON_SLOTS}")
        refusal.__cause__, error = error, refusal
    return [Message("error", error=error)]  # the job failed before the barrier stage


def _less_frames(text: str) -> str:
    """Drop the JVM's stack frames."""
    return re.sub(r"(?m)^\s+(at |\.\.\. ).*\n?", "", text).strip()

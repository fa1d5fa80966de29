"""The engine for a Frame. The driver reads its metadata, and leaves the rows to the ranks."""

import os
from typing import Any

import pyarrow as pa

from roundel._comm import state
from roundel._data.peers import Peers, Steps
from roundel._engines.local.crew import TaskCrew, offer_here, parts_of
from roundel._engines.local.hosts import count_slots, place_ranks
from roundel._engines.local.processes import Placement
from roundel._engines.vineyard import arrays
from roundel._engines.vineyard.catalog import Chunk, common_schema
from roundel._engines.vineyard.draft import Draft, drafted
from roundel._engines.vineyard.frame import Frame, id_text
from roundel._engines.vineyard.reader import Reader, VineyardPart, chunks_of
from roundel._job.engine import Crew, Engine, Offer, Source, Workers
from roundel._job.prediction import Predict
from roundel._job.resources import usable_cores
from roundel._job.task import Task


class VineyardEngine(Engine):
    def schema(self, source: Source) -> pa.Schema:
        return VineyardPart(source.df, None).schema()

    def start(self, task: Task, source: Source, workers: Workers) -> Crew:
        placement = _placement(source.df, workers)

        def split(each: Source, columns: Any) -> list[VineyardPart]:
            chunks = chunks_of(each.df)
            common_schema(chunks, columns)  # a misspelt column need not wait for the workers
            if not any(chunk.rows for chunk in chunks):
                raise ValueError("the data has zero rows")
            return [VineyardPart(each.df, columns, chunks)] * placement.size

        return TaskCrew(task, placement, parts=parts_of(source, task, split))

    def offer(self, source: Source, workers: Workers) -> Offer | None:
        return offer_here(workers) if source.df._hosts is None else None

    def transform(self, source: Source, predict: Predict) -> Frame:
        """Each new chunk lies beside one of the frame's, and shares its columns."""
        frame = source.df
        chunks = [chunk for chunk in chunks_of(frame) if chunk.rows]
        if frame._hosts is None:
            made = _predict(frame, chunks, predict, Peers())
        else:
            task = Task.of(_predict_on_rank, (frame, chunks, predict))
            made = TaskCrew(task, _placement(frame, Workers())).attend().results()[0]
        return Frame(id_text(made), socket=frame._socket, hosts=frame._hosts)


def _placement(frame: Frame, workers: Workers) -> Placement:
    hosts = frame._hosts
    size = workers.size(lambda: usable_cores() if hosts is None else count_slots(hosts))
    return Placement(place_ranks(size, hosts))


def _predict_on_rank(frame: Frame, chunks: list[Chunk], predict: Predict) -> int:
    state.init()
    return _predict(frame, chunks, predict, Peers.current())


def _predict(frame: Frame, chunks: list[Chunk], predict: Predict, peers: Peers) -> int:
    def steps(draft: Draft) -> Steps[int]:
        reader, placed = Reader(frame), predict.on_gpu(os.environ.get("LOCAL_RANK", "0"))
        own = {}
        for place, _, _ in (yield from reader.divide(chunks, peers, whole=True)):
            instance, meta = reader.open(chunks[place])
            features = arrays.read(meta, predict.columns, instance.blobs(meta), mapped=True)
            predictions = dict(zip(predict.fields.names, placed(features), strict=True))
            own[place] = draft.extended(instance, meta, predictions, place)
        made = dict(sorted(item for theirs in (yield own) for item in theirs.items()))
        return int((yield draft.collection(reader.home, [*made.values()]) if peers.rank == 0 else None)[0])

    return drafted(steps, peers)


ENGINE = VineyardEngine()

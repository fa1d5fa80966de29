"""A fit's history as TensorBoard scalars."""

import importlib.util
import io
import posixpath
import time
import uuid
from typing import Any

from roundel._fit.stores.store import FilesystemStore

_SIDES = {"train": "train", "validation": "val"}


class Log:
    """One event file for each fit. It is small, so it is rewritten whole: object stores cannot append."""

    def __init__(self, store: FilesystemStore, folder: str, first_epoch: int) -> None:
        self._store = store
        # TensorBoard reads the files in the order of their names, and drops steps that come too early.
        self._path = posixpath.join(folder, f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}")
        self._first_epoch = first_epoch
        self._records = io.BytesIO()

    @staticmethod
    def is_available() -> bool:
        return importlib.util.find_spec("tensorboard") is not None

    def add(self, entry: dict[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=self._first_epoch + entry["epoch"])
        for side in _SIDES.keys() & entry.keys():
            for name, value in scalars_of(entry[side]).items():
                event.summary.value.add(tag=f"{_SIDES[side]}/{name}", simple_value=value)
        RecordWriter(self._records).write(event.SerializeToString())
        self._store._write(self._path, self._records.getvalue())


def scalars_of(summary: dict[str, Any]) -> dict[str, float]:
    """Return the loss and the metrics in one side of a history entry, by name."""
    metrics = {name: value for group in summary["all_metrics"] for name, value in group.items()}
    return {"loss": summary["loss"], **metrics} if "loss" in summary else metrics

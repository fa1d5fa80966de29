"""A fit's history as TensorBoard scalars, and as curves."""

import importlib.util
import io
import math
import posixpath
import time
import uuid
from collections.abc import Mapping
from typing import Any

from roundel._fit.stores.store import FilesystemStore

_SIDES = {"train": "train", "validation": "val"}
Curves = dict[str, dict[int, float]]  # by label, then by epoch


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


def losses_in(history: Any) -> Curves:
    """Take a list of epochs, or Keras's dict of lists."""
    if isinstance(history, Mapping):
        names = {"train": "loss", "validation": "val_loss"}
        return {side: dict(enumerate(history[name], 1)) for side, name in names.items() if name in history}
    curves: Curves = {}
    for entry in history or ():
        for side in (side for side in ("train", "validation") if side in entry):
            figures = scalars_of(entry[side])
            if "loss" in figures:
                losses = {side: figures["loss"]}
            else:  # a Lightning module chooses the names
                losses = {name: value for name, value in figures.items() if "loss" in name.lower()}
            for label, value in losses.items():
                if math.isfinite(value) and not label.endswith("_step"):
                    curves.setdefault(label, {})[entry["epoch"] + 1] = value
    return curves


def draw(curves: Curves, ax: Any) -> Any:
    if not curves:
        raise ValueError("history has no loss to plot")
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError("plot_loss needs Matplotlib: pip install matplotlib") from error
    if ax is None:
        _, ax = pyplot.subplots()
    for label, losses in curves.items():
        ax.plot(list(losses), list(losses.values()), marker=".", label=label.replace("$", r"\$"))
    ax.set(xlabel="epoch", ylabel="loss")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.legend()
    return ax

"""What every checkpoint records, whatever the framework, and how one gets from rank 0 into the store."""

import contextlib
import dataclasses
import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from typing import Any

from roundel._estimator.passes import Place
from roundel._estimator.store import FilesystemStore, Store

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come, over all its fits."""

    seed: int
    epochs: int = 0
    place: Place = Place()  # in the training rows

    def to_json(self) -> str:
        return json.dumps(
            {"format": FORMAT, "seed": self.seed, "epochs": self.epochs, **self.place._asdict()}
        )

    @classmethod
    def from_json(cls, text: str) -> "Position":
        record = json.loads(text)
        if record["format"] > FORMAT:
            raise ValueError(
                f"it has format {record['format']}, and this release of Roundel reads up to format {FORMAT}"
            )
        place = Place(*(int(record[name]) for name in Place._fields))
        return cls(int(record["seed"]), int(record["epochs"]), place)


def as_store(store: Any) -> FilesystemStore:
    """Check the `store` parameter."""
    if isinstance(store, str | os.PathLike):
        return Store.create(store)
    if not isinstance(store, FilesystemStore):
        raise ValueError(f"store must be a path or a store such as LocalStore(path), not {store!r}")
    return store


@dataclasses.dataclass(frozen=True)
class CheckpointFile:
    """The checkpoint of one run in a store."""

    store: FilesystemStore
    path: str
    marker: str  # a file beside it that exists during this fit: a worker that sees it shares the store

    @classmethod
    def of(cls, store: Any, run_id: str) -> "CheckpointFile | None":
        """Locate the checkpoint, given the `store` parameter. Return None if none is to be kept."""
        if store is None:
            return None
        store = as_store(store)
        folder = store.get_checkpoint_path(run_id)
        if folder is None:
            return None
        marker = posixpath.join(folder, f".fitting-{uuid.uuid4().hex}")
        return cls(store, posixpath.join(folder, store.get_checkpoint_filename()), marker)

    def read(self) -> bytes | None:
        """Return the checkpoint, or None if there is none. One that cannot be read is an error."""
        try:
            return self.store.read(self.path)
        except FileNotFoundError:
            return None

    def write(self, checkpoint: bytes) -> None:
        self.store._write(self.path, checkpoint)

    def write_beside(self, name: str, contents: bytes | None) -> None:
        """Replace another file in the run's folder, or remove it given None."""
        path = posixpath.join(posixpath.dirname(self.marker), name)
        if contents is None:
            self.store._remove(path)
        else:
            self.store._write(path, contents)

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        """Keep the marker in place, on the driver. A store that cannot be written fails here, early."""
        self.store.write_text(self.marker, "")
        try:
            yield
        finally:
            self.store._remove(self.marker)

    def is_shared(self) -> bool:
        """Return whether this process sees the store that the driver sees."""
        return self.store.exists(self.marker)

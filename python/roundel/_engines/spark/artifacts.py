"""Large pickles on their way to the executors. Under Spark Connect, a plan must fit in one message."""

import copy
import dataclasses
import hashlib
import os
import tempfile
import weakref
from typing import Any

from pyspark.sql import SparkSession

from roundel._engines.spark.sessions import is_connect
from roundel._pickling import Pickled

_LARGEST_IN_A_PLAN = 16 << 20

_sent: weakref.WeakKeyDictionary[SparkSession, set[str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Artifact:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _read, (self.name,)


def for_executors(pickled: Pickled, session: SparkSession) -> Pickled:
    """Return something that is `pickled` once an executor has unpickled it."""
    if sum(map(len, pickled.blobs())) <= _LARGEST_IN_A_PLAN or not is_connect(session):
        return pickled
    pickled = pickled.in_one_piece()
    name = f"roundel-{hashlib.sha256(pickled.data).hexdigest()}"
    if name not in _sent.setdefault(session, set()):
        with tempfile.TemporaryDirectory() as folder:
            with open(path := os.path.join(folder, name), "wb") as file:
                file.write(pickled.data)
            session.addArtifact(path, file=True)
        _sent[session].add(name)
    stand_in: Any = copy.copy(pickled)
    stand_in.data = _Artifact(name)
    return stand_in  # type: ignore[no-any-return]


def _read(name: str) -> bytes:
    from pyspark import SparkFiles

    with open(SparkFiles.get(name), "rb") as file:
        return file.read()

"""Large pickles on their way to the executors. Under Spark Connect, a plan must fit in one message."""

import dataclasses
import hashlib
import os
import tempfile
import weakref
from typing import Any

from pyspark.sql import SparkSession

from roundel.spark._cluster import is_connect

_LARGEST_IN_A_PLAN = 16 << 20

_sent: weakref.WeakKeyDictionary[SparkSession, set[str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Artifact:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _read, (self.name,)


def for_executors(pickled: bytes, session: SparkSession) -> Any:
    """Return something that is these bytes once an executor has unpickled it."""
    if len(pickled) <= _LARGEST_IN_A_PLAN or not is_connect(session):
        return pickled
    name = f"roundel-{hashlib.sha256(pickled).hexdigest()}"
    if name not in _sent.setdefault(session, set()):
        with tempfile.TemporaryDirectory() as folder:
            with open(path := os.path.join(folder, name), "wb") as file:
                file.write(pickled)
            session.addArtifact(path, file=True)
        _sent[session].add(name)
    return _Artifact(name)


def _read(name: str) -> bytes:
    from pyspark import SparkFiles

    with open(SparkFiles.get(name), "rb") as file:
        return file.read()

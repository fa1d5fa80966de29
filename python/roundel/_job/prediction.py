"""What every engine's `transform` is given, and what several of them do with it."""

import collections
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import pyarrow as pa

_MAX_LOADED = 3

_loaded: collections.OrderedDict[Hashable, "Predict"] = collections.OrderedDict()
_loading = threading.Lock()


class Predict(Protocol):
    """Turns a table that has `columns` into an array for each of `fields`. It can be pickled."""

    @property
    def columns(self) -> list[str]: ...

    @property
    def fields(self) -> pa.Schema: ...

    @property
    def use_gpu(self) -> bool | None:
        """Whether an engine that must ask for a GPU should. None if it has enough."""

    def on_gpu(self, address: str) -> "Predict":
        """Return one that uses the GPU which an engine has given, if it can."""

    def __call__(self, data: pa.RecordBatch | pa.Table) -> list[pa.Array]: ...


def load_once(key: Hashable, load: Callable[[], Predict], path: Sequence[str], gpu: str | None) -> Predict:
    """Engines unpickle the function for each task, so models are kept here. `path` finds their modules."""
    key = key, gpu
    with _loading:
        if key not in _loaded:
            if len(_loaded) == _MAX_LOADED:
                _loaded.popitem(last=False)
            sys.path += [entry for entry in path if entry not in sys.path]
            _loaded[key] = load() if gpu is None else load().on_gpu(gpu)
        _loaded.move_to_end(key)
        return _loaded[key]


def extended(data: Any, fields: pa.Schema, columns: list[pa.Array]) -> Any:
    """Return Arrow data or a pandas frame with further columns."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        schema = pa.schema([*data.schema, *fields], data.schema.metadata)
        return type(data).from_arrays([*data.columns, *columns], schema=schema)
    result = data.copy(deep=False)
    for name, column in zip(fields.names, columns, strict=True):
        result[name] = column.to_numpy(zero_copy_only=False, writable=True)
    return result

"""The number of rows in each batch of any loader."""

import collections
import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from roundel._data.loader import Loader

_Arrays = torch.Tensor | np.ndarray


class Counter:
    """Iterates over a loader's batches, each with its rows."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._workers: Any = None  # a DataLoader's iterator, if it is persistent

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        loader = self._loader
        if hasattr(loader, "batches_with_rows"):
            return loader.batches_with_rows()  # type: ignore[no-any-return]
        if isinstance(loader, Loader):
            by_step = loader.rows_by_step()[0].tolist()[loader.state_dict()["step"] :]
            return ((batch, rows_in(batch, rows)) for batch, rows in zip(loader, by_step, strict=False))
        if (
            getattr(type(loader), "__iter__", None) is DataLoader.__iter__
            and loader.batch_sampler is not None
        ):
            loader = copy.copy(loader)
            loader.collate_fn, loader._iterator = _Collate(loader.collate_fn), self._workers
            batches, self._workers = iter(loader), loader._iterator
            return ((batch, rows_in(batch, samples)) for batch, samples in batches)
        return ((batch, rows_in(batch)) for batch in loader)


@dataclasses.dataclass
class _Collate:
    function: Callable[[Any], Any]

    def __call__(self, samples: Any) -> tuple[Any, int | None]:
        count = len(samples) if isinstance(samples, list) else None
        first = samples[0] if count == 1 else None
        batch = self.function(samples)
        return batch, None if batch is first else count  # that one sample was a batch already


class _Part(NamedTuple):
    """An array or a list in a batch."""

    length: int
    others: tuple[
        int, ...
    ]  # where else the rows may be: in its second dimension, or in the list that it is in


def rows_in(batch: Any, samples: int | None = None) -> int:
    """Return the rows in a batch, which may be known to be made from so many `samples`."""
    if batch is None:
        return 0
    parts = list(_parts(batch, ()))
    lengths = {part.length for part in parts}
    if samples and (len(lengths) != 1 or 0 in lengths or any(samples in part.others for part in parts)):
        return samples
    if len(lengths) <= 1:  # whatever the samples were: collation may drop some
        return lengths.pop() if lengths else 1
    votes = collections.Counter(size for part in parts for size in {part.length, *part.others})
    return max(lengths - {0}, key=lambda length: (votes[length], -length))


def _parts(value: Any, within: tuple[int, ...]) -> Iterator[_Part]:
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        yield _Part(int(value.batch_sizes[0]), ())
    elif isinstance(value, torch.Tensor) and value.is_nested:
        yield _Part(value.size(0), ())
    elif isinstance(value, _Arrays):
        if value.ndim:
            yield _Part(len(value), (*value.shape[1:2], *within))
    elif isinstance(value, list | tuple):
        if _has_an_item_for_each_row(value):
            yield _Part(len(value), within)
        else:
            for item in value:
                yield from _parts(item, (len(value),))
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _parts(item, within)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _parts(getattr(value, field.name), within)
    else:  # an object of the user's own
        for item in getattr(value, "__dict__", {}).values():
            if isinstance(item, _Arrays):
                yield from _parts(item, within)


def _has_an_item_for_each_row(items: Any) -> bool:
    """Text and numbers do, and so do sequences of one kind that were left in a list for their lengths."""
    if all(isinstance(item, str | bytes | numbers.Number) for item in items):
        return True
    if not isinstance(items, list):
        return False
    if all(isinstance(item, _Arrays) and item.ndim for item in items):
        kinds = {(item.dtype, item.shape[1:]) for item in items}
        return len(kinds) == 1 and len(set(map(len, items))) > 1
    return all(isinstance(item, list) and all(isinstance(x, numbers.Number) for x in item) for item in items)

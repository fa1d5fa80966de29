"""What a `transformation_fn` did to the features in a fit, which `transform` has to know."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from roundel._comm.objects import allgather_object
from roundel._fit.tensors import TensorSpec

Row = dict[str, Any]

_SCALARS = (np.generic, str, bytes)  # which no function can change in place
_ROWS_TO_PROBE = 32


@dataclasses.dataclass
class Seen:
    """What one rank learnt of the function."""

    changed: set[str]  # features, and keys that it made from features
    samples: dict[str, list[Any]]  # for each label or weight column, up to two values that differ


class Watch:
    """Compares the features of each row that a rank's loaders take, before and after the function.

    `changed` is what an earlier attempt at the same fit had found.
    """

    def __init__(
        self, features: Sequence[TensorSpec], tensors: Sequence[TensorSpec], changed: Iterable[str] = ()
    ) -> None:
        self._changed = set(changed)
        self._features = {spec.column for spec in features}
        self._unchanged = [spec for spec in features if spec.column not in self._changed]
        self._samples: dict[str, list[Any]] = {
            spec.column: [] for spec in tensors if spec.column not in self._features
        }
        self._keys = {name for spec in tensors for name in (spec.key, spec.column)}
        self._function: Callable[[Row], Mapping[str, Any]] | None = None
        self._adds_keys = True  # until a row shows otherwise
        self._rows: list[Row] = []

    def over(self, function: Callable[[Row], Mapping[str, Any]] | None) -> dict[str, Any]:
        """Return the keywords that give a loader its function on rows, if it has one, watched."""
        self._function = function
        return {} if function is None else {"row_transform": self._apply}

    def agree(self) -> list[str]:
        """Return what any rank has seen changed so far, for a checkpoint. Collective."""
        if self._function is None:
            return []
        return sorted(set().union(*allgather_object(self._changed, "estimator.changed")))

    def add_changed(self, names: Iterable[str]) -> None:
        """Take what other processes have seen."""
        self._changed.update(names)

    def finish(self) -> Seen | None:
        """Return what this rank has seen. It may call the function, so it comes after all training."""
        if self._function is None:
            return None
        return Seen(self._changed | self._keys_made_from_features(), self._samples)

    def _apply(self, row: Row) -> Mapping[str, Any]:
        assert self._function is not None
        for name, values in self._samples.items():
            if not values or (len(values) == 1 and not is_same(values[0], row[name])):
                values.append(_kept(row[name]))
        if self._adds_keys and len(self._rows) < _ROWS_TO_PROBE:
            self._rows.append(copy.deepcopy(row))
        before = [(spec, _kept(row[spec.column])) for spec in self._unchanged]
        result = self._function(row)
        for spec, value in before:
            after = result.get(spec.key, result.get(spec.column))
            if after is not value and not is_same(value, after, spec.dtype):
                self._changed.add(spec.column)
                self._unchanged = [each for each in self._unchanged if each is not spec]
        self._adds_keys = self._adds_keys and not result.keys() <= self._keys
        return result

    def _keys_made_from_features(self) -> set[str]:
        """A Lightning batch may have keys of the function's own. Those that follow the features count."""
        assert self._function is not None
        if not self._adds_keys or not self._rows:
            return set()
        first, *others = self._rows
        added = {k: v for k, v in self._function(copy.deepcopy(first)).items() if k not in self._keys}
        for row in others:
            try:
                mixed = self._function(copy.deepcopy(first) | {name: row[name] for name in self._features})
            except Exception:  # it needs a row's features and labels to match, so it works on both
                return set(added)
            if moved := {key for key, value in added.items() if not is_same(value, mixed.get(key))}:
                return moved
        return set()


def check_transform_input(given: Any) -> None:
    if given is not None and not (isinstance(given, str) and given in ("raw", "prepared")):
        raise ValueError(f"transform_input must be 'raw' or 'prepared', not {given!r}")


def record(features: Sequence[TensorSpec], by_rank: Iterable[Seen | None]) -> dict[str, Any] | None:
    """Return what a fitted model keeps of the ranks' findings."""
    if not (seen := [each for each in by_rank if each is not None]):
        return None
    samples = {}
    for name in seen[0].samples:
        if values := [value for each in seen for value in each.samples[name]]:
            samples[name] = [values[0], next((v for v in values if not is_same(values[0], v)), values[0])]
    return {
        "features": [spec.column for spec in features],
        "changed": sorted(set().union(*(each.changed for each in seen))),
        "samples": samples,
    }


def is_same(before: Any, after: Any, dtype: str | None = None) -> bool:
    """Whether two cells hold the same values in the same order. A cast to a float `dtype` changes none."""
    if isinstance(before, str | bytes) or isinstance(after, str | bytes):
        return isinstance(before, str | bytes) and isinstance(after, str | bytes) and before == after
    try:
        old, new = np.asarray(before).ravel(), np.asarray(after).ravel()
    except (ValueError, TypeError, RuntimeError):  # lists of several lengths, or a tensor that NumPy lacks
        nested = isinstance(before, list) and isinstance(after, list)
        return nested and len(before) == len(after) and all(map(is_same, before, after))
    if new.dtype.kind == "f" and new.dtype != old.dtype and new.dtype.name == dtype:
        with np.errstate(over="ignore"):
            old = old.astype(new.dtype)
    if old.dtype == new.dtype and old.tobytes() == new.tobytes():
        return True
    numbers = old.dtype.kind in "biuf" and new.dtype.kind in "biuf"
    return numbers and np.array_equal(old, new, equal_nan=True)


def _kept(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    return value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)

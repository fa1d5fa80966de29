"""`preprocess` and `augment`: fitted steps on the rows, and then the user's functions on each batch."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._data.cells import from_dict
from roundel._data.convert import convert
from roundel._data.layout import Request
from roundel._data.steps.numbers import Standardize
from roundel._data.steps.step import Step, apply_steps
from roundel._data.steps.vocabulary import Vocabulary
from roundel._data.transforms import Transforms
from roundel._fit.ahead import ahead
from roundel._fit.tensors import BYTES, CAST_HINT, LENGTHS, TEXT, Description, TensorSpec, is_lengths

Batch = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Preprocess:
    """The checked parameter."""

    leading: Sequence[Step] = ()  # those before any function, which work on whole columns
    rest: Sequence[Step | Callable[[Batch], Any]] = ()
    # What the fit has found, for the first function:
    types: Description = dataclasses.field(default_factory=dict)  # of its columns
    classes: Mapping[str, Sequence[Any]] = dataclasses.field(
        default_factory=dict
    )  # of labels that are categories

    @classmethod
    def of(cls, given: Any, metadata: Mapping[str, Any] | None = None) -> "Preprocess":
        steps = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        for step in steps:
            if not isinstance(step, Step) and (not callable(step) or isinstance(step, type)):
                raise ValueError(
                    f"preprocess takes functions, or steps such as Standardize('column'), not {step!r}"
                )
        leading = list(itertools.takewhile(lambda step: isinstance(step, Step), steps))
        return cls(leading, steps[len(leading) :]).knowing(metadata or {})

    def knowing(self, metadata: Mapping[str, Any]) -> "Preprocess":
        classes = metadata.get("labels", {}).get("categories", {})
        return dataclasses.replace(self, types=metadata.get("raw", {}), classes=classes)

    @property
    def steps(self) -> list[Any]:
        return [*self.leading, *self.rest]

    @property
    def columns(self) -> dict[str, Step]:
        """Those that the leading steps change, each with the last that does."""
        return {name: step for step in self.leading for name in step.columns}

    @property
    def coded(self) -> list[str]:
        return [name for name, step in self.columns.items() if isinstance(step, Vocabulary)]

    def run(self, batch: Batch, labels: Collection[str]) -> Batch:
        """Apply the rest. `labels` that a function does not return pass through, and may be absent."""
        codes = {name: batch[name] for name in self.classes if getattr(batch.get(name), "ndim", 0) == 1}
        values = {name: np.array(self.classes[name], object)[own].tolist() for name, own in codes.items()}
        batch = batch | values
        for step in self.rest:
            if isinstance(step, Step):
                names = [name for name in step.columns if name in batch or name not in labels]
                rows = apply_steps([step], table_for(step, batch, names), names) if names else None
                pad = {name: 0 for name in names if isinstance(batch[name], list)}
                made = {} if rows is None else convert(rows, Request(names, pad=pad, strings=True))
                batch = batch | {name: _narrowed(value) for name, value in made.items()}
            else:
                result = _mapping("a function of preprocess", step(dict(batch)))
                batch = {name: batch[name] for name in labels if name in batch} | result
        return batch | {name: own for name, own in codes.items() if batch.get(name) is values[name]}


def table_for(step: Step, batch: Batch, names: Sequence[str]) -> pa.RecordBatch:
    """Return a step's columns, from what the functions before it have made."""
    if missing := [name for name in names if name not in batch]:
        raise ValueError(f"{step!r} follows a function that returns {list(batch)}, and not {missing[0]!r}")
    columns = {name: batch[name] for name in names}
    table = from_dict({name: np.asarray(v) if hasattr(v, "__array__") else v for name, v in columns.items()})
    return table.combine_chunks().to_batches()[0]


def _mapping(what: str, result: Any) -> Batch:
    if not isinstance(result, Mapping):
        raise TypeError(f"{what} must return a dict, not {type(result).__name__}")
    return dict(result)


def _narrowed(value: Any) -> Any:
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype == np.float64 else value


def _as_array(value: Any) -> Any:
    """A tokenizer gives lists of numbers unless it is asked for tensors."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    return _narrowed(np.array(value)) if first is not value and isinstance(first, int | float) else value


class Functions:
    """Makes the model's batches from those of the columns, with the same keys as a loader would give."""

    def __init__(
        self,
        preprocess: Preprocess,
        features: Sequence[TensorSpec],
        others: Sequence[TensorSpec] = (),
        format: str = "numpy",
        augment: Callable[..., Any] | None = None,
        seed: int = 0,
        unused: Sequence[str] = (),
        label_pad: int | None = None,
    ) -> None:
        """`others` are the labels and the weight. Prediction has none, and names them as `unused`."""
        self._not_inputs = {*unused, *(spec.column for spec in others)}
        self._preprocess, self._features, self._others = preprocess, features, others
        self._format, self._augment, self._seed = format, augment, seed
        self._label_pad = label_pad
        self._takes_rng = False
        with contextlib.suppress(ValueError):  # a compiled function has no signature
            self._takes_rng = augment is not None and "rng" in inspect.signature(augment).parameters
        self._columns = [name for spec in features for name in spec.columns]

    @property
    def augments(self) -> bool:
        return self._augment is not None

    @property
    def can_run_ahead(self) -> bool:
        """Without `rng`, `augment` draws from the global generators, which a checkpoint holds."""
        return self._augment is None or self._takes_rng

    def loader_keywords(self, ragged: Collection[str]) -> dict[str, Any]:
        """Return what makes a loader, or a `Request`, give what the first function takes."""
        columns = list(dict.fromkeys([*self._columns, *(spec.column for spec in self._others)]))
        typed = {name for spec in (*self._features, *self._others) if spec.is_typed for name in spec.columns}
        last = self._preprocess.columns
        scaled = [name for name in columns if isinstance(last.get(name), Standardize) and name not in typed]
        types = self._preprocess.types  # so that a column of whole numbers, say, still gives floats
        known = {
            name: types[name] for name in columns if name in types and types[name][1] not in (TEXT, BYTES)
        }
        return {
            "columns": columns,
            "dtypes": dict.fromkeys(scaled, "float32") | {name: dtype for name, (_, dtype) in known.items()},
            "shapes": {name: shape for name, (shape, _) in known.items() if name not in ragged},
            "pad": {name: 0 for name in columns if name in ragged},
            "strings": True,
        }

    def over(
        self, batches: Iterable[Batch], places: Iterable[tuple[int, int]] | None = None
    ) -> Generator[Batch, None, None]:
        """Those without rows become empty. Those that have `places`, a worker and a step, are augmented."""
        augments = self._augment is not None and places is not None

        def early(placed: tuple[tuple[int, ...], Batch]) -> tuple[Batch, Batch | None]:
            place, raw = placed
            if not len(next(iter(raw.values()))):
                return {}, None
            batch = self.preprocessed(raw)
            if augments and not self._takes_rng:
                return batch, raw
            if augments:
                batch = self._augmented(batch, rng=np.random.default_rng([self._seed, *place]))
            return self.finished(batch, raw), None

        for batch, raw in ahead(early, zip(places or itertools.repeat((0, 0)), batches, strict=False)):
            yield batch if raw is None else self.finished(self._augmented(batch), raw)

    def preprocessed(self, raw: Batch) -> Batch:
        if not self._preprocess.rest:
            return dict(raw)
        batch = self._preprocess.run(raw, sorted(self._not_inputs))
        untouched = {id(raw[name]) for spec in self._features if not spec.is_typed for name in spec.columns}
        return {name: _narrowed(v) if id(v) in untouched else _as_array(v) for name, v in batch.items()}

    def _augmented(self, batch: Batch, **rng: Any) -> Batch:
        assert self._augment is not None
        result = _mapping("augment", self._augment(dict(batch), **rng))
        if result.keys() != batch.keys():
            raise ValueError(
                f"augment must return the keys that it is given, {list(batch)}, not {list(result)}"
            )
        # Adding NumPy's noise makes float64, and the model is to get the same as in validation.
        return {
            name: _narrowed(result[name])
            if str(getattr(old, "dtype", "")).endswith("float32")
            else result[name]
            for name, old in batch.items()
        }

    def finished(self, batch: Batch, raw: Batch) -> Batch:
        """Return the model's inputs, and then the others under their keys."""
        if self._preprocess.rest:
            dropped = self._not_inputs - set(self._columns)
            dropped |= {key for key in batch if is_lengths(key, dropped)}
            result = {name: value for name, value in batch.items() if name not in dropped}
            specs = [
                dataclasses.replace(spec, key=spec.name, dtype=spec.dtype if spec.is_typed else "")
                for spec in self._features
                if spec.name in result and (spec.is_typed or spec.shape)
            ]
        else:
            result, specs = {}, list(self._features)
            for spec in specs:
                result[spec.key] = _side_by_side(batch, spec) if spec.side_by_side else batch[spec.column]
                if spec.column + LENGTHS in batch:
                    result[spec.key + LENGTHS] = batch[spec.column + LENGTHS]
        rows = len(next(iter(raw.values())))
        for spec in self._others:
            result[spec.key] = value = batch[spec.column]
            if len(value) != rows:
                raise ValueError(
                    f"a function returned {len(value)} values of {spec.column!r} for {rows} rows"
                )
            if value is raw[spec.column] and spec.column + LENGTHS in raw and spec.key != spec.column:
                result[spec.key] = self._padded(spec.column, raw)
            is_own = value is not raw[spec.column] and "int" in str(getattr(value, "dtype", ""))
            specs.append(dataclasses.replace(spec, dtype="") if is_own and not spec.is_typed else spec)
        if self._format == "numpy":
            result = {name: np.asarray(v) if hasattr(v, "__array__") else v for name, v in result.items()}
        request = Request(
            dtypes={spec.key: spec.dtype for spec in specs if spec.dtype not in ("", TEXT)},
            shapes={spec.key: spec.shape for spec in specs if spec.shape and spec.dtype != TEXT},
            cast_hint=CAST_HINT,
        )
        return dict(Transforms(None, None, request, self._format).finish(result))

    def _padded(self, label: str, raw: Batch) -> Any:
        if self._label_pad is None:
            raise ragged_label(label)
        values, lengths = raw[label], raw[label + LENGTHS]
        padded = values.astype(np.result_type(values, np.int8))
        padded[np.arange(values.shape[1]) >= lengths[:, None]] = self._label_pad
        return padded


def ragged_label(label: str) -> ValueError:
    return ValueError(
        f"the label {label!r} has rows of different lengths, whose padding the loss would count: "
        f"pad it in a function of preprocess, which gets {label + LENGTHS!r}"
    )


def _side_by_side(batch: Batch, spec: TensorSpec) -> Any:
    if ragged := [name for name in spec.columns if name + LENGTHS in batch]:
        raise ValueError(f"column {ragged[0]!r} is ragged, and cannot be laid beside other columns")
    arrays = [np.asarray(batch[name]) for name in spec.columns]
    return np.concatenate([each.reshape(len(each), -1) for each in arrays], axis=1)

"""From a rank's shard to its passes over batches: the split, the fitted steps and the loaders. Collective."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from roundel._data.loader import Loader
from roundel._data.profile import Profile, merge_all
from roundel._data.schema import find
from roundel._data.shard import Shard, apply_to_shard, fit_on_shard, make_loader, profiles_of
from roundel._data.split import split_shard
from roundel._data.steps.step import Step, apply_steps, continued, with_records
from roundel._fit.plan import Plan
from roundel._fit.preprocess import Batch, Preprocess, ragged_label, table_for
from roundel._fit.tensors import Description, describe, is_lengths

Records = list[tuple[str, Any]]  # each fitted step's description, and what it has learnt


def split(shard: Shard, plan: Plan) -> list[Shard]:
    """Return the training rows, and then any validation rows."""
    if plan.validation is None:
        return [shard]
    by: dict[str, Any] = {"column" if isinstance(plan.validation, str) else "fraction": plan.validation}
    return [
        *split_shard(shard, seed=plan.start.seed, columns=plan.columns, group=plan.validation_group, **by)
    ]


def with_fitted_steps(
    plan: Plan, shards: Sequence[Shard], divide: Callable[[Shard], list[Shard]]
) -> tuple[Plan, list[Shard]]:
    """Fit the steps on the first shard, and apply the leading ones to all.

    The weights know what a checkpoint's steps learnt, or a step that is given fitted, so that is kept.
    A step after a function is fitted on the batches of the shards that `divide` gives.
    """
    known = [list(pair) for pair in plan.start.encodings.get("steps", ())]

    def fitted(step: Step, shard: Shard, read: Any) -> Step:
        if pair := next((pair for pair in known if pair[0] == repr(step)), None):
            known.remove(pair)
            return with_records(step, pair[1])
        if step.fitted is not None:
            return step
        alike = (records for text, records in known if text.startswith(f"{type(step).__name__}("))
        return continued(fit_on_shard(step, shard, read), {k: v for each in alike for k, v in each.items()})

    leading: list[Step] = []
    for step in plan.preprocess.leading:
        earlier = [each for each in leading if set(each.columns) & set(step.columns)] and leading
        leading.append(
            fitted(step, shards[0], functools.partial(map, functools.partial(apply_steps, earlier)))
        )
    shards = [apply_to_shard(leading, shard) for shard in shards]
    rest: list[Any] = []

    def through_functions(step: Step, _: Any) -> Iterator[pa.RecordBatch]:
        so_far, others = dataclasses.replace(plan.preprocess, rest=rest), plan.other_columns
        ragged = ragged_columns(shards, plan)
        loaders = (loader_of(shard, plan, plan.batch_size, ragged) for shard in divide(shards[0]))
        made = (
            so_far.run(raw, others) for batches in loaders for raw in batches if len(next(iter(raw.values())))
        )
        return (table_for(step, batch, step.columns) for batch in made)

    for each in plan.preprocess.rest:
        is_step = isinstance(each, Step)
        rest.append(fitted(each, shards[0], functools.partial(through_functions, each)) if is_step else each)  # type: ignore[arg-type]
    return plan.with_preprocess(dataclasses.replace(plan.preprocess, leading=leading, rest=rest)), shards


def records_of(preprocess: Preprocess) -> Records:
    return [(repr(step), step.fitted) for step in preprocess.steps if isinstance(step, Step)]


def profile_of(column: str, shards: Sequence[Shard]) -> Profile:
    """Return what a column's first leaf holds, in all these shards."""
    path = find(column, shards[0].schema)[0].path
    return merge_all([{path: profiles_of(shard).get(path, Profile())} for shard in shards])[path]


def ragged_columns(shards: Sequence[Shard], plan: Plan) -> list[str]:
    """Return those whose lists differ in length. Every batch of theirs then has its lengths."""

    def is_ragged(column: str) -> bool:
        leaf, *others = find(column, shards[0].schema)
        if not leaf.dims or others or leaf.is_string:
            return False
        return any(extent and extent[0] != extent[1] for extent in profile_of(column, shards).lengths)

    return [] if plan.transformation else list(filter(is_ragged, plan.columns))


def loader_of(shard: Shard, plan: Plan, batch_size: int, ragged: Sequence[str], **options: Any) -> Loader:
    """Return batches for the plan's functions if it has any, and otherwise for the model."""
    if (functions := plan.functions()) is not None:
        return make_loader(shard, batch_size, **functions.loader_keywords(ragged), format="numpy", **options)
    pad = {}
    for spec in plan.batch_specs():
        if spec.column in ragged and not (spec.shape or spec.side_by_side):
            if spec in plan.labels and plan.label_pad is None:
                raise ragged_label(spec.column)
            pad[spec.key] = plan.label_pad if spec in plan.labels else 0
    return make_loader(shard, batch_size, **plan.loader_keywords() | {"pad": pad} | options)


def survey(loader: Loader, others: Sequence[str]) -> tuple[Description, list[Batch]]:
    """Return the types that the first function gets, and two rows of labels that differ if any do."""
    types: Description = {}
    rows: list[Batch] = []
    for batch in (each for each in loader if len(next(iter(each.values())))):
        types = types or describe(batch, len(next(iter(batch.values()))))
        own = {key: values for key, values in batch.items() if key in others or is_lengths(key, others)}
        rows = rows or [{key: copy.copy(values[:1]) for key, values in own.items()} for _ in range(2)]
        for name in others:
            if (
                np.array_equal(rows[0][name], rows[1][name])
                and (i := _first_unlike(own[name], rows[0][name])) is not None
            ):
                rows[1] |= {
                    k: copy.copy(v[i : i + 1]) for k, v in own.items() if k == name or is_lengths(k, [name])
                }
        if not any(np.array_equal(rows[0][name], rows[1][name]) for name in others):
            break
    return types, rows


def _first_unlike(values: Any, one: Any) -> int | None:
    if isinstance(values, list):
        return next((i for i, value in enumerate(values) if value != one[0]), None)
    differs = values.shape[1:] != one.shape[1:] or (values != one).reshape(len(values), -1).any(axis=1)
    return int(np.argmax(differs)) if np.any(differs) else None

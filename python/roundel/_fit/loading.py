"""From a rank's shard to its passes over batches: the split, the fitted steps and the loaders. Collective."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.loader import Loader
from roundel._data.profile import Profile, merge_all
from roundel._data.schema import find
from roundel._data.shard import Shard, apply_to_shard, fit_on_shard, make_loader, profiles_of
from roundel._data.split import split_shard
from roundel._data.steps.step import Step, apply_steps, with_records
from roundel._fit.plan import Plan
from roundel._fit.preprocess import Preprocess, table_for
from roundel._fit.tensors import LENGTHS

Records = list[tuple[str, Any]]  # each fitted step's description, and what it has learnt


def split(shard: Shard, plan: Plan) -> list[Shard]:
    """Return the training rows, and then any validation rows."""
    if plan.validation is None:
        return [shard]
    by: dict[str, Any] = {"column" if isinstance(plan.validation, str) else "fraction": plan.validation}
    return [
        *split_shard(shard, seed=plan.start.seed, columns=plan.columns, group=plan.validation_group, **by)
    ]


def with_fitted_steps(plan: Plan, shards: Sequence[Shard]) -> tuple[Plan, list[Shard]]:
    """Fit the steps on the first shard, and apply the leading ones to all.

    Weights that go on from a checkpoint know its steps, so those are kept.
    """
    known = [list(pair) for pair in plan.start.encodings.get("steps", ())]

    def fitted(step: Step, shard: Shard, read: Any) -> Step:
        if pair := next((pair for pair in known if pair[0] == repr(step)), None):
            known.remove(pair)
            return with_records(step, pair[1])
        return fit_on_shard(step, shard, read)

    leading: list[Step] = []
    for step in plan.preprocess.leading:
        earlier = [each for each in leading if set(each.columns) & set(step.columns)] and leading
        leading.append(
            fitted(step, shards[0], functools.partial(map, functools.partial(apply_steps, earlier)))
        )
    shards = [apply_to_shard(leading, shard) for shard in shards]
    rest: list[Any] = []

    def through_functions(step: Step, _: Any) -> Iterator[pa.RecordBatch]:
        functions = dataclasses.replace(plan, preprocess=Preprocess(leading, rest)).functions()
        assert functions is not None
        batches = loader_of(shards[0], plan, plan.batch_size, ragged_columns(shards, plan))
        return (
            table_for(step, functions.preprocessed(raw), step.columns)
            for raw in batches
            if len(next(iter(raw.values())))
        )

    for each in plan.preprocess.rest:
        is_step = isinstance(each, Step)
        rest.append(fitted(each, shards[0], functools.partial(through_functions, each)) if is_step else each)  # type: ignore[arg-type]
    return dataclasses.replace(plan, preprocess=Preprocess(leading, rest)), shards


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
    labels = {spec.column for spec in plan.labels}
    pads = {column: plan.label_pad or 0 if column in labels else 0 for column in ragged}
    if (functions := plan.functions()) is not None:
        return make_loader(
            shard, batch_size, **functions.loader_keywords(), format="numpy", pad=pads, **options
        )
    specs = [
        spec for spec in plan.batch_specs() if spec.column in pads and not (spec.shape or spec.side_by_side)
    ]
    for spec in (spec for spec in specs if spec in plan.labels and plan.label_pad is None):
        raise ValueError(
            f"the label {spec.column!r} has rows of different lengths, whose padding the loss would count: "
            f"pad it in a function of preprocess, which gets {spec.column + LENGTHS!r}"
        )
    keywords = plan.loader_keywords() | {"pad": {spec.key: pads[spec.column] for spec in specs}} | options
    return make_loader(shard, batch_size, **keywords)

"""From a rank's shard to the rows that it trains and validates on, and what the ranks agree about them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from roundel._core import data as core
from roundel._data.dealing import deal
from roundel._data.holdings import Holdings
from roundel._data.identity import fingerprint, placement
from roundel._data.profile import Profile
from roundel._data.shard import Shard
from roundel._fit import encodings, loading
from roundel._fit.plan import Plan
from roundel._fit.preprocess import Preprocess
from roundel._fit.reports import timing


class Prepared(NamedTuple):
    """The same on every rank."""

    identity: dict[str, Any]  # of the rows, if the fit takes checkpoints
    schema: pa.Schema  # as they came
    columns: encodings.Settled
    preprocess: Preprocess  # with its steps fitted
    ragged: list[str]
    label_profiles: list[Profile]
    order: str | None  # see `Place`


def prepare(shard: Shard, plan: Plan, stopwatch: timing.Stopwatch) -> tuple[Prepared, list[Shard], Shard]:
    """Also return the training and any validation rows, and the first as before the fitted steps."""
    identity, schema = {}, shard.schema
    if plan.takes_checkpoints:
        splitting = [name for name in (plan.validation, plan.validation_group) if isinstance(name, str)]
        with stopwatch.span(timing.CHECKPOINTS):
            count, total = fingerprint(shard, [*plan.columns, *splitting])
        plan.start.check_identity(identity := {"rows": {"count": count, "hash": total}})
    shard, columns = encodings.settle(shard, plan)
    with stopwatch.span(timing.HAND_OFF):
        raw = loading.split(shard, plan)
        if plan.virtual_workers:
            raw = _dealt(raw, plan, plan.virtual_workers)
    with stopwatch.span(timing.LOADING):
        plan = plan.with_preprocess(plan.preprocess.knowing(columns.metadata))
        plan, shards = loading.with_fitted_steps(plan, raw, functools.partial(shards_in, plan))
        columns.record["steps"] = loading.records_of(plan.preprocess)
        profiles = [loading.profile_of(spec.column, shards) for spec in plan.labels]
        is_placed = plan.stops_within_passes and not plan.virtual_workers
        order = placement(shards[0], plan.columns) if is_placed else None
        ragged = loading.ragged_columns(shards, plan)
    return Prepared(identity, schema, columns, plan.preprocess, ragged, profiles, order), shards, raw[0]


def shards_in(plan: Plan, shard: Shard) -> list[Shard]:
    """Return those that have a loader each: a rank's own, or else its virtual workers'."""
    if not plan.virtual_workers:
        return [shard]
    holdings = Holdings.of([shard], plan.virtual_workers)
    return [holdings.shard(worker, 0) for worker in holdings.pieces]


def _dealt(shards: Sequence[Shard], plan: Plan, workers: int) -> list[Shard]:
    rows, ranks = shards[0].total_rows, shards[0]._contents.peers.size
    if rows < workers or ranks > workers:
        lacks = f"there are {rows} training row(s)" if rows < workers else f"the job has {ranks} processes"
        raise ValueError(
            f"virtual_workers is {workers}, but {lacks}: each needs a row, and each process one of them"
        )
    seed = core.derive_seed(plan.start.seed, 2**63)  # the split has drawn lots under the plain one
    return [deal(shard, workers, plan.columns, seed) for shard in shards]

"""The rows of one training step, found again."""

import pyarrow as pa

from roundel._data.loader import rows_of_step
from roundel._data.shard import Shard, take_rows
from roundel._fit import generators, loading
from roundel._fit.plan import Plan
from roundel._fit.preparing import prepare, shards_in
from roundel._fit.reports.timing import Stopwatch
from roundel._fit.shell import blaming_input


def replay_on_worker(shard: Shard, *, plan: Plan, step: int) -> pa.Table:
    """Return this rank's rows of a step, which counts from 0 over all passes."""
    with generators.put_back(), blaming_input(plan):
        prepared, shards, raw = prepare(shard, plan, Stopwatch())
        plan, numbers, first = plan.with_preprocess(prepared.preprocess), [], 0
        for own in shards_in(plan, shards[0]):
            order = {"shuffle": plan.shuffle, "seed": plan.start.seed}
            loader = loading.loader_of(own, plan, plan.batch_size, prepared.ragged, **order)
            numbers += [first + number for number in rows_of_step(loader, *divmod(step, len(loader)))]
            first += own.num_rows
        return take_rows(raw, numbers)

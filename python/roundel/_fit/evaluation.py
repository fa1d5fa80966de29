"""`evaluate` on one rank."""

from collections.abc import Callable, Sequence
from typing import Any

from roundel._data.encoding import Encoding
from roundel._data.shard import Shard, apply_to_shard, profiles_of, recode_shard
from roundel._fit import generators, loading
from roundel._fit.epochs import Passes, Place
from roundel._fit.plan import Plan
from roundel._fit.shell import blaming_input
from roundel._job import worker

# A framework's part: the figures by name over one epoch of the passes, alike on every rank. Collective.
Judge = Callable[[Plan, Passes], dict[str, Any]]


def evaluate_on_worker(
    shard: Shard, *, plan: Plan, encoding: Encoding, ragged: Sequence[str], judge: Judge
) -> dict[str, Any]:
    with blaming_input(plan):
        shard = recode_shard(shard, encoding)
        encoding.pin(profiles_of(shard))
        shard = apply_to_shard(plan.preprocess.leading, shard)
        loader = loading.loader_of(
            shard, plan, plan.batch_size, [*ragged, *loading.ragged_columns([shard], plan)]
        )
    worker.keep_freed_memory()
    with generators.put_back(), Passes(loader, None, Place(), functions=plan.functions()) as passes:
        return judge(plan, passes)

"""What each worker of a fit runs."""

import contextlib
from collections.abc import Iterator

from roundel._data.shard import Shard
from roundel._fit import generators, loading
from roundel._fit.fit import Fit, Framework, Outcome
from roundel._fit.plan import Plan
from roundel._fit.preparing import prepare
from roundel._fit.reports import timing
from roundel._fit.state import OtherFit
from roundel._fit.tensors import explained
from roundel._fit.virtual.fit import virtual_fit
from roundel._job import worker
from roundel._job.failure import InputError


def fit_on_worker(shard: Shard | None = None, *, plan: Plan, framework: Framework) -> Outcome | None:
    """Run one rank's part of a fit. A newcomer to an elastic fit has no shard."""
    try:
        with generators.put_back(), contextlib.ExitStack() as stack:
            generators.seed(plan.start.seed)
            with blaming_input(plan):
                fit = _open(shard, plan, framework, stack)
            worker.keep_freed_memory()
            _run(fit, framework)
            return fit.conclude()
    except OtherFit as difference:
        return Outcome(other_fit=str(difference))


@contextlib.contextmanager
def blaming_input(plan: Plan) -> Iterator[None]:
    """A ValueError here is no fault of this worker's, so the driver raises it plainly."""
    try:
        with explained(plan.tensors):
            yield
    except ValueError as error:
        raise InputError(str(error)) from error


def _open(shard: Shard | None, plan: Plan, framework: Framework, stack: contextlib.ExitStack) -> Fit:
    stopwatch = timing.Stopwatch()
    rows = None if shard is None else prepare(shard, plan, stopwatch)[:2]
    if rows is None or plan.virtual_workers:
        return stack.enter_context(virtual_fit(rows, plan, framework, stopwatch))
    return Fit(*rows, plan, framework, stopwatch)


def _run(fit: Fit, framework: Framework) -> None:
    plan, outcome, seconds = fit.plan, fit.outcome, fit.stopwatch.seconds
    with (
        fit.stopwatch.span(timing.COMPUTE),
        fit.columns.blamed(),
        fit.training,
        fit.validation or contextlib.nullcontext(),
    ):
        outcome.result = framework.run(fit)
        outcome.batch = fit.training.description()
        if plan.preprocess.rest:
            fit.training.loader.set_epoch(0)
            outcome.raw, outcome.label_samples = loading.survey(fit.training.loader, plan.other_columns)
        seconds[timing.LOADING] += sum(side.timed.seconds for side in (fit.training, fit.validation) if side)
    if plan.file is None:
        outcome.checkpoint = None
    outcome.transformation = fit.watch.finish()
    seconds[timing.START_UP] += worker.start_times.start_up
    seconds[timing.HAND_OFF] += worker.start_times.hand_off
    outcome.times, outcome.rows = dict(seconds), fit.training.rows_taken

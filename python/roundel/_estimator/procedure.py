"""The fit procedure on a worker: everything about training that does not depend on the framework.

A framework's `Trainer` owns the loop, since some frameworks insist on that, and calls back into `Session`.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from roundel._core import data as core
from roundel._data.identity import fingerprint, placement
from roundel._data.loader import make_loader
from roundel._data.shard import Shard
from roundel._data.split import split_shard
from roundel._engine import arrival, events
from roundel._engine.failure import InputError
from roundel._errors import HorovodInternalError
from roundel._estimator import encodings, generators, timing
from roundel._estimator.passes import Passes, Place
from roundel._estimator.plan import Plan
from roundel._estimator.position import FitSoFar, History, OtherFit, Position
from roundel._estimator.progress import Checkpointed, EpochEnded, FileChanged, Stepped
from roundel._estimator.tensors import explained
from roundel._estimator.transformation import Seen, Watch
from roundel._runtime import collectives, state

Encode = Callable[[Position], bytes | None]  # called on every rank; only rank 0 returns a checkpoint

_REPORT_INTERVAL = 0.1  # seconds between reports of progress


class Trainer(Protocol):
    """A model with all that trains it. It is made on the driver, and each rank unpickles its own."""

    def count_gpus(self) -> int:
        """Return how many the framework finds on this machine, without taking any."""

    def position_of(self, checkpoint: bytes) -> Position:
        """Return how far a checkpoint has come, or raise saying why it cannot be read."""

    def check(self, session: "Session") -> None:
        """Raise `ValueError` if this rank's batches cannot train the model. Not collective."""

    def train(self, session: "Session") -> bytes | None:
        """Train for `session.epochs()`, or fewer, calling `session.end_epoch` after each.

        It first calls `session.identify`, and loads the plan's checkpoint within `session.resuming`. Rank 0
        returns the model that it ended with, for the estimator's `_make_model`.
        """


@dataclasses.dataclass
class Outcome:
    """What a rank hands back."""

    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    steps: int = 0  # in an epoch
    output_sizes: list[int] | None = None  # values per row in each output, if this rank saw any
    schema: pa.Schema | None = None  # from all the rows, where the driver inferred types from the first
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)  # what the features' numbers mean
    transformation: Seen | None = None
    rows: int = 0  # that all ranks have trained on
    times: timing.Times = dataclasses.field(default_factory=dict)
    result: bytes | None = None  # what rank 0's trainer returned
    other_fit: str | None = None  # how the checkpoint's fit differs, if that is why nothing was trained
    checkpoint: bytes | None = None  # the last one, if it is for the driver to write to the store
    files: dict[str, bytes | None] = dataclasses.field(default_factory=dict)  # those it could not send


class Session:
    """One rank's view of a fit: its batches, and the way to report and to checkpoint."""

    def __init__(self, shard: Shard, plan: Plan) -> None:
        start = plan.start
        self.plan = plan
        self.outcome = Outcome(list(start.fit.history), output_sizes=start.fit.output_sizes)
        self.lr_scale = state.size() if plan.scale_lr else 1
        self.stopwatch = timing.Stopwatch()
        self.takes_checkpoints = plan.takes_checkpoints
        # The seed of this rank's generators, for use once all ranks have the same weights.
        stream = start.epochs * state.size() + state.rank()
        self.own_seed = core.derive_seed(start.seed, stream) >> 1 if stream else start.seed
        self._identity = plan.identity
        self._history = History()
        self._good_epochs = plan.stored_epochs
        self._leads = state.rank() == 0
        self._shared_file = plan.file if self._leads and plan.file and plan.file.is_shared() else None
        self._next_report = 0.0 if self._leads and plan.show_progress else float("inf")
        self._first_report: tuple[float, int] | None = None  # its time, and the rows taken by then

        columns = [spec.column for spec in plan.tensors]
        if self.takes_checkpoints:
            flag = [plan.validation] if isinstance(plan.validation, str) else []
            with self.stopwatch.span(timing.CHECKPOINTS):
                count, total = fingerprint(shard, [*columns, *flag])
            self.identify(rows={"count": count, "hash": total})
        self.outcome.schema = shard.schema
        shard, self.columns = encodings.settle(shard, plan)
        self.outcome.columns = self.columns.metadata
        self.validation: Passes | None = None
        self.watch = Watch(plan.features, plan.tensors, start.fit.changed_features)
        keywords = self.watch.over(plan.loader_keywords())
        if plan.validation is not None:
            by = "column" if isinstance(plan.validation, str) else "fraction"
            split: dict[str, Any] = {by: plan.validation}
            with self.stopwatch.span(timing.HAND_OFF):
                shard, held_out = split_shard(shard, seed=start.seed, columns=columns, **split)
            with self.stopwatch.span(timing.LOADING):
                loader = make_loader(held_out, plan.val_batch_size, **keywords)
            taken = divmod(start.epochs * (plan.validation_steps or 0), len(loader))
            self.validation = Passes(loader, plan.validation_steps, Place(*taken, len(loader)))
        with self.stopwatch.span(timing.LOADING):
            loader = make_loader(shard, plan.batch_size, shuffle=plan.shuffle, seed=start.seed, **keywords)
        epoch_step = start.epoch_step if start.ranks == state.size() else 0
        order = placement(shard, columns) if plan.stops_within_passes else None
        self.training = Passes(loader, plan.train_steps, start.place, epoch_step, plan.is_restart, order)
        self.outcome.steps = self.training.steps
        # The steps of the current epoch that the latest checkpoint holds. Training goes on after them.
        self.saved_step = self.training.steps_done

    def identify(self, **parts: Any) -> None:
        """Add to what this fit is known by, in JSON's types. Raise `OtherFit` if the run has other values."""
        self.plan.start.check_identity(parts)
        self._identity |= parts

    @contextlib.contextmanager
    def resuming(self) -> Iterator[None]:
        """Blame any error on the checkpoint that is being loaded."""
        try:
            with self.stopwatch.span(timing.CHECKPOINTS):
                yield
        except (OtherFit, InputError, HorovodInternalError):
            raise
        except Exception as error:
            raise InputError(self.plan.cannot_resume(error)) from error

    def epochs(self) -> range:
        """Return the epochs that are left, numbered as in this fit's history."""
        return range(len(self.outcome.history), 0 if self.plan.start.fit.finished else self.plan.epochs)

    def stepped(self, steps: int, loss_sum: float, rows: int) -> None:
        """Note the steps that this epoch has taken, and the loss summed over this rank's `rows` so far."""
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _REPORT_INTERVAL
            since, before = self._first_report = self._first_report or (now, self.training.rows_taken)
            rate = (self.training.rows_taken - before) / (now - since) if now > since else None
            loss = loss_sum / rows if rows else None
            events.send(Stepped(len(self.outcome.history), steps, self.training.steps, loss, rate))

    @staticmethod
    def means(sums: Sequence[float], rows: int) -> list[float]:
        """Return the means over all ranks' rows, given this rank's sums over its `rows`. Collective."""
        totals = collectives.allreduce(np.array([*sums, rows], dtype=np.float64), op=collectives.Sum)
        return [float(total / totals[-1]) for total in totals[:-1]]

    def keep_file(self, name: str, contents: bytes | None) -> None:
        """On rank 0, write a file beside the checkpoint, or remove it given None. It needs a store."""
        if self._shared_file:
            self._shared_file.write_beside(name, contents, self._good_epochs)
        elif not events.send(FileChanged(name, contents)):
            self.outcome.files[name] = contents

    def checkpoint_is_due(self, steps: int) -> bool:
        """Return whether to call `save_step` once this epoch has taken `steps`. Ask only after an update."""
        every = self.plan.checkpoint_steps if self.takes_checkpoints else None
        return every is not None and steps < self.training.steps and steps // every > self.saved_step // every

    def save_step(self, steps: int, encode: Encode) -> None:
        """Take a checkpoint in the middle of an epoch. Collective."""
        self._save(steps, False, encode, Checkpointed)

    def end_epoch(self, summary: dict[str, Any], encode: Encode, is_last: bool) -> None:
        """Record an epoch, and take its checkpoint. Collective."""
        entry = {"epoch": len(self.outcome.history), **summary}
        self.outcome.history.append(entry)
        self._save(0, is_last, encode, lambda streamed: EpochEnded(entry, self.training.steps, streamed))

    def keep_checkpoint(self, checkpoint: bytes) -> None:
        """On rank 0, make this the latest checkpoint. If not streamed, it reaches the driver at the end."""
        if self._shared_file:
            self._shared_file.write(checkpoint, self._good_epochs)
        else:
            self.outcome.checkpoint = checkpoint

    def _save(self, steps: int, finished: bool, encode: Encode, event: Callable[[Any], object]) -> None:
        plan, outcome = self.plan, self.outcome
        self.saved_step = steps
        if not self.takes_checkpoints:
            if self._leads:
                events.send(event(None))
            return
        position = Position(
            seed=plan.start.seed,
            epochs=plan.first_epoch + len(outcome.history),
            place=self.training.place(),
            epoch_step=steps,
            ranks=state.size(),
            encodings=self.columns.record,
            identity=self._identity,
            fit=FitSoFar(
                plan.start.fit.id,
                self._history.catch_up(outcome.history),
                finished,
                outcome.output_sizes,
                self.watch.agree(),
            ),
        )
        with self.stopwatch.span(timing.CHECKPOINTS):
            if (checkpoint := encode(position)) is not None:
                self.keep_checkpoint(checkpoint)
                events.send(event(outcome.checkpoint))
            self._good_epochs = position.epochs
            # A rank that failed in its next step would end the job before this checkpoint was safe.
            collectives.barrier()


def fit_on_worker(shard: Shard, *, plan: Plan, trainer: Trainer) -> Outcome:
    """Run one rank's part of a fit."""
    try:
        with generators.borrowed():
            generators.seed(plan.start.seed)
            return _fit(shard, plan, trainer)
    except OtherFit as difference:
        return Outcome(other_fit=str(difference))


def _fit(shard: Shard, plan: Plan, trainer: Trainer) -> Outcome:
    try:
        with explained(plan.tensors):
            session = Session(shard, plan)
        trainer.check(session)
    except ValueError as error:
        raise InputError(str(error)) from error  # no fault of this worker's: the driver raises it plainly
    outcome, seconds = session.outcome, session.stopwatch.seconds
    with session.stopwatch.span(timing.COMPUTE), session.columns.blamed():
        outcome.result = trainer.train(session)
        seconds[timing.LOADING] += sum(
            side.seconds for side in (session.training, session.validation) if side
        )
    if plan.file is None:
        outcome.checkpoint = None
    outcome.transformation = session.watch.finish()
    seconds[timing.START_UP] += arrival.latest.start_up
    seconds[timing.HAND_OFF] += arrival.latest.hand_off
    outcome.times, outcome.rows = dict(seconds), session.training.rows_taken
    return outcome

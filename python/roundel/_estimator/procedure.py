"""The fit procedure on a worker: everything about training that does not depend on the framework.

A framework's `Trainer` owns the loop, since some frameworks insist on that, and calls back into `Session`.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from roundel._data.loader import make_loader
from roundel._data.shard import Shard, split_shard
from roundel._engine import events
from roundel._engine.failure import InputError
from roundel._estimator.checkpoint import CheckpointFile, Position
from roundel._estimator.passes import Passes, Place
from roundel._estimator.progress import EpochEnded, FileChanged, Stepped
from roundel._estimator.tensors import TensorSpec, categories_of, conversion, explained
from roundel._runtime import collectives, state

T = TypeVar("T")

_REPORT_INTERVAL = 0.1  # seconds between reports of progress


class Trainer(Protocol):
    """A model with all that trains it. It is made on the driver, and each rank unpickles its own."""

    def copy(self: T) -> T:
        """Return a trainer that shares no state with the user's objects, for the driver to restore."""

    def restore(self, checkpoint: bytes) -> Position:
        """Take the state in `checkpoint`, or raise saying why it does not fit."""

    def check(self, session: "Session") -> None:
        """Raise `ValueError` if this rank's batches cannot train the model. Not collective."""

    def train(self, session: "Session") -> None:
        """Train for the plan's epochs, or fewer, calling `session.end_epoch` after each."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The checked settings of a fit."""

    features: Sequence[TensorSpec]
    labels: Sequence[TensorSpec]
    sample_weight: TensorSpec | None
    batch_size: int
    val_batch_size: int
    epochs: int
    train_steps: int | None  # in an epoch, if that is not one pass
    validation_steps: int | None
    validation: str | float | None
    transformation: Callable[..., Any] | None
    shuffle: bool
    scale_lr: bool
    show_progress: bool
    start: Position
    seed_was_given: bool
    file: CheckpointFile | None
    resume_from: bytes | None = None

    @property
    def tensors(self) -> list[TensorSpec]:
        """The tensors of a batch, in the order of its keys."""
        return [*self.features, *self.labels, *([self.sample_weight] if self.sample_weight else [])]

    def loader_keywords(self) -> dict[str, Any]:
        """Return what makes a loader produce the batches."""
        return conversion(self.tensors, self.transformation)


@dataclasses.dataclass
class Outcome:
    """What a rank hands back."""

    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    steps: int = 0  # in an epoch
    output_sizes: list[int] | None = None  # values per row in each output, if this rank saw any
    schema: pa.Schema | None = None  # from all the rows, where the driver inferred types from the first
    categories: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    checkpoint: bytes | None = None  # the last one, from rank 0, unless it wrote it to the store


class Session:
    """One rank's view of a fit: its batches, and the way to report and to checkpoint."""

    def __init__(self, shard: Shard, plan: Plan) -> None:
        self.plan = plan
        self.outcome = Outcome()
        self.lr_scale = state.size() if plan.scale_lr else 1
        self._leads = state.rank() == 0
        self._shared_file = plan.file if self._leads and plan.file and plan.file.is_shared() else None
        self._next_report = 0.0 if self._leads and plan.show_progress else float("inf")

        start, keywords = plan.start, plan.loader_keywords()
        self.validation: Passes | None = None
        if plan.validation is not None:
            by = "column" if isinstance(plan.validation, str) else "fraction"
            split: dict[str, Any] = {by: plan.validation}
            shard, held_out = split_shard(shard, seed=start.seed, **split)
            loader = make_loader(held_out, plan.val_batch_size, **keywords)
            taken = divmod(start.epochs * (plan.validation_steps or 0), len(loader))
            self.validation = Passes(loader, plan.validation_steps, Place(*taken, len(loader)))
        loader = make_loader(shard, plan.batch_size, shuffle=plan.shuffle, seed=start.seed, **keywords)
        self.training = Passes(loader, plan.train_steps, start.place)
        self.outcome.steps = self.training.steps
        self.outcome.schema = shard.schema
        self.outcome.categories = categories_of(plan.features, shard)

    def stepped(self, steps: int, loss_sum: float, rows: int) -> None:
        """Note the steps that this epoch has taken, and the loss summed over this rank's `rows` so far."""
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _REPORT_INTERVAL
            loss = loss_sum / rows if rows else None
            events.send(Stepped(len(self.outcome.history), steps, self.training.steps, loss))

    @staticmethod
    def means(sums: Sequence[float], rows: int) -> list[float]:
        """Return the means over all ranks' rows, given this rank's sums over its `rows`. Collective."""
        totals = collectives.allreduce(np.array([*sums, rows], dtype=np.float64), op=collectives.Sum)
        return [float(total / totals[-1]) for total in totals[:-1]]

    def position(self) -> Position:
        """Return where the run will be when the current epoch has ended."""
        start = self.plan.start
        return Position(start.seed, start.epochs + len(self.outcome.history) + 1, self.training.place())

    def keep_file(self, name: str, contents: bytes | None) -> None:
        """On rank 0, write a file beside the checkpoint, or remove it given None. It needs a store."""
        if self._shared_file:
            self._shared_file.write_beside(name, contents)
        else:
            events.send(FileChanged(name, contents))

    def end_epoch(self, summary: dict[str, Any], checkpoint: bytes | None) -> None:
        """Record an epoch. Only rank 0 passes a checkpoint. Collective."""
        entry = {"epoch": len(self.outcome.history), **summary}
        self.outcome.history.append(entry)
        if checkpoint is not None:
            if self._shared_file:
                self._shared_file.write(checkpoint)
            else:
                self.outcome.checkpoint = checkpoint
            events.send(EpochEnded(entry, self.training.steps, self.outcome.checkpoint))
        # A rank that failed early in the next epoch would end the job before this one was safe.
        collectives.barrier()


def fit_on_worker(shard: Shard, *, plan: Plan, trainer: Trainer) -> Outcome:
    """Run one rank's part of a fit."""
    try:
        with explained(plan.tensors):
            session = Session(shard, plan)
        trainer.check(session)
    except ValueError as error:
        raise InputError(str(error)) from error  # no fault of this worker's: the driver raises it plainly
    if plan.resume_from is not None:
        trainer.restore(plan.resume_from)
    trainer.train(session)
    return session.outcome

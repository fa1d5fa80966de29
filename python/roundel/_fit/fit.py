"""A fit on one rank: all of training that is the same for every framework, and the seam to them.

A framework owns the loop, since Lightning insists on that, and gives each batch to `Fit.step`.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from roundel._comm import collectives, state
from roundel._comm.objects import broadcast_object
from roundel._core import data as core
from roundel._data.loader import Loader
from roundel._data.shard import Shard
from roundel._errors import HorovodInternalError
from roundel._fit import loading
from roundel._fit.epochs import Passes, Place
from roundel._fit.plan import Plan
from roundel._fit.preparing import Prepared
from roundel._fit.reports import timing
from roundel._fit.reports.progress import Checkpointed, EpochEnded, FileChanged, Stepped, Stops
from roundel._fit.state import FitState, History, OtherFit
from roundel._fit.tensors import Description
from roundel._fit.transformation import Seen, Watch
from roundel._job import events
from roundel._job.failure import InputError

T = TypeVar("T")

_REPORT_INTERVAL = 0.1  # seconds between reports of progress

Saved = dict[str, Any]  # what a checkpoint holds besides its FitState


class Learnt(NamedTuple):
    """What came of one batch."""

    loss: float | None  # the mean over this rank's rows in the epoch so far
    can_commit: bool  # whether a fit could go on from here: no gradient is held back, and the epoch goes on


class Loop(Protocol):
    """One rank's running training."""

    def learn(self, batch: Any) -> Learnt:
        """Add the batch's gradients at its weight. If an update is due, sum them over the ranks and apply it.

        These are one call because LBFGS, Lightning and a Keras `train_step` take the gradients within it.
        """

    def spoilt_weights(self) -> list[str]:
        """Name those that are not finite throughout, as in "the parameter 'bias'"."""

    def digest(self) -> object:
        """Return what is equal on two processes only if their weights are."""

    def dump(self, state: FitState) -> bytes | None:
        """Return a checkpoint on rank 0. Collective."""


class Framework(Protocol):
    """A model with all that trains it. It is made on the driver, and each rank unpickles its own."""

    def libraries(self) -> list[str]:
        """Return the modules that every rank imports. They are none of the user's, and survive a fork."""

    def count_gpus(self) -> int:
        """Return how many it finds on this machine, without taking any."""

    def load(self, checkpoint: bytes) -> tuple[FitState, Saved]:
        """Undo a loop's `dump`, or raise saying why that cannot be done."""

    def run(self, fit: "Fit") -> Any:
        """Train. Rank 0 returns the model that it ended with, for the estimator's `_make_model`.

        It calls `fit.identify`, `fit.restore` and `fit.begin`, and then, for each of `fit.epochs()` or fewer,
        `fit.step` with each batch and `fit.end_epoch`.
        """


@dataclasses.dataclass
class Outcome:
    """What a rank hands back."""

    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    steps: int = 0  # in an epoch
    output_sizes: list[int] | None = None  # values per row in each output, if this rank saw any
    schema: pa.Schema | None = None  # from all the rows, where the driver inferred types from the first
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)  # what the features' numbers mean
    fitted_steps: list[Any] = dataclasses.field(default_factory=list)  # what each has learnt, on rank 0
    batch: Description = dataclasses.field(default_factory=dict)
    transformation: Seen | None = None
    raw: Description = dataclasses.field(default_factory=dict)  # the batch that the first function gets
    label_samples: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rows: int = 0  # that all ranks have trained on
    times: timing.Times = dataclasses.field(default_factory=dict)
    result: Any = None  # what rank 0's framework returned
    other_fit: str | None = None  # how the checkpoint's fit differs, if that is why nothing was trained
    checkpoint: bytes | None = None  # the last one, if it is for the driver to write to the store
    files: dict[str, bytes | None] = dataclasses.field(default_factory=dict)  # those it could not send
    others: list["Outcome"] = dataclasses.field(default_factory=list)  # if one rank speaks for all


class Fit:
    """One rank's view of a fit: its batches, and the way to report and to checkpoint."""

    def __init__(
        self,
        prepared: Prepared,
        sides: Sequence[Any],
        plan: Plan,
        framework: Framework,
        stopwatch: timing.Stopwatch,
    ) -> None:
        """`sides` has the training rows, and then any validation rows, as `_passes` takes them."""
        start = plan.start
        self.plan, self.stopwatch = plan, stopwatch
        self.columns, self.label_profiles = prepared.columns, prepared.label_profiles
        self.outcome = Outcome(list(start.history), output_sizes=start.output_sizes, schema=prepared.schema)
        self.outcome.columns = self.columns.metadata | {"ragged": prepared.ragged}
        self.outcome.fitted_steps = [
            record for _, record in self.columns.record["steps"] if state.rank() == 0
        ]
        self.lr_scale = (plan.virtual_workers or state.size()) if plan.scale_lr else 1
        self.keeps_generators = False  # whether a checkpoint's random states go on
        self._framework = framework
        self._steps_between_commits = plan.takes_checkpoints and plan.checkpoint_steps
        self._spoilt_before: set[str] | None = None  # this epoch
        # The seed of this rank's generators, for use once all ranks have the same weights.
        stream = start.epochs * state.size() + state.rank()
        self.own_seed = core.derive_seed(start.seed, stream) >> 1 if stream else start.seed
        self._identity = plan.identity | prepared.identity
        self._history = History()
        self._good_epochs = plan.stored_epochs
        # A leader that has been given up may wake, so only the driver writes for an elastic fit.
        writes = self.leads and not plan.is_elastic
        self._shared_file = plan.file if writes and plan.file and plan.file.is_shared() else None
        self._next_report = 0.0 if plan.show_progress else float("inf")
        self._first_report: tuple[float, int] | None = None  # its time, and the rows taken by then
        with stopwatch.span(timing.LOADING):
            self._load(sides, plan.with_preprocess(prepared.preprocess), prepared)
        self.outcome.steps = self.training.steps
        # The steps that the current epoch has taken, and those of them that the latest checkpoint holds.
        self.steps = self.saved_step = self.training.steps_done

    def _load(self, sides: Sequence[Any], plan: Plan, prepared: Prepared) -> None:
        start = plan.start
        self.watch = Watch(plan.features, plan.tensors, start.changed_features)
        watched = self.watch.over(plan.loader_keywords().get("row_transform"))
        loader = functools.partial(loading.loader_of, plan=plan, ragged=prepared.ragged, **watched)
        self.validation: Passes | None = None
        for held_out in sides[1:]:
            make = functools.partial(loader, batch_size=plan.val_batch_size)
            self.validation = self._passes(
                held_out, make, plan.validation_steps, Place(), functions=plan.functions()
            )
            if plan.validation_steps:
                taken = start.validated
                self.validation.skip(start.epochs * plan.validation_steps if taken is None else taken)
        self.training = self._passes(
            sides[0],
            functools.partial(loader, batch_size=plan.batch_size, shuffle=plan.shuffle, seed=start.seed),
            plan.train_steps,
            start.place,
            start.epoch_step if start.ranks == state.size() else 0,
            plan.is_restart,
            prepared.order,
            plan.functions(augments=True),
        )

    @property
    def leads(self) -> bool:
        """Whether it is this process that reports and writes."""
        return state.rank() == 0

    def identify(self, **values: Any) -> None:
        """Add to what this fit is known by, in JSON's types. Raise `OtherFit` if the run has other values."""
        self.plan.start.check_identity(values)
        self._identity |= values

    def check_batch_norms(self, layers: Mapping[str, bool]) -> None:
        """Refuse batches that are too small for these layers, given by name with whether each is spatial."""
        who, rows = self.training.fewest_rows()
        for name, is_spatial in layers.items():
            # One image has many positions to take statistics over, so asking for batches of one is sound.
            if (needed := 1 if is_spatial and self.plan.batch_size == 1 else 2) > min(rows):
                raise InputError(
                    f"the batch norm layer {name!r} needs {needed} row(s) in every batch, but {who} "
                    f"has {sum(rows)} training row(s) for {len(rows)} "
                    "step(s); use a larger batch_size, fewer workers or more rows"
                )

    def restore(self, resume: Callable[[Saved], object], warm_start: Callable[[Saved], object]) -> Saved:
        """Give the plan's checkpoint, if it has one, to one of these. Return it if it is to be resumed."""
        plan = self.plan
        if (checkpoint := plan.resume_from or plan.weights_from) is None:
            return {}
        with self.resuming():
            earlier, saved = self._framework.load(checkpoint)
            self.keeps_generators = plan.resume_from is not None and earlier.seed == plan.start.seed
            (resume if plan.resume_from else warm_start)(saved)
        return saved if plan.resume_from else {}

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

    def begin(self, loop: Loop) -> None:
        self._loop = loop

    def epochs(self) -> range:
        """Return the epochs that are left, numbered as in this fit's history."""
        return range(len(self.outcome.history), 0 if self.plan.start.finished else self.plan.epochs)

    def step(self, batch: Any) -> None:
        """Learn from one batch, report the progress, and commit a checkpoint if one is due. Collective."""
        if self._spoilt_before is None:  # some models keep infinities on purpose
            self._spoilt_before = set(self._loop.spoilt_weights())
        loss, can_commit = self._loop.learn(batch)
        self.steps += 1
        if (now := time.monotonic()) >= self._next_report:
            self._report(now, loss)
        every = self._steps_between_commits
        if can_commit and self.steps < self.training.steps:
            if every and self.steps // every > self.saved_step // every:
                self.check_weights()
                self._commit(False, Checkpointed)
            self._pause()

    def check_loss(self, loss: float, step: int, blame: Callable[[], str], is_training: bool = True) -> None:
        """`step` counts from 1, and `blame` says which of its rows are the cause."""
        if math.isfinite(loss):
            return
        text = (
            f"the {'loss' if is_training else 'validation loss'} is {loss} at {self._place(step)}: {blame()}"
        )
        if is_training and (self.plan.seed_was_given or self.plan.virtual_workers):
            text += f"; estimator.replay(df, {self.training.position}) returns that step's rows"
            text += "" if self.plan.seed_was_given else f" (this fit drew random_seed={self.plan.start.seed})"
        raise FloatingPointError(text)

    def check_weights(self) -> None:
        """Raise if this epoch has made one that was finite no longer so. Collective."""
        if self._spoilt_before is not None:
            collectives.barrier()  # a rank whose loss is to blame says so, and does not arrive
            for name in self._loop.spoilt_weights():
                if name not in self._spoilt_before:
                    raise FloatingPointError(f"{name} is not finite after {self._place(self.steps)}")

    def end_epoch(self, summary: dict[str, Any], stops: bool) -> bool:
        """Record and commit an epoch. Return whether the fit `stops`, or the driver says so. Collective."""
        plan, history = self.plan, self.outcome.history
        history.append(entry := {"epoch": len(history), **summary})
        self.steps, self._spoilt_before = 0, None
        is_last = stops or (len(history) == plan.epochs and not plan.open_ended)
        self._commit(is_last, functools.partial(EpochEnded, entry, self.training.steps))
        if is_last:
            return stops
        answer = plan.asks_driver and self._by_leader("on_epoch_end", lambda: events.ask(Stops()))
        if answer is None:
            raise InputError("on_epoch_end runs on the driver, which rank 0 cannot reach")
        if not answer:
            self._pause()
        elif plan.takes_checkpoints:
            self._commit(True, Checkpointed)
        return answer

    def conclude(self) -> Outcome | None:
        """Return what this process hands back. Collective."""
        return self.outcome

    def keep_file(self, name: str, contents: bytes | None) -> None:
        """On rank 0, write a file beside the checkpoint, or remove it given None. It needs a store."""
        if self._shared_file:
            self._shared_file.write_beside(name, contents, self._good_epochs)
        elif not events.send(FileChanged(name, contents)):
            self.outcome.files[name] = contents

    def _place(self, step: int) -> str:
        return f"step {step} of epoch {len(self.outcome.history) + 1}"

    def _report(self, now: float, loss: float | None) -> None:
        self._next_report = now + _REPORT_INTERVAL
        if not self.leads:
            return
        since, before = self._first_report = self._first_report or (now, self.training.rows_taken)
        rate = (self.training.rows_taken - before) / (now - since) if now > since else None
        events.send(Stepped(len(self.outcome.history), self.steps, self.training.steps, loss, rate))

    def _commit(self, finished: bool, event: Callable[[bytes | None], object]) -> None:
        """Take a checkpoint. One that is neither written nor streamed reaches the driver at the end."""
        self.saved_step = self.steps
        if not self.plan.takes_checkpoints:
            if self.leads:
                events.send(event(None))
            return
        reached = self._reached(finished)

        def save() -> None:
            if (checkpoint := self._loop.dump(reached)) is not None:
                if self._shared_file:
                    self._shared_file.write(checkpoint, self._good_epochs)
                else:
                    self.outcome.checkpoint = checkpoint
                events.send(event(self.outcome.checkpoint))

        with self.stopwatch.span(timing.CHECKPOINTS):
            self._by_all(save)
        self._good_epochs = reached.epochs

    def _reached(self, finished: bool) -> FitState:
        plan, outcome = self.plan, self.outcome
        return FitState(
            seed=plan.start.seed,
            epochs=plan.first_epoch + len(outcome.history),
            place=self.training.place(),
            epoch_step=self.steps,
            validated=self.validation.position if self.validation and plan.validation_steps else None,
            ranks=state.size(),
            threads=plan.start.threads,
            encodings=self.columns.record,
            identity=self._identity,
            id=plan.start.id,
            history=self._history.catch_up(outcome.history),
            finished=finished,
            output_sizes=outcome.output_sizes,
            changed_features=self.watch.agree(),
        )

    # A fit with virtual workers does the rest in its own way.

    def _passes(
        self, shard: Any, make_loader: Callable[[Shard], Loader], /, *args: Any, **kwargs: Any
    ) -> Passes:
        return Passes(make_loader(shard), *args, **kwargs)

    def _by_leader(self, label: str, work: Callable[[], T]) -> T:
        return broadcast_object(work() if self.leads else None, name=label)  # type: ignore[return-value]

    def _by_all(self, work: Callable[[], object]) -> None:
        work()
        collectives.barrier()  # a rank that failed in its next step would end the job before this was safe

    def _pause(self) -> None:
        """Called wherever a checkpoint could be taken, and the fit goes on."""


def means(sums: Sequence[float], rows: int) -> list[float]:
    """Return the means over all ranks' rows, given this rank's sums over its `rows`. Collective."""
    totals = collectives.allreduce(np.array([*sums, rows], dtype=np.float64), op=collectives.Sum)
    return [float(total / totals[-1]) for total in totals[:-1]]

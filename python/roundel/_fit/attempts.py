"""The driver's side of a running fit: keeping its checkpoints, and going on from one."""

import contextlib
import copy
import dataclasses
import functools
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from roundel._errors import WorkerError
from roundel._fit.fit import Framework, Outcome
from roundel._fit.plan import Plan
from roundel._fit.reports.history import Log
from roundel._fit.reports.progress import (
    Checkpointed,
    EpochEnded,
    FileChanged,
    Progress,
    Regrouped,
    Stepped,
    Stops,
)
from roundel._fit.state import FitState, OtherFit

Attempt = Callable[[Plan, "Receiver"], list[Outcome]]
OnEpoch = Callable[[dict[str, Any]], object]  # takes an entry of the history, and may return true to stop
Event = Stepped | Checkpointed | EpochEnded | FileChanged


class Ended(NamedTuple):
    outcomes: list[Outcome]  # of the attempt that succeeded
    lost: float  # the seconds that went before it
    processes: list[int]  # that an elastic fit has had


class Receiver(contextlib.ExitStack):
    """Shows progress, writes the logs, and keeps the checkpoints that are streamed."""

    def __init__(self, plan: Plan, on_epoch: OnEpoch) -> None:
        super().__init__()
        self._on_epoch, self._stops = on_epoch, False
        self._file = file = plan.file
        self._latest: bytes | None = None
        self._first_epoch = plan.first_epoch
        self._epochs_heard = len(plan.start.history)
        self._good_epochs = plan.stored_epochs
        self._log: Log | None = None
        self.progress = Progress(None if plan.open_ended else plan.epochs, plan.show_progress)
        if file and (folder := file.store.get_logs_path(file.run_id)) and Log.is_available():
            self._log = Log(file.store, folder, plan.first_epoch)
        self.callback(self.progress.close)

    def on_event(self, rank: int, event: Event | Regrouped | Stops) -> bool:
        if isinstance(event, EpochEnded) and event.entry["epoch"] < self._epochs_heard:  # from a new leader
            event = Checkpointed(event.checkpoint)
        if isinstance(event, Regrouped):
            if self.progress.processes[-1:] != [event.processes]:
                self.progress.processes.append(event.processes)
            self.catch_up(event.history, event.steps)
        elif not isinstance(event, Stops):
            self._take(event)
        if isinstance(event, EpochEnded) and not self._stops:
            self._stops = bool(self._on_epoch(copy.deepcopy(event.entry)))
        return self._stops

    def _take(self, event: Event) -> None:
        if isinstance(event, FileChanged):
            assert self._file
            self._file.write_beside(event.name, event.contents, self._good_epochs)
            return
        if not isinstance(event, Stepped):
            self._epochs_heard += isinstance(event, EpochEnded)
            self._keep(event.checkpoint)
            self._good_epochs = self._first_epoch + self._epochs_heard
        if isinstance(event, EpochEnded) and self._file and self._log:
            with self._file.writing(self._good_epochs):
                self._log.add(event.entry)
        if not isinstance(event, Checkpointed):
            self.progress.show(event)

    def catch_up(self, history: Sequence[dict[str, Any]], steps: int) -> None:
        """Report the epochs whose events were lost."""
        for entry in history[self._epochs_heard :]:
            self.on_event(0, EpochEnded(entry, steps, None))

    def latest(self) -> bytes | None:
        """Return the run's latest checkpoint. It may be an earlier fit's."""
        return self._file.read() if self._latest is None and self._file else self._latest

    def finish(self, outcome: Outcome) -> None:
        """Take rank 0's outcome, which repeats what may have been lost."""
        self._keep(outcome.checkpoint)
        self.catch_up(outcome.history, outcome.steps)
        for name, contents in outcome.files.items():
            self.on_event(0, FileChanged(name, contents))

    def _keep(self, checkpoint: bytes | None) -> None:
        if checkpoint is not None and checkpoint != self._latest:
            self._latest = checkpoint
            if self._file:
                self._file.write(checkpoint, self._good_epochs)

    def begin_attempt(self) -> None:
        """The next rank 0 may share the store, and then what this one streamed would be out of date."""
        if self._file:
            self._latest = None


def run(attempt: Attempt, plan: Plan, framework: Framework, on_epoch: OnEpoch) -> Ended:
    """Fit afresh, from the run's checkpoint, or from its weights alone."""
    fit = functools.partial(_with_restarts, attempt, framework, on_epoch)
    if plan.file is None:
        return fit(plan)
    with plan.file.claimed():
        if (checkpoint := plan.file.read()) is None:
            return fit(plan)
        try:
            saved = framework.load(checkpoint)[0]
        except Exception as error:  # a damaged file can fail in any way inside the framework's loader
            raise ValueError(plan.cannot_resume(error)) from error
        # An interrupted warm start is resumed like any other fit, if its checkpoint has an identity.
        if not plan.warm_start or (saved.identity and not saved.finished):
            try:
                return fit(_resuming(plan, saved, checkpoint))
            except OtherFit as difference:
                if not plan.warm_start:
                    raise ValueError(
                        f"cannot resume run_id {plan.file.run_id!r}, whose checkpoint is of another fit: "
                        f"{difference}. Choose another run_id to start afresh, or give warm_start=True to "
                        "start a new run there from its weights"
                    ) from None
        _say(plan, f"starting a new run from the checkpoint's weights, after {saved.epochs} epoch(s)")
        start = dataclasses.replace(plan.start, encodings=saved.encodings)  # the weights know those codes
        return fit(dataclasses.replace(plan, start=start, weights_from=checkpoint))


def _resuming(plan: Plan, saved: FitState, checkpoint: bytes) -> Plan:
    """Return the plan that goes on from an earlier call's checkpoint."""
    start = saved.taken_over_by(plan.start)
    if plan.seed_was_given and plan.start.seed != saved.seed:
        start = dataclasses.replace(start, seed=plan.start.seed, epoch_step=0)
    other_split = saved.format == 1 and isinstance(plan.validation, float)
    if other_split:
        start = dataclasses.replace(start, epoch_step=0, place=start.place._replace(order="of another split"))
    plan = dataclasses.replace(
        plan,
        start=start,
        resume_from=checkpoint,
        is_restart=not saved.finished,
        keeps_best=not other_split,
    )
    saved.check_identity(plan.identity)
    if not plan.open_ended and plan.epochs < len(start.history) + bool(saved.epoch_step):
        raise OtherFit(
            f"it was interrupted after {len(start.history)} epoch(s) and {saved.epoch_step} step(s), "
            f"which is past the total of epochs={plan.epochs}"
        )
    if other_split:
        warnings.warn(
            "the run's checkpoint has format 1, whose validation split cannot be kept. Other rows are held "
            "out from here on, some of which have been trained on, and the best figure starts afresh",
            stacklevel=4,
        )
    _say(plan, f"resuming from the run's checkpoint, after {saved.epochs} epoch(s)")
    return plan


def _with_restarts(attempt: Attempt, framework: Framework, on_epoch: OnEpoch, plan: Plan) -> Ended:
    began, lost, restarts = time.monotonic(), 0.0, 0
    own_checkpoint = False
    with Receiver(plan, on_epoch) as receiver:
        while True:
            try:
                outcomes = attempt(plan, receiver)
                break
            except WorkerError as error:
                if not error._was_lost or restarts == plan.max_restarts:
                    raise
                cause = str(error).splitlines()[0].rstrip(":")
                if (checkpoint := receiver.latest()) is not None:
                    reached = framework.load(checkpoint)[0]
                    if own_checkpoint := reached.id == plan.start.id:
                        plan = plan.restarting(reached, checkpoint)
                        receiver.catch_up(reached.history, plan.train_steps or reached.place.pass_steps)
            restarts += 1
            place = f"{len(plan.start.history)} epoch(s) and {plan.start.epoch_step} step(s)"
            line = f"roundel: {cause}. Restart {restarts} of {plan.max_restarts}, after {place}"
            tqdm.write(line, sys.stderr)
            receiver.begin_attempt()
            lost = time.monotonic() - began
        if difference := outcomes[0].other_fit:
            if own_checkpoint:
                raise ValueError(f"cannot restart the fit, which has changed since it began: {difference}")
            raise OtherFit(difference)
        receiver.finish(outcomes[0])
    return Ended(outcomes, lost, receiver.progress.processes)


def _say(plan: Plan, text: str) -> None:
    if plan.show_progress:
        print(f"roundel: {text}", file=sys.stderr)

"""The driver's end of a running fit."""

import contextlib
from collections.abc import Sequence
from typing import Any

from roundel._fit.fit import Outcome
from roundel._fit.plan import Plan
from roundel._fit.reports.logs import Log
from roundel._fit.reports.progress import Checkpointed, EpochEnded, FileChanged, Progress, Stepped


class Receiver(contextlib.ExitStack):
    """Shows progress, writes the logs, and keeps the checkpoints that are streamed."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._file = file = plan.file
        self._latest: bytes | None = None
        self._first_epoch = plan.first_epoch
        self._epochs_heard = len(plan.start.history)
        self._good_epochs = plan.stored_epochs
        self._log: Log | None = None
        self._progress = Progress(None if plan.open_ended else plan.epochs, plan.show_progress)
        if file and (folder := file.store.get_logs_path(file.run_id)) and Log.is_available():
            self._log = Log(file.store, folder, plan.first_epoch)
        self.callback(self._progress.close)

    def on_event(self, rank: int, event: Stepped | Checkpointed | EpochEnded | FileChanged) -> None:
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
            self._progress.show(event)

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

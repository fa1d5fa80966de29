"""The driver's end of a running fit."""

import contextlib

from roundel._estimator.logs import Log
from roundel._estimator.procedure import Outcome, Plan
from roundel._estimator.progress import EpochEnded, FileChanged, Progress, Stepped


class Receiver(contextlib.ExitStack):
    """Shows progress, writes the logs, and keeps the checkpoints that are streamed."""

    def __init__(self, plan: Plan, run_id: str) -> None:
        super().__init__()
        self._file = plan.file
        self._latest: bytes | None = None
        self._epochs_heard = 0
        self._log: Log | None = None
        self._progress = Progress(plan.epochs, plan.show_progress)
        if self._file:
            self.enter_context(self._file.marked())
            if (folder := self._file.store.get_logs_path(run_id)) and Log.is_available():
                self._log = Log(self._file.store, folder, plan.start.epochs)
        self.callback(self._progress.close)

    def on_event(self, rank: int, event: Stepped | EpochEnded | FileChanged) -> None:
        if isinstance(event, FileChanged):
            assert self._file
            self._file.write_beside(event.name, event.contents)
            return
        if isinstance(event, EpochEnded):
            self._epochs_heard += 1
            self._keep(event.checkpoint)
            if self._log:
                self._log.add(event.entry)
        self._progress.show(event)

    def finish(self, outcome: Outcome) -> bytes:
        """Take rank 0's outcome, which repeats what may have been lost, and return the last checkpoint."""
        self._keep(outcome.checkpoint)
        for entry in outcome.history[self._epochs_heard :]:
            self.on_event(0, EpochEnded(entry, outcome.steps, None))
        if self._latest is not None:
            return self._latest
        assert self._file, "rank 0 holds the checkpoint back only when it has written it"
        return self._file.store.read(self._file.path)

    def _keep(self, checkpoint: bytes | None) -> None:
        if checkpoint is not None and checkpoint != self._latest:
            self._latest = checkpoint
            if self._file:
                self._file.write(checkpoint)

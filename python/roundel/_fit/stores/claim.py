"""One fit at a time in a run's folder.

A fit's claim is an empty file there, beside a second file that its driver keeps rewriting. A newcomer watches
that one: a change shows that the fit is alive, and silence that it is dead. So the store needs no locks, and
the machines no common clock.
"""

import contextlib
import json
import os
import posixpath
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from roundel._comm import settings
from roundel._fit.stores.store import FilesystemStore

_CLAIM, _PULSE = ".fitting-", ".pulse-"
_LONGEST_LEASE = 600.0


class Taken(ValueError):
    """Another fit has the run."""


class Claim:
    """It goes to the workers too. One that sees its file shares the driver's store."""

    def __init__(self, store: FilesystemStore, folder: str, run_id: str) -> None:
        self._store, self._folder, self._run_id = store, store.get_localized_path(folder), run_id
        self._id = uuid.uuid4().hex
        self._lease = min(settings.timeout(), _LONGEST_LEASE)

    def stands(self) -> bool:
        return bool(self._store.fs.exists(self._path(_CLAIM, self._id)))

    def check(self) -> None:
        """Keep a fit that was taken for dead from writing over its successor."""
        if not self.stands():
            raise FileNotFoundError(
                f"this fit's claim on run_id {self._run_id!r} is gone: the run's folder was removed, "
                "or another fit took it over while this one was silent"
            )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold the run, on the driver, or raise `Taken`."""
        lease, interval = self._lease, min(self._lease / 6, 1.0)
        holds, over = threading.Event(), threading.Event()

        def keep_beating() -> None:
            while not over.wait(interval):
                with contextlib.suppress(Exception):  # a lasting fault shows at the next checkpoint
                    self._beat(holds.is_set())

        with contextlib.ExitStack() as stack:
            stack.callback(self._remove, self._id)
            self._store._make_folder(self._folder)
            self._beat(False)
            self._store.fs.pipe_file(self._path(_CLAIM, self._id), b"")
            thread = threading.Thread(target=keep_beating, name="roundel-claim", daemon=True)
            thread.start()
            stack.callback(thread.join, lease)
            stack.callback(over.set)
            self._outlast_rivals(lease, interval)
            holds.set()
            yield

    def _outlast_rivals(self, lease: float, interval: float) -> None:
        names = map(posixpath.basename, self._store.fs.ls(self._folder, detail=False))
        rivals = {name.removeprefix(_CLAIM) for name in names if name.startswith(_CLAIM)} - {self._id}
        began = time.monotonic()
        for rival in sorted(rivals):
            last, since, told = self._pulse_of(rival), began, False
            # The clocks may disagree, so even an old pulse is watched for a few beats.
            patience = min(max(lease - (time.time() - last.get("time", 0)), 3 * interval), lease)
            while time.monotonic() - since < patience and self._store.fs.exists(self._path(_CLAIM, rival)):
                time.sleep(interval / 4)
                if (pulse := self._pulse_of(rival)) and pulse != last:
                    if pulse["holds"] or rival < self._id:  # of two that start together, one gives way
                        raise Taken(
                            f"another fit is running under run_id {self._run_id!r}, in {pulse['driver']}: "
                            "fits that run at the same time need different values of run_id"
                        )
                    last, since, patience = pulse, time.monotonic(), lease
                elif not told and time.monotonic() - since > 4 * interval:
                    told = True
                    print(
                        f"roundel: an earlier fit of run_id {self._run_id!r} seems to have died; "
                        f"waiting {patience:.0f} s for its claim to lapse",
                        file=sys.stderr,
                    )
            self._remove(rival)

    def _beat(self, holds: bool) -> None:
        driver = f"process {os.getpid()} on {socket.gethostname()}"
        pulse = json.dumps({"time": time.time(), "holds": holds, "driver": driver})
        self._store.fs.pipe_file(self._path(_PULSE, self._id), pulse.encode())

    def _pulse_of(self, claim: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._store.read(self._path(_PULSE, claim))))
        except (FileNotFoundError, json.JSONDecodeError):  # it may be in the middle of a write
            return {}

    def _remove(self, claim: str) -> None:
        for kind in (_CLAIM, _PULSE):
            self._store._remove(self._path(kind, claim))

    def _path(self, kind: str, claim: str) -> str:
        return posixpath.join(self._folder, kind + claim)

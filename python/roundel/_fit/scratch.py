"""The files that loggers and `ModelCheckpoint` write. They go to a local folder, and on to the store."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from roundel._fit.fit import Fit


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A temporary folder that goes even if this process is killed.

    A shell removes it once its input ends. It has its own session, to outlive the worker's process group.
    """
    with tempfile.TemporaryDirectory(prefix="roundel-") as folder:
        command = ["/bin/sh", "-c", 'read _; rm -rf -- "$0"', folder]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as remover:
            try:
                yield folder
            finally:
                remover.communicate(b"\n")  # a forked child may be holding the input open


class Scratch:
    """A local folder that stands for the run's folder, which a worker may be unable to reach."""

    def __init__(self, root: str, fit: Fit) -> None:
        self._root = Path(root).resolve()
        self._fit = fit
        self._sent: dict[Path, tuple[int, int]] = {}
        file = fit.plan.file
        self.is_kept = file is not None
        self.logs = str(self._root / (file.store.get_logs_subdir() if file else "logs"))
        self.checkpoints = str(self._root / "checkpoints")

    def publish(self) -> None:
        """Make the run's folder follow what has changed here."""
        if not self.is_kept or not self._fit.leads:
            return
        found = {path: path.stat() for path in self._root.rglob("*") if path.is_file()}
        versions = {path: (status.st_mtime_ns, status.st_size) for path, status in found.items()}
        for path, version in versions.items():
            if self._sent.get(path) != version:
                self._fit.keep_file(path.relative_to(self._root).as_posix(), path.read_bytes())
        for path in self._sent.keys() - versions.keys():
            self._fit.keep_file(path.relative_to(self._root).as_posix(), None)
        self._sent = versions

"""Using one of Spark's or Ray's Python workers for a job, and handing it back as it was."""

import contextlib
import io
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from roundel._comm.channel import Message
from roundel._job.environment import stale_names

_POLL_SECONDS = 0.1
_CHUNK_BYTES = 1 << 20


def project_path() -> list[str]:
    """Where the driver finds modules that are not installed. A worker that shares the files can too."""
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    entries = map(os.path.abspath, sys.path)
    return [entry for entry in entries if not entry.startswith(installed) and "-packages" not in entry]


class Link(Protocol):
    def send(self, message: Message) -> bool:
        """Return whether the driver gets `message`."""


@contextlib.contextmanager
def process_state(env: Mapping[str, str], path: Sequence[str]) -> Iterator[None]:
    """Add `env` and `path`, then undo that, and whatever else the job did to them or to the directory."""
    old_env, old_path, old_directory = dict(os.environ), sys.path[:], os.getcwd()
    os.environ.update(env)
    for name in stale_names():
        del os.environ[name]
    sys.path += [entry for entry in path if entry not in old_path]
    _apply_thread_count()
    try:
        yield
    finally:
        for name in os.environ.keys() - old_env.keys():
            del os.environ[name]
        os.environ.update(old_env)
        sys.path[:] = old_path
        os.chdir(old_directory)
        _apply_thread_count()


@contextlib.contextmanager
def torch_group_ended() -> Iterator[None]:
    """End a `torch.distributed` group that a successful job leaves, which the next would take for its own."""

    def has_group() -> bool:
        module = sys.modules.get("torch.distributed")
        return bool(module and module.is_available() and module.is_initialized())

    had_group = has_group()
    yield
    if has_group() and not had_group:
        sys.modules["torch.distributed"].destroy_process_group()
    if accelerate := sys.modules.get("accelerate.state"):  # where Hugging Face's Trainer keeps its rank
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)


def _apply_thread_count() -> None:
    # The engine sets this variable to the task's cores. Torch reads it only when it is first imported.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if (
        (torch := sys.modules.get("torch"))
        and threads.isdecimal()
        and 0 < int(threads) != torch.get_num_threads()
    ):
        torch.set_num_threads(int(threads))


class _Stream:
    """One of the standard streams, diverted to a file.

    A pipe would need no polling, but native code that filled it while holding the GIL would wait for ever.
    """

    def __init__(self, name: str, fd: int) -> None:
        self._name = name
        self._fd = fd
        self._text = getattr(sys, name)
        self._line_buffering = self._set_line_buffering(True)
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - closed by restore()
        self._sent = 0
        self._original = os.dup(fd)
        os.dup2(self._file.fileno(), fd)

    def forward(self, link: Link) -> None:
        while data := os.pread(self._file.fileno(), _CHUNK_BYTES, self._sent):
            self._sent += len(data)
            if not link.send(Message("output", [data], stream=self._name)):
                with contextlib.suppress(OSError):
                    os.write(self._original, data)  # the executor's log

    def restore(self, link: Link) -> None:
        self._set_line_buffering(self._line_buffering)
        setattr(sys, self._name, self._text)
        os.dup2(self._original, self._fd)
        self.forward(link)
        os.close(self._original)
        self._file.close()

    def _set_line_buffering(self, wanted: bool) -> bool:
        """Flush, and return the earlier setting."""
        if not isinstance(self._text, io.TextIOWrapper) or self._text.closed:
            return wanted
        earlier = self._text.line_buffering
        self._text.reconfigure(line_buffering=wanted)
        return earlier


@contextlib.contextmanager
def output_sent_to(link: Link) -> Iterator[None]:
    """Send the driver all that this process and its children write, from Python or from native code."""
    streams = [_Stream("stdout", 1), _Stream("stderr", 2)]
    over = threading.Event()

    def forward() -> None:
        while not over.wait(_POLL_SECONDS):
            for stream in streams:
                stream.forward(link)

    thread = threading.Thread(target=forward, name="roundel-output", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        for stream in streams:
            stream.restore(link)

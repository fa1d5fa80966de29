"""Workers' output on the driver: whole lines, each marked with its rank."""

import collections
import contextlib
import os
import re
import sys
import time
import warnings
from typing import IO

from roundel._comm.channel import Blob

STREAMS = ("stdout", "stderr")

# A carriage return ends a line too, or a progress bar would show nothing until it was full.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_LONGEST_LINE = 1 << 20
_TAIL_LINES = 40


class Output:
    """Writes to `stdout` and `stderr` (by default this process's), and to files under `folder` if given."""

    def __init__(
        self,
        size: int,
        *,
        stdout: IO[str] | None = None,
        stderr: IO[str] | None = None,
        timestamps: bool = False,
        folder: str | os.PathLike[str] | None = None,
        first: int | None = None,
    ) -> None:
        """With `first`, these are an elastic job's ranks from that one on, whose files may exist."""
        self.first = first or 0
        self._targets = {"stdout": stdout, "stderr": stderr}
        self._timestamps = timestamps
        self._partial: dict[tuple[int, str], bytes] = {}
        self._tails = [collections.deque[str](maxlen=_TAIL_LINES) for _ in range(size)]
        self._warned = False
        self._paths: dict[tuple[int, str], str] = {}
        if folder is not None:
            for rank in range(size):
                rank_folder = os.path.join(folder, f"rank.{self.first + rank:0{len(str(size - 1))}}")
                os.makedirs(rank_folder, exist_ok=True)
                for stream in STREAMS:
                    self._paths[rank, stream] = os.path.join(rank_folder, stream)
                    open(self._paths[rank, stream], "w" if first is None else "a").close()

    def write(self, rank: int, stream: str, data: Blob) -> None:
        """Show the lines that `data` completes."""
        pending = self._partial.pop((rank, stream), b"") + data
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        lines, rest = _LINE.findall(pending, 0, end), pending[end:]
        if len(rest) > _LONGEST_LINE:
            lines.append(rest + b"\n")
        elif rest:
            self._partial[rank, stream] = rest
        if lines:
            self._show(rank, stream, [line.decode(errors="replace") for line in lines])

    def flush(self, rank: int | None = None) -> None:
        """Show the unfinished lines of one rank, or of all."""
        for owner, stream in list(self._partial):
            if rank in (None, owner):
                self.write(owner, stream, b"\n")

    def tail(self, rank: int) -> str:
        """Return the last lines of a rank's stderr, which is all that a crash leaves."""
        return "".join(self._tails[rank]).rstrip()

    def warn(self, reason: object) -> None:
        """Say, once, that output is being lost."""
        if not self._warned:
            self._warned = True
            with contextlib.suppress(OSError, ValueError):  # stderr may be the stream that has closed
                text = f"Some of the workers' output cannot be shown, and the job goes on: {reason}"
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _show(self, rank: int, stream: str, lines: list[str]) -> None:
        if stream == "stderr":
            self._tails[rank].extend(lines)
        prefix = f"{time.asctime() if self._timestamps else ''}[{self.first + rank}]<{stream}>:"
        text = "".join(prefix + line for line in lines)
        try:
            if path := self._paths.get((rank, stream)):
                with open(path, "a", encoding="utf-8") as file:
                    file.write(text)
        except OSError as error:
            self.warn(error)
        try:
            target = self._targets[stream] or getattr(sys, stream)
            encoding = getattr(target, "encoding", None) or "utf-8"
            target.write(text.encode(encoding, "backslashreplace").decode(encoding))
            target.flush()
        except (OSError, ValueError) as error:
            self.warn(error)

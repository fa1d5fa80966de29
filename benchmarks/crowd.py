"""Start C++ ranks, eight on each test host, sum once, and end them. Count the control messages."""

import contextlib
import subprocess
import tempfile
import time

from harness import ROOT
from harness.program import confine, flags
from harness.tables import Target, figure, judged, print_table
from support.hosts import bridged_hosts

PROGRAM = ROOT / "build" / "bench" / "benchmarks" / "cpp" / "roundel_crowd"
TARGET = Target("at most", 2.5)
ON_A_HOST = 8


def run_job(size: int) -> tuple[int, float]:
    """Return its messages and its seconds."""
    with bridged_hosts(size // ON_A_HOST) as hosts, contextlib.ExitStack() as stack:
        folder, began, ranks = stack.enter_context(tempfile.TemporaryDirectory()), time.monotonic(), []
        for rank in range(size):
            command = hosts[rank // ON_A_HOST].command(PROGRAM, rank, size, f"{folder}/address")
            ranks.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(ranks[-1].kill)
        said = [each.communicate(timeout=300)[0] for each in reversed(ranks)]
        return sum(map(int, said)), time.monotonic() - began


def main() -> None:
    options = flags(__doc__, ranks=([128, 256], [16, 32])).parse_args()
    confine()
    rows, before = [], None
    for size in options.ranks:
        messages, seconds = run_job(size)
        growth = judged(messages, before, TARGET) if before else ["", ""]
        rows.append([str(size), str(size // ON_A_HOST), figure(seconds), f"{messages:,}", *growth])
        before = messages
    print_table(["Ranks", "Hosts", "Seconds", "Control messages", "Over the row above", "Target"], rows)


if __name__ == "__main__":
    main()

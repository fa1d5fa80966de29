"""Run the benchmarks one after another, write their tables into docs/performance.md, and redraw its plots.

The machine should be otherwise idle. A benchmark that fails, or is not run, keeps its table. With --quick,
nothing is written.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

from harness import BENCHMARKS, ROOT, page, plots
from harness.program import ON_LOOPBACK, add_common_flags, log

# Each name's script, with its arguments.
SCRIPTS = {
    "allreduce": ["allreduce.py", "host"],
    "allreduce_tcp": ["allreduce.py", "tcp"],
    "allreduce_crowded": ["allreduce.py", "crowded"],
    "allreduce_halves": ["allreduce.py", "halves"],
    "idle": ["idle.py"],
    "step": ["step.py"],
    "sharded": ["sharded.py"],
    "step_delayed": ["step_delayed.py"],
    "fine_tuning": ["fine_tuning.py"],
    "start": ["start.py"],
    "crowd": ["crowd.py"],
    "fit": ["fit.py"],
    "transform": ["transform.py"],
    "handoff": ["handoff.py"],
    "tenfold": ["tenfold.py"],
    "lightning_step": ["lightning_step.py"],
    "keras_step": ["keras_step.py"],
    "graphs": ["graphs.py"],
    "raw_columns": ["raw_columns.py"],
    "loader": ["loader.py"],
    "spill": ["spill.py"],
    "bounds": ["bounds.py"],
    "csv_files": ["csv_files.py"],
    "ray_data": ["ray_data.py"],
    "vineyard_memory": ["vineyard_memory.py"],
    "failures": ["failures.py"],
    "virtual_workers": ["virtual_workers.py"],
    "recovery": ["recovery.py"],
}
IN_OLDEST = ["vineyard_memory"]  # these need packages that only the oldest environment has
EXECUTABLES = {
    name: ROOT / "build" / "bench" / "benchmarks" / "cpp" / f"roundel_{name}"
    for name in ("kernels", "projection")
}


def command_for(name: str, options: argparse.Namespace) -> list[str | Path]:
    if name in EXECUTABLES:
        return [EXECUTABLES[name]]
    script, *arguments = SCRIPTS[name]
    python = options.oldest / "bin" / "python" if name in IN_OLDEST else sys.executable
    passed_on = ["--quick"] * options.quick + (["--without", *options.without] if options.without else [])
    return [python, BENCHMARKS / script, *arguments, *passed_on]


def machine() -> str:
    """Tables are rewritten one at a time, so each says where it was measured."""
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = re.sub(r"\((R|TM)\)| Processor", "", model[1]) if model else platform.machine()
    return f"Measured on {len(os.sched_getaffinity(0))} cores: {name}."


def run(name: str, options: argparse.Namespace) -> bool:
    """Return whether it ran to its end. A target that is missed is a result, not a failure."""
    print(f"\n## {name}\n", flush=True)
    command, start = command_for(name, options), time.monotonic()
    if not Path(command[0]).exists():
        log(f"{command[0]} is missing; `make bench` builds it")
        return False
    ended = subprocess.run([*ON_LOOPBACK, *command], stdout=subprocess.PIPE, encoding="utf-8", check=False)
    print(ended.stdout, end="", flush=True)
    log(f"{name} took {time.monotonic() - start:.0f} s")
    if ended.returncode == 0 and not options.quick:
        note = "" if name == "projection" else machine()
        page.PAGE.write_text(
            page.with_region(page.PAGE.read_text("utf-8"), name, page.without_targets(ended.stdout), note),
            "utf-8",
        )
    return ended.returncode == 0


def main() -> None:
    names = [*SCRIPTS, *EXECUTABLES]
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_flags(parser)
    parser.add_argument("--only", nargs="*", choices=names, default=names, help="with none, only redraw")
    parser.add_argument("--oldest", type=Path, default=ROOT / ".venv-oldest", help="the oldest environment")
    options = parser.parse_args()
    os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # the models are there
    for name in options.only:
        page.region(page.PAGE.read_text("utf-8"), name)  # a missing marker must not waste a run
    failed = [name for name in options.only if not run(name, options)]
    if not options.quick:
        plots.draw(page.PAGE.read_text("utf-8"), page.PAGE.with_name("plots"))
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

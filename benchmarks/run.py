"""Run the benchmarks one after another, and print their tables. The machine should be otherwise idle."""

import argparse
import subprocess
import sys
from pathlib import Path

NAMES = ["allreduce", "step", "loader", "spill", "handoff", "fit", "lightning_step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    for name in parser.parse_args().only:
        print(f"\n## {name}\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)


if __name__ == "__main__":
    main()

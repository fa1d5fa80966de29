"""How a benchmark starts: its flags, and keeping it off the network."""

import argparse
import os
import signal
import sys
from typing import Any

from support import loopback

PEERS = ["gloo", "horovod", "openmpi", "mpich", "deepspeed"]
ON_LOOPBACK = [sys.executable, loopback.__file__]


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="only check that it runs, on little work")
    parser.add_argument("--without", nargs="+", choices=PEERS, default=[], help="peers to show as absent")


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where torch's tensors are")


def flags(description: str | None, **amounts: tuple[Any, Any]) -> argparse.ArgumentParser:
    """Return a parser with a flag for each of `amounts`, given as its default and its value under --quick."""
    is_quick = "--quick" in sys.argv
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add_common_flags(parser)
    for name, (full, quick) in amounts.items():
        kind = {"type": type(full[0]), "nargs": "+"} if isinstance(full, list) else {"type": type(full)}
        parser.add_argument(f"--{name}", default=quick if is_quick else full, help=f"default: {full}", **kind)
    return parser


def confine() -> None:
    """Start this program again where there is only loopback, unless it is there: peers listen everywhere."""
    if loopback.interfaces_up() != ["lo"]:
        os.execv(sys.executable, [*ON_LOOPBACK, sys.executable, *sys.argv])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the peers are ended too


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)

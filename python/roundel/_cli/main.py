"""The entry points."""

import argparse
import sys
from collections.abc import Sequence

from roundel import __version__
from roundel._cli import doctor, run


def main(argv: Sequence[str] | None = None) -> int:
    """`roundel`"""
    parser = argparse.ArgumentParser(prog="roundel", description="Distributed deep learning from DataFrames.")
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)
    commands.add_parser("run", help="run a command as every rank of a job")
    summary = "describe this installation, and test it on two ranks"
    commands.add_parser("doctor", help=summary, description=summary)

    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:  # a subparser would take flags from the user's command
        return run.main("roundel run", arguments[1:])
    parser.parse_args(arguments)
    return doctor.main()


def horovodrun(argv: Sequence[str] | None = None) -> int:
    """`horovodrun`, which is `roundel run`."""
    return run.main("horovodrun", sys.argv[1:] if argv is None else argv)

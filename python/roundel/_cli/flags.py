"""The flags of `roundel run`, which are those of `horovodrun`."""

import argparse

from roundel import __version__
from roundel._cli import settings


def _count(text: str) -> int:
    settings.positive(text)
    return settings.whole(text)


def make_parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=program,
        usage="%(prog)s -np N [flags] command [arguments]",
        description="Run a command as every rank of a job, on this machine or over ssh.",
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help="what each rank runs; its arguments arrive unchanged")
    add("-np", "--num-proc", type=_count, metavar="N", help="the number of ranks")
    add("-v", "--version", action="version", version=__version__)
    add("-cb", "--check-build", action="store_true", help="show what this installation supports")
    add("--verbose", action="store_true", help="say what is started where")
    add("--config-file", metavar="FILE", help="a YAML file of settings; flags beat it")

    where = parser.add_argument_group("hosts")
    add = where.add_mutually_exclusive_group().add_argument
    add("-H", "--hosts", help="hosts and their slots, such as a:2,b:4, filled in order")
    add(
        "-hostfile", "--hostfile", metavar="FILE", help="the same from a file, with lines such as `a slots=2`"
    )
    add = where.add_argument
    add("-p", "--ssh-port", type=_count, metavar="PORT", help="the port of the hosts' ssh servers")
    add("-i", "--ssh-identity-file", metavar="FILE", help="the private key for ssh")
    add("--start-timeout", type=settings.positive, metavar="N", help="seconds to reach each host, and init()")
    add(
        "-x",
        dest="variables",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a variable for the ranks; remote ones get only these, the search paths and the job's settings",
    )
    add(
        "--network-interface",
        "--network-interfaces",
        dest="interfaces",
        action="append",
        default=[],
        metavar="NAMES",
        help="the interfaces to use between hosts; repeat the flag, or separate them by commas",
    )

    add = parser.add_argument_group("elastic jobs, which either of the first two flags makes").add_argument
    add("--host-discovery-script", metavar="COMMAND", help="prints host:slots lines, and is run every second")
    add("--min-np", "--min-num-proc", type=_count, metavar="N", help="the fewest ranks; by default -np")
    add("--max-np", "--max-num-proc", type=_count, metavar="N", help="the most; by default all the slots")
    add("--slots-per-host", "--slots", type=_count, metavar="N", help="for a host that the script gives none")
    add("--reset-limit", type=settings.whole, metavar="N", help="how often the ranks may change")
    add("--elastic-timeout", type=settings.positive, metavar="N", help="seconds to wait for the fewest (600)")
    add(
        "--blacklist-cooldown-range",
        type=settings.positive,
        nargs=2,
        metavar=("LEAST", "MOST"),
        help="the seconds for which a failure bans a host; by default, for ever",
    )

    add = parser.add_argument_group("output").add_argument
    add("--output-filename", metavar="DIR", help="also write DIR/rank.N/stdout and stderr")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true", help="time each line")

    working = parser.add_argument_group("settings")
    without_effect = parser.add_argument_group("accepted, with no effect")
    settings.add_flags(working, without_effect)
    controllers = without_effect.add_mutually_exclusive_group()
    for flag in ("--gloo", "--mpi", "--jsrun"):
        controllers.add_argument(flag, action="store_true")
    for flag in ("--tcp", "--disable-cache"):
        without_effect.add_argument(flag, action="store_true")
    for flag in ("--mpi-args", "--binding-args"):
        without_effect.add_argument(flag, metavar="TEXT")
    return parser

"""`roundel run`"""

import argparse
import contextlib
import dataclasses
import json
import signal
import sys
from collections.abc import Sequence

from roundel._cli import doctor, settings
from roundel._cli.flags import make_parser
from roundel._comm.member import TICKET
from roundel._engines.local.elastic import program_on_hosts
from roundel._engines.local.hosts import Host, Ssh, place_ranks
from roundel._engines.local.processes import Placement, ProcessCrew
from roundel._errors import HorovodInternalError, WorkerError
from roundel._job import checks
from roundel._job.elastic_program import Limits, Seat
from roundel._job.environment import named_variables
from roundel._job.output import Output

_ELASTIC = ("max_np", "slots_per_host", "reset_limit", "elastic_timeout", "blacklist_cooldown_range")


def main(program: str, argv: Sequence[str]) -> int:
    """Return 0 if every rank did, and otherwise the status of the rank that failed first."""
    parser = make_parser(program)
    flags = parser.parse_args(argv)
    if flags.check_build:
        print(doctor.build_report())
        return 0
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if flags.num_proc is None:
        parser.error("-np, the number of ranks, is required")
    if not command:
        parser.error("there is no command to run")
    crew = None
    try:
        if flags.min_np is not None or flags.host_discovery_script is not None:
            _run_elastic(command, flags)
            return 0
        if any(getattr(flags, name) is not None for name in _ELASTIC):
            raise ValueError("the flags of an elastic job need --min-np or --host-discovery-script")
        placement = _placement(flags, place_ranks(flags.num_proc, flags.hosts, flags.hostfile))
        timestamps = flags.prefix_output_with_timestamp
        output = Output(placement.size, timestamps=timestamps, folder=flags.output_filename)
        crew = ProcessCrew(command, placement, output, exit_is_success=True)
        _interrupt_on_signals()
        crew.attend()
    except (ValueError, OSError, HorovodInternalError) as error:
        parser.error(str(error))
    except KeyboardInterrupt as interrupt:
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    except WorkerError as error:
        with contextlib.suppress(OSError):
            summary = str(error).partition("\n\n")[0]  # the rest is output that has been shown
            print(f"{program}: {summary}", file=sys.stderr)
        return crew.supervisor.failure.status if crew and crew.supervisor.failure else 1
    return 0


def _run_elastic(command: Sequence[str], flags: argparse.Namespace) -> None:
    def start(seat: Seat, placement: Placement) -> ProcessCrew:
        output = Output(
            1, timestamps=flags.prefix_output_with_timestamp, folder=flags.output_filename, first=seat.rank
        )
        place = seat.variables | {TICKET: json.dumps(seat.ticket)}
        return ProcessCrew(command, dataclasses.replace(placement, place=place), output, exit_is_success=True)

    limits = Limits.of(
        flags.num_proc,
        flags.min_np,
        flags.max_np,
        flags.elastic_timeout,
        flags.reset_limit,
        flags.blacklist_cooldown_range,
    )
    script, slots = flags.host_discovery_script, flags.slots_per_host
    program = program_on_hosts(
        limits, _placement(flags, []), start, script, slots, flags.hosts, flags.hostfile
    )
    _interrupt_on_signals()
    program.run()


def _placement(flags: argparse.Namespace, hosts: Sequence[Host]) -> Placement:
    return Placement(
        hosts,
        Ssh(flags.ssh_port, flags.ssh_identity_file),
        interfaces=checks.interface_names(",".join(flags.interfaces)),
        start_timeout=flags.start_timeout,
        env=named_variables(flags.variables) | settings.variables(flags),
        verbose=flags.verbose,
    )


def _interrupt_on_signals() -> None:
    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, interrupt)

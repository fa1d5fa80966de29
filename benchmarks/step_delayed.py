"""Time the wide model's step between two test hosts whose wire takes 1 ms each way."""

import subprocess
import sys

from harness import BENCHMARKS, RANKS
from harness.lineup import Lineup, entries
from harness.program import confine, flags
from harness.tables import micros, print_table, ratio
from harness.turns import race
from step import DDP
from support.hosts import bridged_hosts


def main() -> None:
    options = flags(
        __doc__, turns=(7, 1), heats=(1, 1), seconds=(0.3, 0.005), delay=(0.001, 0.001)
    ).parse_args()
    confine()
    model = "linear" if options.quick else "wide"
    with Lineup("step", options.without) as lineup:
        hosts = lineup.enter_context(bridged_hosts(RANKS))
        for host in hosts:
            subprocess.run(host.cut_command(), check=True)
        words = [BENCHMARKS / "harness" / "wire.py", options.delay, *(host.port for host in hosts)]
        command = hosts[0].switch.command(sys.executable, *words)
        wire = lineup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        lineup.callback(wire.kill)
        assert wire.stdout and wire.stdout.readline(), "the wire did not start"

        roundel, clear = lineup.roundel(hosts=hosts), lineup.roundel(hosts=hosts, ROUNDEL_ENCRYPT="0")
        contenders = {
            "The floor": (roundel, ["floor"]),
            "`DistributedOptimizer`": (roundel, ["optimizer"]),
            "The same, without overlap": (roundel, ["one bucket"]),
            "With overlap, and `ROUNDEL_ENCRYPT=0`": (clear, ["optimizer"]),
            "DDP on Gloo": (lineup.gloo(hosts=hosts), DDP),
        }
        for teams, works in contenders.values():
            for team in teams.values():
                team.ask("prepare", model, works)
        turns = {name: entries(*each, options.seconds) for name, each in contenders.items()}
        times = race(turns, options.turns, options.heats)
        for teams, works in contenders.values():
            for team in teams.values():
                team.ask("check", model, works)
        rows = [[name, micros(times.get(name)), ratio(times.get(name), times["The floor"])] for name in turns]
        print_table(["Step", "µs", "Of the floor"], rows, f"Medians of {options.turns} turns.")
        lineup.print_notes()


if __name__ == "__main__":
    main()

"""Time a float32 sum in place, called from Python.

host     two ranks on one host, beside Gloo, Horovod, DeepSpeed, Open MPI and MPICH
halves   the same for float16 and bfloat16, beside float32
tcp      two ranks on two test hosts, beside Gloo
crowded  4 and 8 ranks on two cores, beside Gloo
"""

import argparse
import contextlib
import os
from collections.abc import Sequence

from harness import RANKS
from harness.lineup import Lineup, Teams, entries
from harness.program import add_device_flag, confine, flags, log
from harness.tables import Target, judged, micros, print_table, ratio
from harness.turns import race
from support.hosts import Host, bridged_hosts, each_sending

KIB, MIB = 1 << 10, 1 << 20
SIZES = [4, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB]
SMALL = 64 * KIB
NO_SLOWER = Target("at least", 1)


def label(size: int) -> str:
    unit, name = next(each for each in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= each[0])
    return f"{size / unit:g} {name}"


def measure(
    contenders: dict[str, tuple[Teams, str]],
    size: int,
    options: argparse.Namespace,
    hosts: Sequence[Host] = (),
) -> dict[str, float]:
    """Each contender is its teams, and whether it passes a "tensor" or an "array"."""
    log(label(size))
    for teams, kind in contenders.values():
        for team in teams.values():
            team.ask("use", options.device)
            with each_sending(hosts, at_least=size) if hosts else contextlib.nullcontext():
                team.ask("prepare", kind, size)
    turns = {name: entries(teams, [kind], options.seconds) for name, (teams, kind) in contenders.items()}
    return race(turns, options.turns, options.heats)


def beside(times: dict[str, float], peer: str, target: Target | None) -> list[str]:
    return [micros(times.get(peer)), *judged(times.get(peer), times["Roundel"], target)]


def on_one_host(lineup: Lineup, options: argparse.Namespace) -> None:
    roundel = lineup.roundel()
    contenders = {
        "Roundel": (roundel, "tensor"),
        "Gloo": (lineup.gloo(), "tensor"),
        "Horovod": (lineup.horovod(), "tensor"),
        "DeepSpeed": (lineup.deepspeed(), "tensor"),
        "Roundel on an array": (roundel, "array"),
        "Open MPI": (lineup.openmpi(), "array"),
        "MPICH": (lineup.mpich(), "array"),
    }
    tensors, arrays = [], []
    for size in options.sizes:
        times = measure(contenders, size, options)
        over_horovod = Target("at least", 40) if size <= SMALL else None
        gloo = beside(times, "Gloo", over_horovod or Target("at least", 5))
        tensors.append(
            [
                label(size),
                micros(times["Roundel"]),
                *gloo,
                *beside(times, "Horovod", over_horovod),
                *beside(times, "DeepSpeed", NO_SLOWER),
            ]
        )

        times["Roundel"] = times["Roundel on an array"]
        open_mpi = beside(times, "Open MPI", NO_SLOWER if size < SMALL else Target("at least", 1.5))
        arrays.append([label(size), micros(times["Roundel"]), *open_mpi, *beside(times, "MPICH", NO_SLOWER)])
    caption = f"Medians of {options.turns} turns. On a torch tensor:"
    print_table(
        ["Size", "Roundel, µs", *headings("Gloo"), *headings("Horovod"), *headings("DeepSpeed")],
        tensors,
        caption,
    )
    print_table(
        ["Size", "Roundel, µs", *headings("Open MPI"), *headings("MPICH")], arrays, "On a NumPy array:"
    )


def halves(lineup: Lineup, options: argparse.Namespace) -> None:
    roundel = lineup.roundel()
    times = measure({kind: (roundel, kind) for kind in ("tensor", "float16", "bfloat16")}, MIB, options)
    full = times.pop("tensor")
    rows = [[kind, micros(time), *judged(time, full, Target("at most", 1.3))] for kind, time in times.items()]
    caption = f"1 MiB of each. Medians of {options.turns} turns."
    print_table(
        ["Type", "µs", "Of float32's time", "Target"], [["float32", micros(full), "", ""], *rows], caption
    )


def over_tcp(lineup: Lineup, options: argparse.Namespace) -> None:
    hosts = lineup.enter_context(bridged_hosts(RANKS))
    roundel = lineup.roundel(hosts=hosts)
    contenders = {
        "Roundel": (roundel, "tensor"),
        "In the clear": (lineup.roundel(hosts=hosts, ROUNDEL_ENCRYPT="0"), "tensor"),
        "Gloo": (lineup.gloo(hosts=hosts), "tensor"),
    }
    rows = []
    for size in options.sizes:
        times = measure(contenders, size, options, hosts)
        target = Target("at least", 5) if size <= SMALL else Target("at least", 0.8)
        clear = times["In the clear"]
        rows.append(
            [
                label(size),
                micros(times["Roundel"]),
                *beside(times, "Gloo", target),
                micros(clear),
                ratio(times.get("Gloo"), clear),
            ]
        )
    header = ["Size", "Roundel, µs", *headings("Gloo"), "`ROUNDEL_ENCRYPT=0`, µs", "Its speed-up"]
    print_table(header, rows, f"Medians of {options.turns} turns. Gloo does not encrypt.")


def crowded(lineup: Lineup, options: argparse.Namespace) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    rows = []
    for ranks in options.ranks:
        contenders = {"Roundel": (lineup.roundel(ranks), "tensor"), "Gloo": (lineup.gloo(ranks), "tensor")}
        for size in options.sizes:
            times = measure(contenders, size, options)
            rows.append(
                [str(ranks), label(size), micros(times["Roundel"]), *beside(times, "Gloo", NO_SLOWER)]
            )
        lineup.close()
    caption = f"Medians of {options.turns} turns."
    print_table(["Ranks", "Size", "Roundel, µs", *headings("Gloo")], rows, caption)


def headings(peer: str) -> list[str]:
    return [f"{peer}, µs", f"Speed-up over {peer}", "Target"]


def main() -> None:
    layouts = {"host": on_one_host, "halves": halves, "tcp": over_tcp, "crowded": crowded}
    parser = flags(
        __doc__,
        sizes=(SIZES, [4, MIB]),
        ranks=([4, 8], [4]),
        turns=(9, 1),
        heats=(3, 1),
        seconds=(0.05, 0.005),
    )
    parser.add_argument("layout", nargs="?", choices=layouts, default="host")
    add_device_flag(parser)
    options = parser.parse_args()
    if any(size <= 0 or size % 4 for size in options.sizes):
        parser.error("--sizes are in bytes, and must be positive multiples of 4")
    confine()
    with Lineup("allreduce", options.without) as lineup:
        layouts[options.layout](lineup, options)
        lineup.print_notes()


if __name__ == "__main__":
    main()

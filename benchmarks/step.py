"""Time a training step on two ranks, beside DDP, Horovod and the floor, which does not communicate."""

from harness.lineup import Lineup, entries
from harness.program import add_device_flag, confine, flags, log
from harness.tables import Target, judged, micros, print_table, ratio
from harness.turns import race

TARGETS = {"linear": Target("at most", 1.4)} | dict.fromkeys(
    ["taxi", "mnist", "wide"], Target("at most", 1.25)
)
DDP = ["DDP", "static DDP", "batched DDP"]


def print_tables(results: dict[str, dict[str, float]], turns: int) -> None:
    own, ddp, horovod = [], [], []
    for model, times in results.items():
        floor, ours, backend = times["floor"], times["Roundel"], times["DDP on Roundel"]
        gloo, theirs, their_floor = map(times.get, ["DDP on Gloo", "Horovod", "Horovod's floor"])
        own.append([model, micros(floor), micros(ours), *judged(ours, floor, TARGETS[model])])
        ddp.append([model, micros(gloo), ratio(gloo, ours), micros(backend), ratio(gloo, backend)])
        horovod.append([model, micros(their_floor), micros(theirs), ratio(theirs, their_floor)])
    print_table(
        ["Model", "Floor, µs", "`DistributedOptimizer`, µs", "Of the floor", "Target"],
        own,
        f"Medians of {turns} turns.",
    )
    print_table(
        [
            "Model",
            "DDP on Gloo, µs",
            "`DistributedOptimizer`'s speed-up",
            'DDP on `"roundel"`, µs',
            "Its speed-up",
        ],
        ddp,
    )
    print_table(["Model", "Horovod's floor, µs", "Horovod, µs", "Of its floor"], horovod)


def main() -> None:
    parser = flags(__doc__, turns=(15, 1), heats=(2, 1), seconds=(0.08, 0.005))
    parser.add_argument("--workloads", nargs="+", choices=TARGETS)
    add_device_flag(parser)
    options = parser.parse_args()
    confine()
    results = {}
    with Lineup("step", options.without) as lineup:
        roundel, gloo, alone, horovod = (
            lineup.roundel(),
            lineup.gloo(),
            lineup.horovod_alone(),
            lineup.horovod(),
        )
        contenders = {
            "floor": (roundel, ["floor"]),
            "Roundel": (roundel, ["optimizer"]),
            "DDP on Roundel": (roundel, DDP),
            "DDP on Gloo": (gloo, DDP),
            "Horovod's floor": (alone, ["floor"]),
            "Horovod": (horovod, ["optimizer"]),
        }
        for model in options.workloads or (["taxi"] if options.quick else TARGETS):
            log(model)
            for teams, works in contenders.values():
                for team in teams.values():
                    team.ask("use", options.device)
                    team.ask("prepare", model, works)
            turns = {name: entries(*contender, options.seconds) for name, contender in contenders.items()}
            results[model] = race(turns, options.turns, options.heats)
        print_tables(results, options.turns)
        lineup.print_notes()


if __name__ == "__main__":
    main()

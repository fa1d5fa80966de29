"""Time a training step on two ranks, beside DDP, Horovod and the floor, which does not communicate."""

from harness.lineup import Lineup, entries
from harness.program import add_device_flag, confine, flags, log
from harness.tables import Target, judged, micros, print_table, ratio
from harness.turns import race

TARGETS = {
    name: Target("at most", limit)
    for name, limit in {"linear": 1.08, "taxi": 1.05, "mnist": 1.25, "wide": 1.25}.items()
}
MODELS = [*TARGETS, "sparse"]
OVER_GLOO = Target("at least", 2)  # for the sparse model's step, and for taxi under DDP
DDP = ["DDP", "static DDP", "batched DDP"]


def print_tables(results: dict[str, dict[str, float]], turns: int) -> None:
    own, ddp, horovod = [], [], []
    for model, times in results.items():
        floor, ours, backend = times["floor"], times["Roundel"], times["DDP on Roundel"]
        gloo, theirs, their_floor = map(times.get, ["DDP on Gloo", "Horovod", "Horovod's floor"])
        own.append([model, micros(floor), micros(ours), *judged(ours, floor, TARGETS.get(model))])
        ddp.append(
            [
                model,
                micros(gloo),
                *judged(gloo, ours, OVER_GLOO if model == "sparse" else None),
                micros(backend),
                *judged(gloo, backend, OVER_GLOO if model == "taxi" else None),
            ]
        )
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
            "Target",
            'DDP on `"roundel"`, µs',
            "Its speed-up",
            "Target",
        ],
        ddp,
    )
    print_table(["Model", "Horovod's floor, µs", "Horovod, µs", "Of its floor"], horovod)


def main() -> None:
    parser = flags(__doc__, turns=(15, 1), heats=(2, 1), seconds=(0.08, 0.005))
    parser.add_argument("--workloads", nargs="+", choices=MODELS)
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
        for model in options.workloads or (["taxi"] if options.quick else MODELS):
            log(model)
            for teams, works in contenders.values():
                for team in teams.values():
                    team.ask("use", options.device)
                    team.ask("prepare", model, works)
            turns = {name: entries(*contender, options.seconds) for name, contender in contenders.items()}
            results[model] = race(turns, options.turns, options.heats)
            for teams, works in contenders.values():
                for team in teams.values():
                    team.ask("check", model, works)
        print_tables(results, options.turns)
        lineup.print_notes()


if __name__ == "__main__":
    main()

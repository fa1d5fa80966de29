"""Time TensorFlow's graphs and JAX's jitted functions on two ranks: an allreduce, and a training step.

The peers are `MultiWorkerMirroredStrategy` and JAX's CPU collectives on Gloo. The floor does not communicate.
"""

from harness.lineup import Lineup, entries
from harness.program import confine, flags, log
from harness.tables import Target, judged, micros, print_table, ratio
from harness.turns import race

FRAMEWORKS = {"TensorFlow": "tensorflow", "JAX": "jax"}
MODELS = ["taxi", "mnist"]
CHAINS = [1, 32]  # allreduces in one function
OVER_FLOOR, OVER_PEER = Target("at most", 1.1), Target("at least", 1)
OVER_IDENTITY = Target("at most", 20, " µs")
# With one core for each rank, a second thread would only take it from the other.
COMMON = {"NPROC": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
SETTINGS = {
    "TensorFlow": {"default": {}, "one thread": {"TF_NUM_INTEROP_THREADS": "1"}},
    "JAX": {"default": {}, "no dispatch thread": {"INLINE": "1"}},
}


def main() -> None:
    parser = flags(__doc__, turns=(21, 1), heats=(3, 1), seconds=(0.1, 0.005))
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    options = parser.parse_args()
    confine()
    calls, steps = [], []
    for name in options.frameworks:
        with Lineup(f"{FRAMEWORKS[name]}_step", options.without) as lineup:
            framework = FRAMEWORKS[name]
            settings = list(SETTINGS[name].items())[: 1 if options.quick else None]
            ours, theirs = (
                {
                    key: lineup.of_framework(library, KERAS_BACKEND=framework, **COMMON | env)
                    for key, env in settings
                }
                for library in ("roundel_alone", f"{framework}_own")
            )
            contenders = {"floor": ours, "Roundel": ours, "peer": theirs}
            for model in [*CHAINS, *MODELS][:: 2 if options.quick else 1]:
                log(f"{name}, {model}")
                for work, teams in contenders.items():
                    for team in teams.values():
                        team.ask("prepare", model, work)
                turns = {work: entries(teams, [work], options.seconds) for work, teams in contenders.items()}
                times = race(turns, options.turns, options.heats)
                for work in ("Roundel", "peer"):
                    for team in contenders[work].values():
                        assert len(set(team.ask("digest", work))) == 1, (
                            f"the ranks of {work} have drifted apart"
                        )
                floor, own, peer = (times[work] for work in contenders)
                if isinstance(model, str):
                    verdicts = [*judged(own, floor, OVER_FLOOR), micros(peer), *judged(peer, own, OVER_PEER)]
                    steps.append([name, model, micros(floor), micros(own), *verdicts])
                else:
                    more = (own - floor) / model
                    figures = [*map(micros, (floor, own, more)), OVER_IDENTITY.verdict(more * 1e6)]
                    calls.append([name, str(model), *figures, ratio(peer, own)])
    header = [
        "Framework",
        "Operations in the function",
        "Identity, µs",
        "Allreduce of 4 KiB, µs",
        "More for each, µs",
        "Target",
        "Speed-up over its own",
    ]
    print_table(header, calls, f"Medians of {options.turns} turns.")
    header = ["Framework", "Model", "Floor, µs", "Roundel, µs", "Of the floor", "Target", "Its own, µs"]
    print_table([*header, "Roundel's speed-up", "Target"], steps)


if __name__ == "__main__":
    main()

"""Time the wide model's step with Adam, whose update the ranks divide: by hand, and in an estimator."""

import time

import numpy as np
import pyarrow as pa
from torch import nn

import roundel
from harness import RANKS
from harness.lineup import Lineup, entries
from harness.program import confine, flags, log
from harness.tables import Target, judged, micros, print_table, ratio
from harness.turns import Turn, race
from ranks.workloads import WORKLOADS, Workload

# For `sharded=True`, and for the estimator.
TARGETS = {
    "Adam": (Target("at most", 0.8), Target("at most", 0.65)),
    "fused Adam": (Target("at most", 1), None),
}


def in_estimator(workload: Workload, steps: int) -> Turn:
    """A turn gives a step's time in a fit's second epoch, with all that ends an epoch."""
    batch, width = workload.batch_shape
    x = np.random.default_rng(0).standard_normal((RANKS * steps * batch, width), np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), width), "y": x[:, 0]})

    def turn() -> float:
        model, ends = workload.model(), list[float]()
        fitted = roundel.TorchEstimator(
            model=model,
            optimizer=workload.optimizer(model.parameters()),
            loss=nn.functional.mse_loss,
            feature_cols=["x"],
            label_cols=["y"],
            batch_size=batch,
            epochs=2,
            num_proc=RANKS,
            on_epoch_end=lambda _: ends.append(time.perf_counter()),
            verbose=0,
        ).fit(table)
        first, second = (entry["train"]["loss"] for entry in fitted.getHistory())
        assert second < first, "training went wrong"
        return (ends[1] - ends[0]) / steps

    return turn


def main() -> None:
    options = flags(__doc__, turns=(5, 1), heats=(2, 1), seconds=(0.4, 0.005), steps=(128, 2)).parse_args()
    confine()
    rows = []
    with Lineup("step", options.without) as lineup:
        for name in ["fused Adam"] if options.quick else TARGETS:
            log(model := f"wide, {name}")
            # Each has new processes, since what one leaves in the heap spares another its page faults.
            contenders = {work: lineup.roundel() for work in ("floor", "optimizer", "sharded")}
            contenders["ZeRO"] = lineup.gloo()
            for work, teams in contenders.items():
                for team in teams.values():
                    team.ask("prepare", model, [work])
            turns = {work: entries(teams, [work], options.seconds) for work, teams in contenders.items()}
            turns["estimator"] = {"": in_estimator(WORKLOADS[model], options.steps)}
            times = race(turns, options.turns, options.heats)
            for work, teams in contenders.items():
                for team in teams.values():
                    team.ask("check", model, [work])
            lineup.close()
            floor, (by_hand, fitting) = times["floor"], TARGETS[name]
            rows.append(
                [
                    name,
                    micros(floor),
                    ratio(times["optimizer"], floor),
                    *judged(times["sharded"], floor, by_hand),
                    *judged(times["estimator"], floor, fitting),
                    ratio(times.get("ZeRO"), floor),
                ]
            )
        header = ["Optimizer", "Floor, µs", "`DistributedOptimizer`", "With `sharded=True`", "Target"]
        header += ["`TorchEstimator`", "Target", "`ZeroRedundancyOptimizer`"]
        print_table(header, rows, f"Multiples of the floor. Medians of {options.turns} turns.")
        lineup.print_notes()


if __name__ == "__main__":
    main()

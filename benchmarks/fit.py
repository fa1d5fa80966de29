"""Time a fit of the taxi model on Spark, beside the floor and Horovod's `TorchEstimator`.

The floor does the same training on both cores with no communication, gathering batches from one matrix.
"""

import functools
import tempfile
from collections.abc import Iterable, Iterator

import pyarrow as pa
import torch
from pyspark.sql import DataFrame, SparkSession

from harness import RANKS
from harness.lineup import HOROVOD_CYCLES, Lineup, Teams
from harness.program import confine, flags, log
from harness.tables import Target, judged, print_table, spread
from harness.taxi import EPOCHS, fit_roundel, last_loss, learnt, train_by_hand, write_rows
from harness.turns import Turn, best_setting, medians, take_turns, timed
from ranks.spark import start_spark
from ranks.workloads import taxi

OF_THE_FLOOR, OVER_HOROVOD = Target("at most", 1.05), Target("at least", 2)
WARM_UP_ROWS = 10_000


def fit_floor(df: DataFrame) -> float:
    model = taxi()

    def train(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        torch.set_num_threads(1)
        yield pa.record_batch({"loss": [train_by_hand(model, pa.Table.from_batches(batches))]})

    return max(row.loss for row in df.repartition(RANKS).mapInArrow(train, "loss double", True).collect())


def own_turns(spark: SparkSession, source: str) -> dict[str, Turn]:
    return {
        "Roundel": timed(lambda: last_loss(fit_roundel(spark.read.parquet(source))), learnt("Roundel")),
        "floor": timed(lambda: fit_floor(spark.read.parquet(source)), learnt("the floor")),
    }


def horovod_turns(drivers: Teams, source: str, cycles: Iterable[str]) -> dict[str, Turn]:
    return {
        f"cycle of {ms} ms": timed(
            functools.partial(driver.ask, "fit", source, EPOCHS, RANKS, ms),
            lambda losses: learnt("Horovod")(*losses),
        )
        for driver in drivers.values()
        for ms in cycles
    }


def after_warm_up(turn: Turn, warm_up: Turn) -> Turn:
    """Spark ends its Python workers after an idle minute, which another contender's turn can take."""

    def both() -> float:
        warm_up()
        return turn()

    return both


def main() -> None:
    parser = flags(__doc__, rows=(200_000, 8000), turns=(3, 1), cycles=(list(HOROVOD_CYCLES), ["1"]))
    options = parser.parse_args()
    confine()
    with Lineup("horovod_fit", options.without) as lineup:
        drivers = lineup.horovod_driver()
        folder = lineup.enter_context(tempfile.TemporaryDirectory())
        spark = lineup.enter_context(start_spark(RANKS))
        source = write_rows(folder, options.rows)
        few = write_rows(folder, WARM_UP_ROWS)
        contenders, warm_ups = own_turns(spark, source), own_turns(spark, few)
        if not options.quick:
            log("Warming up")
            take_turns(contenders, 1)
            take_turns(horovod_turns(drivers, few, options.cycles[:1]), 1)
        if settings := horovod_turns(drivers, source, options.cycles):
            best = best_setting("Horovod", settings, heats=1)
            contenders["Horovod"] = settings[best]
            warm_ups["Horovod"] = horovod_turns(drivers, few, options.cycles)[best]
        if not options.quick:
            contenders = {name: after_warm_up(turn, warm_ups[name]) for name, turn in contenders.items()}
        times = take_turns(contenders, options.turns)

        ours, floor, horovod = map(medians(times).get, ["Roundel", "floor", "Horovod"])
        print_table(
            ["Contender", "Seconds", "Compared as", "Ratio", "Target"],
            [
                ["Roundel", spread(times["Roundel"]), "", "", ""],
                ["The floor", spread(times["floor"]), "Roundel / floor", *judged(ours, floor, OF_THE_FLOOR)],
                [
                    "Horovod's `TorchEstimator`",
                    spread(times.get("Horovod")),
                    "Horovod / Roundel",
                    *judged(horovod, ours, OVER_HOROVOD),
                ],
            ],
            f"{options.rows:,} rows and {EPOCHS} epochs. The median and range of {options.turns} turns.",
        )
        lineup.print_notes()


if __name__ == "__main__":
    main()

"""Time `transform` with a 22-256-128-1 model on Spark, beside `predict_batch_udf` at its best settings."""

import functools
import math
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import FloatType
from torch import nn

import roundel
from harness import RANKS
from harness.program import confine, flags
from harness.tables import Target, judged, print_table, spread
from harness.taxi import COLUMNS, OUTPUT, learnt, make_rows, write_rows
from harness.turns import best_setting, medians, take_turns, timed
from ranks.spark import start_spark
from ranks.workloads import LABEL

TARGET = Target("at least", 1.3)
TRAINING_ROWS = 8000
PEER_SETTINGS = {
    f"`{pack.__name__}`, batches of {size:,}": (size, pack)
    for pack in (sql.struct, sql.array)
    for size in (256, 1024, 10_000)
}


def fit(rows: str) -> Any:
    """The label is the last of the 22 inputs too, which makes no difference to the time."""
    model = nn.Sequential(nn.Linear(22, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1))
    optimizer, loss = torch.optim.Adam(model.parameters()), nn.functional.mse_loss
    columns = {"feature_cols": {"input": COLUMNS}, "label_cols": [LABEL]}
    return roundel.TorchEstimator(model=model, optimizer=optimizer, loss=loss, **columns, verbose=0).fit(rows)


def with_batch_udf(layers: nn.Module, batch_size: int, pack: Any) -> Callable[[DataFrame], DataFrame]:
    def make_predict() -> Any:
        return torch.no_grad()(lambda x: layers(torch.tensor(x)).flatten().numpy())

    shapes = [[len(COLUMNS)]] if pack is sql.array else None
    udf = predict_batch_udf(
        make_predict, return_type=FloatType(), batch_size=batch_size, input_tensor_shapes=shapes
    )
    return lambda df: df.withColumn(OUTPUT, udf(pack(*COLUMNS)))


def squared_error(transform: Callable[[DataFrame], DataFrame], df: DataFrame) -> float:
    return transform(df).select(sql.avg((sql.col(OUTPUT) - sql.col(LABEL)) ** 2)).first()[0]


@torch.no_grad()
def check_against(layers: nn.Module, rows: int) -> Callable[[float], None]:
    """Return the check that an error is the one which the model gives in this process."""
    x = torch.from_numpy(make_rows(rows))
    y = x[:, -1:]
    expected = nn.functional.mse_loss(torch.cat([layers(part) for part in x.split(10_000)]), y).item()
    learnt("The model")(expected)

    def check(error: float) -> None:
        if not math.isclose(error, expected, rel_tol=1e-4):
            raise RuntimeError(f"the predictions have an error of {error}, but the model's is {expected}")

    return check


def main() -> None:
    options = flags(__doc__, rows=(2_000_000, 4000), turns=(7, 1), heats=(2, 1)).parse_args()
    confine()
    with tempfile.TemporaryDirectory() as folder, start_spark(RANKS) as spark:
        fitted = fit(write_rows(folder, TRAINING_ROWS))
        layers = fitted.getModel().eval()
        df, check = spark.read.parquet(write_rows(folder, options.rows)), check_against(layers, options.rows)
        transforms = {name: with_batch_udf(layers, *setting) for name, setting in PEER_SETTINGS.items()}
        turns = {
            name: timed(functools.partial(squared_error, transform, df), check)
            for name, transform in (transforms | {"Roundel": fitted.transform}).items()
        }
        own = turns.pop("Roundel")
        take_turns({"Roundel": own}, options.heats)  # as warm as the peer
        best = best_setting("predict_batch_udf", turns, options.heats)
        times = take_turns({"Roundel": own, "peer": turns[best]}, options.turns)
    ours, theirs = medians(times).values()
    print_table(
        ["Roundel, s", "`predict_batch_udf`, s", "Its best setting", "Speed-up", "Target"],
        [[*map(spread, times.values()), best, *judged(theirs, ours, TARGET)]],
        f"{options.rows:,} rows. The median and range of {options.turns} turns.",
    )


if __name__ == "__main__":
    main()

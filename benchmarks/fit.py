"""Time `fit` and `transform` on Spark beside the floor and `predict_batch_udf`, interleaved.

The workload is the taxi model on generated rows: 21 scalar features in 8 Parquet partitions, on `local[2]`.
The floor does the same training on both cores with no communication, gathering batches from one matrix.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import FloatType
from torch import nn

from contest import RANKS, print_table
from roundel.spark.torch import TorchEstimator
from step import taxi

FEATURES = [f"f{i}" for i in range(21)]
LABEL = "fare"
PARTITIONS, BATCH, EPOCHS, RATE = 8, 64, 2, 0.001
# predict_batch_udf is shown at the best of these batch sizes and ways to pass the features.
PEER_SETTINGS = {
    f"{pack.__name__}, {size:,} rows": (size, pack)
    for pack in (sql.struct, sql.array)
    for size in (1024, 10_000)
}


class Taxi(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = taxi()

    def forward(self, *columns):
        return self.layers(torch.cat(columns, dim=1))


def write_rows(folder, rows):
    """The label has a variance of about 1, so a loss well under that shows that a model has learnt."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, len(FEATURES))).astype(np.float32)
    y = (x.sum(axis=1) / math.sqrt(len(FEATURES))).astype(np.float32)
    for i, part in enumerate(np.array_split(np.column_stack([x, y]), PARTITIONS)):
        pq.write_table(pa.table(list(part.T), names=[*FEATURES, LABEL]), Path(folder, f"{i}.parquet"))


def fit_floor(df):
    model = taxi()

    def train(batches):
        torch.set_num_threads(1)
        table = pa.Table.from_batches(batches)
        x = torch.from_numpy(np.column_stack([table[name].to_numpy() for name in FEATURES]))
        y = torch.tensor(table[LABEL].to_numpy()).unsqueeze(1)
        optimizer = torch.optim.Adam(model.parameters(), lr=RATE * RANKS, fused=True)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(x)).split(BATCH):
                if len(rows) > 1:  # batch norm needs two
                    optimizer.zero_grad()
                    loss = nn.functional.mse_loss(model(x.index_select(0, rows)), y.index_select(0, rows))
                    loss.backward()
                    optimizer.step()
        with torch.no_grad():
            final = nn.functional.mse_loss(model(x[:1024]), y[:1024]).item()
        yield pa.record_batch({"loss": [final]})

    return max(row.loss for row in df.repartition(RANKS).mapInArrow(train, "loss double", True).collect())


def fit_roundel(df):
    model = Taxi()
    return TorchEstimator(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=RATE, fused=True),
        loss=nn.functional.mse_loss,
        feature_cols=FEATURES,
        input_shapes=[[-1, 1]] * len(FEATURES),
        label_cols=[LABEL],
        batch_size=BATCH,
        epochs=EPOCHS,
        num_proc=RANKS,
        verbose=0,
    ).fit(df)


def with_batch_udf(df, layers, batch_size, pack):
    def make_predict():
        return torch.no_grad()(lambda x: layers(torch.tensor(x)).flatten().numpy())

    shapes = [[len(FEATURES)]] if pack is sql.array else None
    udf = predict_batch_udf(
        make_predict, return_type=FloatType(), batch_size=batch_size, input_tensor_shapes=shapes
    )
    return lambda: df.withColumn(f"{LABEL}__output", udf(pack(*FEATURES)))


def squared_error(predicted):
    return predicted.select(sql.avg((sql.col(f"{LABEL}__output") - sql.col(LABEL)) ** 2)).first()[0]


def interleave(contenders, rounds):
    """Return each contender's times, in seconds. Each returns a loss. The first round only warms up."""
    times = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            loss = contender()
            times[name].append(time.perf_counter() - start)
            if not loss < 0.5:
                sys.exit(f"{name} has a loss of {loss}, so it did not do the work")
    return {name: values[1:] for name, values in times.items()}


def row_of(work, ours, peer_name, peer):
    def describe(times):
        return f"{statistics.median(times):.2f} ({min(times):.2f}-{max(times):.2f})"

    ratio = statistics.median(ours) / statistics.median(peer)
    return [work, describe(ours), peer_name, describe(peer), f"{ratio:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    settings["spark.sql.files.minPartitionNum"] = PARTITIONS
    builder = SparkSession.builder.master(f"local[{RANKS}]").config(map=settings)

    with tempfile.TemporaryDirectory() as folder, builder.getOrCreate() as spark:
        write_rows(folder, options.rows)
        df = spark.read.parquet(folder)
        models = []

        def roundel_loss():
            models.append(fit_roundel(df))
            return models[-1].getHistory()[-1]["train"]["loss"]

        fits = interleave({"floor": lambda: fit_floor(df), "Roundel": roundel_loss}, options.rounds)
        layers = models[-1].getModel().layers
        plans = {name: with_batch_udf(df, layers, *setting) for name, setting in PEER_SETTINGS.items()}
        plans["Roundel"] = lambda: models[-1].transform(df)
        contenders = {name: lambda plan=plan: squared_error(plan()) for name, plan in plans.items()}
        transforms = interleave(contenders, 2 * options.rounds)

    best = min(PEER_SETTINGS, key=lambda name: statistics.median(transforms[name]))
    print(f"Spark `local[{RANKS}]`, taxi model, {options.rows:,} rows; seconds, as median (range)\n")
    rows = [
        row_of(f"`fit`, {EPOCHS} epochs", fits["Roundel"], "floor", fits["floor"]),
        row_of("`transform`", transforms["Roundel"], f"`predict_batch_udf`, {best}", transforms[best]),
    ]
    print_table(["Work", "Roundel", "Peer", "Peer's time", "Roundel / peer"], rows)


if __name__ == "__main__":
    main()

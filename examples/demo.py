"""Train a digit classifier on two workers: on Spark if Java is installed, else on local processes."""

import os
import shutil
import sys
import warnings

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import roundel


def start_spark():
    """Start a two-slot Spark on loopback, whose workers run this Python."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    from pyspark.sql import SparkSession

    settings = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    terminal = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # the JVM keeps this for its chatter; its errors arrive as exceptions
    try:
        return SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    finally:
        os.dup2(terminal, 2)


digits = load_digits()
rows = pd.DataFrame({"pixels": (digits.data / 16).tolist(), "digit": digits.target})
train, test = train_test_split(rows, test_size=0.2, stratify=rows["digit"], random_state=0)

on_spark = bool(os.environ.get("JAVA_HOME") or shutil.which("java"))
print("Training on two", "Spark workers" if on_spark else "local processes (no Java was found)")
if on_spark:
    spark = start_spark()
    train, test = spark.createDataFrame(train), spark.createDataFrame(test)

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
model = roundel.TorchEstimator(
    model=net,
    optimizer=torch.optim.Adam(net.parameters(), lr=0.005),
    loss=lambda scores, digit: nn.functional.cross_entropy(scores, digit.long()),
    feature_cols=["pixels"],
    input_shapes=[[-1, 64]],
    label_cols=["digit"],
    validation=0.1,
    epochs=15,
    num_proc=2,
    random_seed=0,
).fit(train)

predictions = model.transform(test)  # the same kind of frame as `test`
if on_spark:
    predictions = pd.DataFrame(row.asDict() for row in predictions.collect())
accuracy = (predictions["digit__output"].map(np.argmax) == predictions["digit"]).mean()
print(f"Test accuracy: {accuracy:.4f} on {len(predictions)} held-out rows")

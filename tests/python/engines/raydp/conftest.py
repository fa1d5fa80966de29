"""One run of Spark on Ray makes all that the tests look at. They do so after Spark has been stopped."""

import types
from unittest import mock

import numpy as np
import pytest

import roundel
from support import raydp
from support.estimators import Witness, make_rows
from support.watching import wait_until

COLUMNS = ["id", "int(id * 2) AS even", "id / 4 AS quarter", "array(id, 1, 2, 3) AS four", "'row' AS text"]


def outcome_of(call):
    try:
        return call()
    except Exception as error:
        return error


@pytest.fixture(scope="module")
def made(ray_clusters, spark_sessions, tmp_path_factory):
    import ray

    from roundel.ray import RayExecutor, RayMLDataset

    spark_sessions.stop()
    ray_clusters.get(2, 0, raydp.ENVIRONMENT)
    made = types.SimpleNamespace(folder=tmp_path_factory.mktemp("raydp") / "a folder")
    with raydp.spark_on_ray(executors=1, cores=2) as spark:
        wait_until(lambda: not ray.available_resources().get("CPU"), timeout=120)
        df = spark.range(0, 129, 1, 3).selectExpr(*COLUMNS)

        made.numpy_before = np.random.get_state()[1].tolist()
        made.two = RayMLDataset.from_spark(df, 2, shuffle_seed=5)
        made.numpy_after = np.random.get_state()[1].tolist()
        spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 10)
        with mock.patch("roundel._engines.spark.sending._BLOCK_BYTES", 1):
            made.five = RayMLDataset.from_spark(df.where("id < 100 AND id NOT BETWEEN 43 AND 85"), 5, False)
        spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")
        made.files = RayMLDataset.from_spark(df, 4, fs_directory=str(made.folder), compression="gzip")
        made.refusals = {
            "zero rows": outcome_of(lambda: RayMLDataset.from_spark(df.where("id < 0"), 2)),
            "num_shards must be": outcome_of(lambda: RayMLDataset.from_spark(df, 0)),
            "node_hints has 'elsewhere'": outcome_of(
                lambda: RayMLDataset.from_spark(df, 2, node_hints=["elsewhere"])
            ),
        }

        settings = RayExecutor.create_settings(placement_group_timeout_s=1)
        made.shortage = outcome_of(RayExecutor(settings, num_workers=2).start)

        made.rows, made.witness = make_rows(23), Witness(tmp_path_factory.mktemp("notes"))
        frame = spark.createDataFrame(made.rows.values.tolist(), "id long, x array<double>, y double")
        made.fitted = roundel.TorchEstimator(**made.witness.settings(num_proc=None, epochs=2)).fit(frame)
        made.predicted = made.fitted.transform(frame).collect()
    yield made
    ray_clusters.stop()

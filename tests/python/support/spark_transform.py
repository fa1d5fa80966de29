"""What `transform` promises on every kind of Spark session."""

import collections
import os

import pytest
import torch
from pyspark.ml.linalg import DenseVector, SparseVector, VectorUDT
from pyspark.sql import functions as sql
from torch import nn

from roundel.spark.torch import TorchModel


class TransformContract:
    """A subclass supplies the `session` fixture."""

    def test_every_column_is_kept_and_a_worker_loads_the_model_once(self, session, tmp_path):
        loads = tmp_path / "loads"

        class Pair(nn.Module):
            def __setstate__(self, state):
                super().__setstate__(state)
                with loads.open("a") as log:
                    print(os.getpid(), file=log)

            def forward(self, key, vector):
                return (key - 2**40) * 0.75, vector * 2

        rows = [(2**40 + i, SparseVector(2, {1: i}), i, None, {"k": i}) for i in range(12)]
        schema = session.createDataFrame([], "`a.key` long").schema.add("v", VectorUDT()).add("n", "integer")
        df = session.createDataFrame(
            rows, schema.add("note", "string").add(session.sql("select map('k', 1) m").schema[0])
        )
        model = TorchModel(
            model=Pair(),
            feature_columns=["a.key", "v"],
            input_shapes=[[-1], [-1, 2]],
            input_dtypes=["int64", "float32"],
            label_columns=["n", "v"],
        ).setOutputCols(["n.out", "doubled"])

        result = model.transform(df.repartition(12))

        assert result.dtypes == [*df.dtypes, ("n.out", "double"), ("doubled", "vector")]
        expected = [(*row, i * 0.75, DenseVector([0, 2 * i])) for i, row in enumerate(rows)]
        assert sorted(map(tuple, result.collect())) == expected
        loads_by_worker = collections.Counter(loads.read_text().split())
        assert set(loads_by_worker.values()) == {1}
        assert len(loads_by_worker) < 12
        assert model.transform(df.limit(0)).collect() == []
        assert model.transform(df.where("n < 0")).collect() == []

    def test_many_scalar_features_reach_the_model_in_order(self, session):
        class SideBySide(nn.Module):
            def forward(self, *columns):
                return torch.stack(columns, 1)

        names = ["e", "a.b", "whole", "c`", "d e"]
        rows = [(1.0 + i, 2.0, 3, 4.0, -5.0 * i) for i in range(3)]
        df = session.createDataFrame(rows).toDF(*names).coalesce(1)
        model = TorchModel(
            model=SideBySide(), feature_columns=names[::-1], input_shapes=[[-1]] * 5, label_columns=["y"]
        )

        assert [row.y__output for row in model.transform(df).collect()] == [
            DenseVector(row[::-1]) for row in rows
        ]

    def test_only_the_frames_own_rows_reach_the_model(self, session):
        """Spark would move the prediction below whatever removed the row with a null."""

        class Both(nn.Module):
            def forward(self, x):
                return x, -x

        model = TorchModel(model=Both(), feature_columns=["x"], input_shapes=[[-1]], label_columns=["y", "z"])
        rows = session.range(0, 3, 1, 1).selectExpr("id", "if(id < 2, 2.0D * id + 1, null) AS x")
        known, unknown = session.range(2), session.range(2, 3)
        frames = {
            "join": rows.join(known, "id"),
            "semi": rows.join(known, "id", "left_semi"),
            "anti": rows.join(unknown, "id", "left_anti"),
            "filter": rows.where("x IS NOT NULL"),
            "subquery": rows.intersect(rows.where("id < 2")),
            "limit": rows.limit(2),
            "top": rows.orderBy("id").limit(2),
        }
        for name, df in frames.items():
            scored = model.transform(df)
            assert [row.id for row in scored.where("y__output > 2").collect()] == [1], name
            joined = scored.join(session.range(-3, 0).toDF("key"), sql.expr("z__output = key"))
            assert sorted(row.y__output for row in joined.collect()) == [1, 3], name

    def test_each_row_is_predicted_once_and_a_later_filter_or_limit_spares_the_model(self, session, tmp_path):
        class Noting(nn.Module):
            def forward(self, x):
                with (tmp_path / "rows").open("a") as log:
                    print(*x.int().tolist(), file=log)
                return x, -x

        model = TorchModel(
            model=Noting(), feature_columns=["id"], input_shapes=[[-1]], label_columns=["y", "z"]
        )
        scored = model.transform(session.range(0, 6, 1, 1))
        (tmp_path / "rows").unlink()
        assert scored.where("id < 2").collect() == [(0, 0, 0), (1, 1, -1)]
        assert scored.limit(1).collect() == [(0, 0, 0)]
        predicted = list(map(int, (tmp_path / "rows").read_text().split()))
        assert predicted == ([0, 1, 0] if hasattr(sql, "arrow_udf") else [*range(6)] * 2)

    def test_a_stream(self, session, tmp_path):
        session.range(5).write.parquet(f"{tmp_path}/rows")
        stream = session.readStream.schema("id long").parquet(f"{tmp_path}/rows")
        model = TorchModel(
            model=nn.Identity(), feature_columns=["id"], input_shapes=[[-1]], label_columns=["y"]
        )

        writer = model.transform(stream).writeStream.option("checkpointLocation", f"{tmp_path}/offsets")
        writer.format("parquet").trigger(availableNow=True).start(f"{tmp_path}/out").awaitTermination()

        assert sorted(session.read.parquet(f"{tmp_path}/out").collect()) == [(i, i) for i in range(5)]

    def test_columns_of_every_kind_and_name_are_unchanged(self, session):
        columns = [
            "timestamp'2024-02-29 12:00:00.5' AS moment",
            "timestamp_ntz'2024-02-29 12:00:00' AS clock",
            "date'1500-01-01' AS day",
            "interval 3 days AS span",
            "12345678901234567890.123 AS money",
            "x'00ff' AS bytes",
            "named_struct('a', array(1, null), 'b', map('k', timestamp'2020-01-01')) AS nested",
            "double('nan') AS twice",
            "null AS twice",
            "-id AS X",
            "id AS x",
            "'own' AS OUT",
        ]
        df = session.range(0, 3, 1, 1).selectExpr(*columns).withMetadata("money", {"unit": "EUR"})

        class Twice(nn.Module):
            def forward(self, x):
                return torch.stack([x, x], 1)

        model = TorchModel(model=Twice(), feature_columns=["x"], input_shapes=[[-1]], label_columns=["y"])
        result = model.setOutputCols(["out"]).transform(df)

        assert result.schema[:-1] == df.schema
        rows = [tuple(row) for row in result.collect()]
        assert repr([row[:-1] for row in rows]) == repr([tuple(row) for row in df.collect()])
        assert [row[-1] for row in rows] == [DenseVector([i, i]) for i in range(3)]

    def test_a_column_that_arrow_cannot_hold(self, session):
        df = session.range(1).selectExpr("id", "interval 14 months AS odd")
        model = TorchModel(
            model=nn.Identity(), feature_columns=["id"], input_shapes=[[-1]], label_columns=["y"]
        )
        if hasattr(sql, "arrow_udf"):
            kept = model.transform(df).selectExpr("string(odd)", "y__output").first()
            assert tuple(kept) == ("INTERVAL '14' MONTH", 0)
        else:
            with pytest.raises(
                ValueError, match="column 'odd' is of type interval month, which Arrow cannot hold"
            ):
                model.transform(df)

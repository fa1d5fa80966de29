"""`transform` on frames in this process."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn

import roundel

pytestmark = pytest.mark.oldest


def identity(width=1, **changes):
    keywords = {"feature_columns": ["x"], "input_shapes": [[-1, width]], "label_columns": ["y"]}
    return roundel.TorchModel(**{"model": nn.Identity()} | keywords | changes)


@pytest.mark.parametrize("count", [3, 0])
def test_pandas_keeps_its_index_and_every_column(count):
    df = pd.DataFrame({"any": [object(), None, 1], "x": [1, 2, 3], 7: "text"}, index=["b", "a", "b"])[:count]
    before = df.copy()
    pd.testing.assert_frame_equal(identity().transform(df), df.assign(y__output=df["x"].astype(float)))
    pd.testing.assert_frame_equal(df, before)


@pytest.mark.parametrize("count", [2, 0])
def test_arrow_comes_back_as_it_came(count):
    batch = pa.RecordBatch.from_pydict({"x": [[1, 2], [3, 4]], "note": ["a", None]}).slice(0, count)
    table = pa.Table.from_batches([batch, batch])
    expected = table.append_column("y__output", table["x"].cast(pa.list_(pa.float64())))

    class Producer:
        def __arrow_c_stream__(self, requested_schema=None):
            return table.__arrow_c_stream__(requested_schema)

    model = identity(2)
    assert model.transform(table) == expected
    assert pa.Table.from_batches([model.transform(batch)]) == expected.slice(0, count)
    assert model.transform(table.to_reader()).read_all() == expected
    assert model.transform(Producer()) == expected


@pytest.mark.newest
def test_polars_comes_back_as_it_came():
    import polars as pl

    df = pl.DataFrame({"x": [1, 2], "any": pl.Series([int, str], dtype=pl.Object)})
    expected = df.to_dict(as_series=False) | {"y__output": [1, 2]}
    assert identity().transform(df).to_dict(as_series=False) == expected
    assert identity().transform(df.lazy()).collect().to_dict(as_series=False) == expected


@pytest.mark.newest
@pytest.mark.filterwarnings("ignore:Arrow output on a DB-API result")
def test_a_result_that_opens_once_and_a_file_come_back_as_tables(tmp_path):
    import duckdb

    result = duckdb.connect().execute("select {'a': 3, 'b': 4} as s")
    assert identity(feature_columns=["s.b"]).transform(result)["y__output"].to_pylist() == [4]
    (tmp_path / "rows.csv").write_text("X,note\n5,a\n")
    assert identity().transform(tmp_path / "rows.csv").to_pylist() == [{"X": 5, "note": "a", "y__output": 5}]


OUTPUTS = [0.25, 1.75, -3.0, 70000.5, np.inf]


class Fixed(nn.Module):
    def forward(self, place):
        return torch.tensor(OUTPUTS)[place.long()]


@pytest.mark.parametrize(
    "label_type",
    [pa.float32(), pa.float64(), pa.float16(), pa.int8(), pa.int64(), pa.bool_(), pa.decimal128(3, 1)],
    ids=str,
)
def test_a_prediction_is_the_models_output_whatever_the_label(label_type):
    table = pa.table({"x": range(5), "y": pa.nulls(5, label_type)})
    wide = pa.float32() if label_type == pa.float32() else pa.float64()
    assert identity(model=Fixed()).transform(table)["y__output"] == pa.chunked_array([OUTPUTS], wide)


def test_a_list_label_gives_lists():
    table = pa.table({"x": range(5), "y": pa.nulls(5, pa.list_(pa.int8()))})
    assert identity(model=Fixed()).transform(table)["y__output"].to_pylist() == [[each] for each in OUTPUTS]


@pytest.mark.parametrize("saved_type", ["bool", "uint8", "int64", "float16"])
def test_a_model_that_was_saved_with_its_labels_type_predicts_floats(saved_type):
    model = identity(model=Fixed(), _metadata={"outputs": [{"type": saved_type, "size": 1}]})
    assert model.transform(pa.table({"x": range(5)}))["y__output"].to_pylist() == OUTPUTS


def test_rows_are_predicted_in_batches_in_eval_mode_without_gradients():
    calls = []

    class Noting(nn.Dropout):
        def forward(self, x):
            calls.append((len(x), x.dtype, self.training, torch.is_grad_enabled()))
            return super().forward(x)

    model = identity(model=Noting(), batch_size=4)
    assert model.transform(pd.DataFrame({"x": range(10)}))["y__output"].tolist() == list(range(10))
    assert calls[-3:] == [(rows, torch.float32, False, False) for rows in (4, 4, 2)]
    assert model.getModel().training


def test_a_model_that_works_in_place_does_not_change_the_frame():
    table = pa.table({"x": pa.array([-1, 2], pa.float32())})
    result = identity(model=nn.ReLU(inplace=True)).transform(table)
    assert result.to_pydict() == {"x": [-1, 2], "y__output": [0, 2]}


@pytest.mark.parametrize(
    ("model", "columns", "message"),
    [
        (identity(), {"xs": [1.0]}, "'x'"),
        (identity(), {"x": [1.0, None]}, "'x'.*null|null.*'x'"),
        (identity(), {"x": [2**24 + 1]}, "input_dtypes"),
        (identity(3), {"x": [[1.0, 2.0]]}, "input_shapes"),
        (identity(), {"x": [1.0], "y__output": [1.0]}, "already a column 'y__output'"),
        (identity(output_cols=["a", "b"]), {"x": [1.0]}, "output_cols must be a list with one entry"),
        (identity(label_columns=["y", "z"]), {"x": [1.0]}, "a tensor for each of 2 label"),
        (
            identity(model=nn.Flatten(0), _metadata={"outputs": [{"type": "vector", "size": 2}]}),
            {"x": [1]},
            "2 v",
        ),
    ],
)
def test_bad_input(model, columns, message):
    with pytest.raises(ValueError, match=message):
        model.transform(pa.table(columns))

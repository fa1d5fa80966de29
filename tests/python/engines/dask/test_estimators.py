"""What is particular to fitting on a Dask DataFrame and transforming one. The shared suite has the rest."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch

import roundel
from support.dask_cluster import frame_of


def line(outputs=1):
    layer = torch.nn.Linear(1, outputs, bias=False)
    torch.nn.utils.vector_to_parameters(torch.arange(2.0, 2 + outputs), layer.parameters())
    return layer


def model(outputs=1):
    return roundel.TorchModel(
        model=line(outputs), feature_columns=["x"], input_shapes=[[-1, 1]], label_columns=["y"]
    )


def test_transform_is_lazy_needs_no_client_and_keeps_the_index():
    rows = pd.DataFrame({"x": [1.0, 2, 3, None], "note": list("abcd")}, index=[10, 20, 30, 40])
    df = dd.from_pandas(rows.astype({"x": "Float64"}), npartitions=3)
    lazy = model().transform(df)
    with pytest.raises(ValueError, match=r"'x'.*null"):
        lazy.compute()
    predicted = model().transform(df[df.note != "d"])
    assert predicted.divisions == df.divisions
    assert predicted["y__output"].compute().to_dict() == {10: 2, 20: 4, 30: 6}
    assert predicted.dtypes.to_dict() == predicted.compute().dtypes.to_dict()


def test_several_values_for_a_row_stay_numbers(dask_client):
    predicted = model(2).transform(dd.from_pandas(pd.DataFrame({"x": [1.0, 2]}), npartitions=2)).compute()
    np.testing.assert_array_equal(np.stack(predicted["y__output"]), [[2, 3], [4, 6]])


def test_categories_that_each_partition_finds_for_itself_get_the_same_codes(dask_client):
    parts = [pd.DataFrame({"x": names, "y": 0.0}) for names in (["b", "c"], ["a", "b"])]
    df, layer = frame_of(parts).astype({"x": "category"}), line()
    fitted = roundel.TorchEstimator(
        model=layer,
        optimizer=torch.optim.SGD(layer.parameters(), lr=0),
        loss=torch.nn.functional.mse_loss,
        feature_cols=["x"],
        input_shapes=[[-1, 1]],
        label_cols=["y"],
        verbose=0,
    ).fit(df)
    predicted = fitted.transform(df).compute()
    assert sorted(zip(predicted["x"], predicted["y__output"], strict=True)) == [
        ("a", 0),
        ("b", 2),
        ("b", 2),
        ("c", 4),
    ]


def test_a_model_whose_class_is_only_on_the_drivers_path_predicts(dask_client, monkeypatch, tmp_path):
    (tmp_path / "doubling.py").write_text(
        "import torch\nclass Double(torch.nn.Module):\n    def forward(self, x): return 2 * x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    doubling = model().setModel(__import__("doubling").Double())
    predicted = doubling.transform(dd.from_pandas(pd.DataFrame({"x": [1.0, 2]}), npartitions=2))
    assert predicted["y__output"].compute().tolist() == [2, 4]

"""What is particular to fitting on a Ray Dataset and transforming one. The shared suite has the rest."""

import os
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
from ray.data.extensions import ArrowTensorArray

import roundel
from roundel.ray import RayBackend

IMAGES = np.random.default_rng(0).normal(size=(12, 2, 3)).astype(np.float32)
SUMS = IMAGES.sum(axis=(1, 2))


class Adder(torch.nn.Module):
    """Adds up an image, and leaves a file in `folder` whenever it is unpickled."""

    def __init__(self, folder=None):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.folder = folder

    def __setstate__(self, state):
        super().__setstate__(state)
        if self.folder:
            (self.folder / f"{os.getpid()}.{uuid.uuid4()}").touch()

    def forward(self, image):
        assert image.shape[1:] == (2, 3)
        return self.scale * image.sum(dim=(1, 2))


class Note:
    def __init__(self, text):
        self.text = text


def adder(folder=None):
    shapes = [[-1, 2, 3]]
    return roundel.TorchModel(
        model=Adder(folder), feature_columns=["image"], input_shapes=shapes, label_columns=["y"]
    )


def table():
    return pa.table({"id": range(12), "image": ArrowTensorArray.from_numpy(IMAGES), "y": 2 * SUMS})


def collect(ds):
    return pd.DataFrame(ds.take_all()).sort_values("id")


def test_transform_is_lazy_keeps_every_column_and_loads_once_in_each_worker(ray_cluster, tmp_path):
    ds = ray.data.from_arrow([table().slice(start, 1) for start in range(12)])
    predicted = adder(tmp_path).transform(ds)
    for path in tmp_path.iterdir():
        assert path.stem == str(os.getpid())
        path.unlink()
    rows = collect(predicted)
    assert [*rows] == ["id", "image", "y", "y__output"]
    np.testing.assert_array_equal(np.stack(rows["image"]), IMAGES)
    np.testing.assert_allclose(rows["y__output"], SUMS, atol=1e-5)
    loaders = [path.stem for path in tmp_path.iterdir()]
    assert 0 < len(loaders) == len(set(loaders)) < 12


@pytest.mark.oldest
def test_transform_leaves_what_arrow_cannot_hold_in_pandas_blocks(ray_cluster):
    frame = pd.DataFrame({"id": range(12), "image": [*IMAGES], "note": [Note(i) for i in range(12)]})
    rows = collect(adder().transform(ray.data.from_pandas([frame[:5], frame[5:]])))
    assert [note.text for note in rows["note"]] == [*range(12)]
    np.testing.assert_allclose(rows["y__output"], SUMS, atol=1e-5)


def test_transform_takes_empty_data_and_names_a_missing_column(ray_cluster):
    empty = adder().transform(ray.data.from_arrow(table().slice(0, 0)))
    assert (empty.count(), empty.columns()) == (0, ["id", "image", "y", "y__output"])
    assert adder().transform(ray.data.from_items([])).count() == 0
    assert adder().transform(ray.data.from_arrow(table()).filter(lambda row: False)).count() == 0
    with pytest.raises(ValueError, match="no column 'image'"):
        adder().transform(ray.data.range(3))


@pytest.mark.exhaustive
def test_a_fit_takes_a_backend_and_the_predictions_of_another_model(ray_cluster):
    model = Adder()
    estimator = roundel.TorchEstimator(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.02),
        loss=torch.nn.functional.mse_loss,
        feature_cols=["image"],
        input_shapes=[[-1, 2, 3]],
        label_cols=["y"],
        epochs=30,
        verbose=0,
        backend=RayBackend(1, cpus_per_worker=3),
    )
    with pytest.raises(ValueError, match="zero rows"):
        estimator.fit(ray.data.from_items([]))
    fitted = estimator.fit(adder().transform(ray.data.from_arrow(table())))
    assert fitted.getModel().scale.item() == pytest.approx(2, abs=0.05)

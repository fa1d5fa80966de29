"""The rows behind a loss that is not finite."""

import re

import numpy as np
import pytest
import torch

import roundel
from roundel._fit import culprits
from support.estimators import Witness, make_rows, settings


@pytest.mark.parametrize("virtual_workers", [None, 4])
def test_the_error_names_the_row_and_replay_returns_its_step(virtual_workers):
    def log_loss(output, label):
        return (output - (label + 100).log()).square().mean()

    rows = make_rows(60)
    rows.loc[37, "y"] = -123.5
    estimator = roundel.TorchEstimator(
        **settings(loss=log_loss, random_seed=2, virtual_workers=virtual_workers)
    )
    with pytest.raises(
        roundel.WorkerError, match=r"1 of its batch's \d rows give .*: \(.*=-123\.5\); "
    ) as raised:
        estimator.fit(rows)
    step = int(re.search(r"nan at step (\d+) of epoch 1.*replay\(df, \1\)", str(raised.value))[1])
    found = estimator.replay(rows, step).to_pandas()
    assert 37 in set(found["id"])
    assert found["y"].tolist() == rows["y"][found["id"]].tolist()


def test_replay_gives_the_batches_of_a_fit_that_spills_and_validates(tmp_path):
    rows, witness = make_rows(300), Witness(tmp_path)
    changes = {"random_seed": 1, "validation": 0.2, "memory_limit": 2000, "epochs": 2, "batch_size": 16}
    estimator = roundel.TorchEstimator(**witness.settings(**changes))
    estimator.fit(rows)
    assert estimator.replay(rows, 11)["id"].to_pylist() == witness.global_batches()[10]


def test_replay_needs_a_seed():
    with pytest.raises(ValueError, match="needs the random_seed"):
        roundel.TorchEstimator(**settings()).replay(make_rows(9), 1)


def test_rows_are_blamed_by_their_values_first():
    batch = {"x": torch.tensor([[1, 2], [3, np.inf], [9e20, 0]]), "text": ["a", "b", "c"]}
    assert (
        culprits.describe(batch, 3, None)
        == "1 of its batch's 3 rows are not finite: (x=[3.0, inf], text='b')"
    )
    batch["x"][1, 1] = 0
    assert culprits.describe(batch, 3, None).endswith("the largest is in: (x=[9e+20, 0.0], text='c')")
    assert "weights may have grown" in culprits.describe(batch, 3, lambda row: np.nan)

"""The seed covers every generator, differs by rank, and is in the checkpoint."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

import roundel
import roundel.torch
from support import forked_workers
from support.estimators import make_rows, settings


@pytest.mark.parametrize("kind", ["TorchEstimator", "LightningEstimator"])
def test_each_rank_draws_its_own_numbers_and_goes_on_with_them(kind, tmp_path, monkeypatch):
    forked_workers.use(monkeypatch, forked_workers.LIGHTNING)

    def draws(name, fits, **changes):
        def loss(output, label):
            with (tmp_path / f"{name}{roundel.torch.rank()}").open("a") as file:
                print(json.dumps([torch.rand(()).item(), np.random.rand(), random.random()]), file=file)
            return nn.functional.mse_loss(output, label)

        for _ in range(fits):
            getattr(roundel, kind)(**settings(loss=loss, **changes)).fit(make_rows(8))
        files = [tmp_path / f"{name}{rank}" for rank in range(2)]
        return np.array([list(map(json.loads, file.read_text().splitlines())) for file in files])

    whole = draws("whole", 1, epochs=2, random_seed=1)
    assert whole.shape == (2, 2, 3) and len(np.unique(whole)) == whole.size
    assert (draws("resumed", 2, random_seed=1, store=tmp_path, run_id="run") == whole).all()
    assert not np.isin(draws("other", 1, random_seed=2), whole).any()

"""Rows for a fit, and the batches that one process needs in order to take the same steps."""

import functools

import numpy as np
import pandas as pd

import roundel
from roundel._data.split import split_shard

_X = np.random.default_rng(0).uniform(-1, 1, (27, 3)).astype(np.float32)
_X[3, 0] = -1  # for the expert that one row uses
ROWS = pd.DataFrame({"x": list(_X), "y": _X @ np.float32([1, -2, 0.5]), "id": range(len(_X))})
ROWS["held"] = ROWS["id"] % 5 == 0
HELD = ROWS[ROWS["held"]]
SEED = 3


def settings(workers):
    columns = {"feature_cols": ["x"], "label_cols": ["y"], "validation": "held"}
    steps = {"num_proc": workers, "batch_size": 8 // workers, "shuffle": False, "scale_lr": False}
    return columns | steps | {"random_seed": SEED, "verbose": 0}


@functools.cache
def batches(workers):
    """Return the rows of each step of a fit with those settings. They are uneven on two workers."""

    def own_ids(shard):
        training, _ = split_shard(shard, column="held")
        return [batch["id"].tolist() for batch in training.loader(8 // workers, ["id"], format="numpy")]

    by_rank = roundel.run_on_dataframe(own_ids, ROWS, num_proc=workers, balance=False)
    steps = [np.concatenate(step) for step in zip(*by_rank, strict=True)]
    assert sorted(np.concatenate(steps)) == list(ROWS.index[~ROWS["held"]])
    return [ROWS.loc[ids] for ids in steps]


def arrays(rows):
    return np.stack(rows["x"]), rows["y"].to_numpy()

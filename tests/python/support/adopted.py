"""What holds for a loader's batches in both JAX's and TensorFlow's format."""

import numpy as np
import pandas as pd
import pytest

from roundel import Shard
from roundel._data import destinations


def check_batches(format, kind, monkeypatch):
    made, aligned = [], destinations._aligned
    monkeypatch.setattr(destinations, "_aligned", lambda *what: made.append(aligned(*what)) or made[-1])
    x = np.arange(10, dtype="float32")
    shard = Shard(
        pd.DataFrame(
            {"x": x, "id": range(10), "odd": x % 2 == 1, "words": [[1] * (i % 3) for i in range(10)]}
        )
    )
    columns = {"x": "x", "half": "x", "id": "id", "odd": "odd", "words": "words"}
    options = {"columns": columns, "dtypes": {"half": "bfloat16"}, "shuffle": False, "format": format}
    batches = list(shard.loader(5, **options))
    assert all(isinstance(batch[name], kind) for batch in batches for name in columns)
    assert [batches[0][name].dtype.name for name in ("x", "half", "odd")] == ["float32", "bfloat16", "bool"]
    for name, expected in (("x", x), ("half", x), ("id", x), ("odd", x % 2)):
        assert (
            np.concatenate([np.asarray(batch[name], float) for batch in batches]).tolist()
            == expected.tolist()
        )
    assert np.asarray(batches[0]["words"]).sum(1).tolist() == [0, 1, 2, 0, 1]

    for each in made:  # a copy would not see this
        each.view(np.uint8)[...] = 0
    assert not any(
        np.asarray(batch[name] + 0, float).any() for batch in batches for name in ("x", "half", "id")
    )

    doubled = shard.loader(
        10, columns=["x"], shuffle=False, format=format, transform=lambda b: {"y": 2 * b["x"]}
    )
    (batch,) = doubled
    assert isinstance(batch["y"], kind)
    assert np.asarray(batch["y"]).tolist() == (2 * x).tolist()
    with pytest.raises(ValueError, match="device"):
        shard.loader(5, format=format, device="cpu")

import jax
import pandas as pd
import pytest

from roundel import Shard
from support.adopted import check_batches


def test_batches_are_arrays_over_the_loaders_memory(monkeypatch):
    check_batches("jax", jax.Array, monkeypatch)


def test_an_integer_that_32_bits_cannot_hold_is_refused():
    shard = Shard(pd.DataFrame({"id": [1, 2**40], "x": [0.5, 1.5]}))
    for options in ({}, {"transform": lambda batch: batch}):
        with pytest.raises(ValueError, match="'id'"):
            list(shard.loader(2, format="jax", **options))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        shard.loader(2, columns=["x"], dtypes={"x": "float64"}, format="jax")
    jax.config.update("jax_enable_x64", True)
    try:
        assert next(iter(shard.loader(2, shuffle=False, format="jax")))["id"].tolist() == [1, 2**40]
    finally:
        jax.config.update("jax_enable_x64", False)

"""The loader's promises on one process."""

import gc
import io
import json
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch

from roundel import Shard
from support.shards import as_lists, flat, ids_by_batch, ids_of, numbered, whole

LIMITS = pytest.mark.parametrize("limit", [None, 2000], ids=["in memory", "spilled"])


def test_columns_are_renamed_and_laid_side_by_side():
    table = pa.table(
        {"a": pa.array([1, 2], pa.int8()), "b": [0.5, 1.5], "vec": [[3, 4], [5, 6]], "y": [0, 1]}
    )
    (batch,) = Shard(table).loader(2, {"x": ["a", "b", "vec"], "label": "y", "one": ["y"]})
    assert as_lists(batch) == {"x": [[1, 0.5, 3, 4], [2, 1.5, 5, 6]], "label": [0, 1], "one": [[0], [1]]}
    assert [value.dtype for value in batch.values()] == [torch.float64, torch.int64, torch.int64]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "float32", np.int16, bool])
def test_dtypes_are_taken_in_any_spelling(dtype):
    (batch,) = Shard(pa.table({"a": [0, 1]})).loader(2, dtypes={"a": dtype})
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    assert batch["a"].dtype == getattr(torch, name)
    assert batch["a"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("rows", "size", "balance", "expected"),
    [
        (10, 4, True, [4, 4, 2]),
        (9, 4, True, [4, 3, 2]),
        (9, 4, False, [3, 3, 3]),
        (3, 2, True, [2, 1]),
        (3, 1, True, [1, 1, 1]),
        (3, 10**30, True, [3]),
    ],
)
def test_batches_leave_two_rows_for_the_last(rows, size, balance, expected):
    loader = Shard(numbered(0, rows), balance=balance).loader(size)
    assert [len(ids) for ids in ids_by_batch(loader)] == expected
    assert len(loader) == len(expected)
    assert ids_of(loader) == list(range(rows))


def test_drop_last_takes_full_batches_and_refuses_none():
    shard = Shard(numbered(0, 10))
    assert ids_by_batch(shard.loader(4, drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ValueError, match=r"zero steps.*10 rows.*batch_size is 11"):
        shard.loader(11, drop_last=True)


@LIMITS
def test_each_epoch_is_a_new_permutation_with_rows_kept_whole(limit):
    loader = Shard(numbered(0, 1000), memory_limit=limit).loader(64, shuffle=True, format="numpy")
    epochs = [list(loader) for _ in range(3)]
    orders = [tuple(flat(batch["id"] for batch in epoch)) for epoch in epochs]
    assert len(set(orders)) == 3
    assert all(sorted(order) == list(range(1000)) for order in orders)
    assert all((batch["x"] == batch["id"][:, None]).all() for batch in flat(epochs))


def test_a_buffer_as_large_as_the_data_does_not_mix_epochs():
    # https://github.com/horovod/horovod/pull/2896
    loader = Shard(numbered(0, 8)).loader(3, shuffle=True)
    assert [sorted(ids_of(loader)) for _ in range(5)] == [list(range(8))] * 5


@LIMITS
def test_the_order_follows_seed_and_epoch_but_not_chunking(limit):
    def order(seed, epoch, chunks=None):
        loader = Shard(numbered(0, 500, chunks), memory_limit=limit).loader(32, shuffle=True, seed=seed)
        loader.set_epoch(epoch)
        return ids_of(loader)

    assert order(1, 2) == order(1, 2, [1, 0, 299, 200])
    assert order(1, 2) != order(2, 1)
    assert order(1, 2) != order(1, 3)


def test_every_iterator_starts_the_next_epoch_afresh():
    loader = Shard(numbered(0, 50)).loader(8, shuffle=True, seed=3)
    abandoned = iter(loader)
    next(abandoned)
    second = ids_of(loader)
    loader.set_epoch(1)
    assert ids_of(loader) == second
    assert len(list(abandoned)) == len(loader) - 1


@LIMITS
@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_a_batch_belongs_to_the_caller(limit, format):
    table = numbered(0, 300)
    shard = Shard(table, memory_limit=limit)
    loader = shard.loader(7, format=format)
    for batch in loader:
        batch["id"][:] = -1
    kept = list(loader)
    assert shard.to_arrow() == table == numbered(0, 300)
    del shard, loader
    gc.collect()
    assert ids_of(kept) == list(range(300))


def test_a_batch_works_as_any_tensor_does():
    (batch,) = Shard(numbered(0, 4)).loader(4)
    x = batch["x"].requires_grad_()
    x.sum().backward()
    saved = io.BytesIO()
    torch.save(batch["id"], saved)
    assert x.grad.tolist() == [[1, 1, 1]] * 4
    assert torch.load(io.BytesIO(saved.getvalue())).tolist() == [0, 1, 2, 3]
    assert batch["id"].share_memory_().tolist() == [0, 1, 2, 3]


@LIMITS
def test_iterators_run_side_by_side_on_threads(limit):
    loader = Shard(numbered(0, 3000), memory_limit=limit).loader(16, shuffle=True, format="numpy")
    seen = []
    threads = [
        threading.Thread(target=lambda it: seen.append(sorted(ids_of(it))), args=[iter(loader)])
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [list(range(3000))] * 3


@LIMITS
@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"device": "cpu"}], ids=str)
@pytest.mark.parametrize("stop", [0, 5, 12])
def test_a_state_resumes_in_mid_epoch(limit, options, stop):
    def make():
        return Shard(numbered(0, 400), memory_limit=limit).loader(32, shuffle=True, **options)

    loader = make()
    loader.set_epoch(4)
    batches = iter(loader)
    for _ in range(stop):
        next(batches)
    resumed = make()
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(4)  # As a training loop does at the top of every epoch.
    assert ids_by_batch(resumed) == ids_by_batch(batches)
    assert ids_by_batch(resumed) == ids_by_batch(loader)


def test_a_state_from_the_end_of_an_epoch_starts_the_next():
    loader, resumed = (Shard(numbered(0, 40)).loader(size, shuffle=True, seed=size) for size in (8, 5))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert ids_of(resumed) == ids_of(loader)


def test_a_state_of_version_1_keeps_its_meaning():
    state = {"version": 1, "epoch": 2, "step": 1, "seed": 7, "memory_limit": 1 << 30, "rows": [12]}
    state |= {"batch_size": 4, "balance": True, "drop_last": False, "shuffle": True}
    loader = Shard(numbered(0, 12)).loader(4, shuffle=True)
    loader.load_state_dict(state)
    assert ids_by_batch(loader) == [[10, 1, 0, 2], [11, 6, 9, 7]]


def test_a_state_that_cannot_hold_is_refused():
    loader = Shard(numbered(0, 400)).loader(8, shuffle=True)
    next(iter(loader))
    state = loader.state_dict()
    with pytest.raises(ValueError, match="batch_size was 8 and is now 4"):
        Shard(numbered(0, 400)).loader(4, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match=r"rows was \[400] and is now \[401]"):
        Shard(numbered(0, 401)).loader(8, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match=r"memory_limit was .* and is now 2000"):
        Shard(numbered(0, 400), memory_limit=2000).loader(8, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match="version 2"):
        loader.load_state_dict(state | {"version": 2})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, TypeError, "batch_size must be an integer"),
        ({"columns": ["idd"]}, ValueError, "no column 'idd'; did you mean 'id'"),
        ({"columns": {"x": []}}, ValueError, "empty list"),
        ({"dtypes": {"ID": "int32"}}, ValueError, "dtypes: there is no output 'ID'; did you mean 'id'"),
        ({"dtypes": {"id": "complex64"}}, ValueError, "not one of"),
        ({"dtypes": "float32"}, TypeError, "dtypes must be a dict"),
        ({"dtypes": {"id": "bfloat16"}, "format": "numpy"}, ValueError, "NumPy lacks"),
        ({"format": "cupy"}, ValueError, "'torch', 'numpy', 'jax' or 'tensorflow', not 'cupy'"),
        ({"device": "cpu", "format": "numpy"}, ValueError, "device needs format='torch'"),
        ({"transform": "upper"}, TypeError, "transform must be a function"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Shard(numbered(0, 4)).loader(**{"batch_size": 2, **options})


def test_zero_rows_is_a_plain_error():
    with pytest.raises(ValueError, match="zero rows"):
        Shard(numbered(0, 0))


def test_loaders_of_one_shard_do_not_disturb_each_other():
    shard = Shard(numbered(0, 6))
    first = shard.loader(6, ["id"])
    assert whole(shard, ["id"], dtypes={"id": "float32"})["id"].dtype == np.float32
    assert next(iter(first))["id"].dtype == torch.int64


def test_numpy_batches_need_no_torch():
    program = """if True:
        import sys
        sys.modules["torch"] = None
        import roundel
        shard = roundel.Shard({"a": [1, 2, 3]})
        print(sum(batch["a"].sum() for batch in shard.loader(2, format="numpy")))
        shard.loader(2)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "6\n"
    assert "install torch, or pass format='numpy'" in done.stderr

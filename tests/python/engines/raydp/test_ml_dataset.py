"""`RayMLDataset` and the estimators, on what RayDP's Spark has made."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import roundel.torch as hvd
from roundel.ray import RayExecutor, RayMLDataset
from support.estimators import RATE


def ids_of(batches):
    return [int(row) for batch in batches for row in batch[0]]


def ids_by_shard(dataset):
    ids = dataset.to_torch(["id"])
    return [ids_of(ids.get_shard(index)) for index in range(dataset.num_shards())]


def test_rows_are_split_exactly_and_outlive_spark(made):
    for dataset, sizes, ids in [
        (made.two, [65, 64], range(129)),
        (made.five, [12, 12, 11, 11, 11], [*range(43), *range(86, 100)]),
        (made.files, [33, 32, 32, 32], range(129)),
    ]:
        shards = ids_by_shard(dataset)
        assert [len(shard) for shard in shards] == sizes
        assert sorted(row for shard in shards for row in shard) == list(ids)
        assert sorted(ids_of(dataset.to_torch(["id"]).get_shard(-1))) == list(ids)
    assert {path.name.partition(".")[2] for path in made.folder.glob("part-*")} == {"gz.parquet"}


def test_passes_are_shuffled_by_the_seed_and_leave_numpys_generator_alone(made):
    def two_passes(dataset, **options):
        shard = dataset.to_torch(["id"]).get_shard(0, **options)
        return ids_of(shard), ids_of(shard)

    state = np.random.get_state()
    first, second = two_passes(made.two)
    assert first != second and sorted(first) == sorted(second)
    assert two_passes(made.two) == (first, second) != two_passes(made.two, seed=6)
    plain, again = two_passes(made.five)
    assert plain == again != two_passes(made.five, shuffle=True)[0]
    assert two_passes(made.five, shuffle=True) != two_passes(made.five, shuffle=True)  # it has no seed
    assert made.numpy_before == made.numpy_after
    np.testing.assert_equal(np.random.get_state(), state)


def test_a_plain_data_loader_and_the_fast_one_give_the_same_kind_of_batch(made):
    shard = made.two.to_torch(feature_columns=["id", "even"], label_column="quarter").get_shard(0)
    assert isinstance(shard, IterableDataset) and not hasattr(shard, "__len__")
    assert type(next(iter(shard))) is tuple

    for loader, sizes in [(DataLoader(shard, batch_size=50), [50, 15]), (shard.loader(50), [50, 15])]:
        batches = list(loader)
        assert [type(batch) for batch in batches] == [list, list]
        for (ids, even, quarter), size in zip(batches, sizes, strict=True):
            assert (ids.shape, ids.dtype) == ((size, 1), torch.float32)
            torch.testing.assert_close([even, quarter], [ids * 2, ids / 4])
        assert sorted(ids_of(batches)) == sorted(ids_of(shard))
        assert ids_of(batches) != ids_of(loader)
    assert ids_of(shard.loader(40)) != ids_of(shard.loader(40))


@pytest.mark.parametrize("source", ["two", "files"])
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
def test_data_loader_workers_share_a_shards_rows(made, source, start):
    shard = getattr(made, source).to_torch(["id"]).get_shard(1)
    loader = DataLoader(shard, batch_size=8, num_workers=2, multiprocessing_context=start)
    first, second = ids_of(loader), ids_of(loader)
    assert sorted(first) == sorted(second) == sorted(ids_of(shard))
    assert first != second


def test_shapes_and_types(made):
    dataset = made.five.to_torch(
        ["four", "four", "id"], [None, (2, 2), 1], [torch.int64, torch.bfloat16, None], "id", (), torch.long
    )
    shard = dataset.get_shard(0)
    for loader in (DataLoader(shard, batch_size=3), shard.loader(3)):
        batch = next(iter(loader))
        assert [tensor.shape for tensor in batch] == [(3, 4), (3, 2, 2), (3, 1), (3,)]
        assert [tensor.dtype for tensor in batch] == [torch.int64, torch.bfloat16, torch.float32, torch.int64]
        assert batch[1][2].tolist() == [[2, 1], [2, 3]]


def test_the_static_form_collates_pandas_frames(made):
    def collate(frame):
        assert list(frame.columns) == ["id", "even", "quarter", "four", "text"]
        return torch.tensor(frame["id"].tolist()), torch.tensor(frame["quarter"].tolist())

    loaders = [RayMLDataset.to_torch(made.five, 2, rank, 8, collate) for rank in range(2)]

    assert isinstance(loaders[0], DataLoader)
    assert [[len(ids) for ids, _ in loader] for loader in loaders] == [[8, 8, 8, 5], [8, 8, 8, 4]]
    assert sorted(ids_of(loaders[0]) + ids_of(loaders[1])) == [*range(43), *range(86, 100)]
    assert [row for frame in made.five.get_shard(1) for row in frame["id"]] == ids_by_shard(made.five)[1]


def test_bad_input_is_named(made):
    for message, refusal in made.refusals.items():
        assert isinstance(refusal, ValueError) and message in str(refusal), refusal
    for call, error, message in [
        (lambda: RayMLDataset.from_spark([], 2), TypeError, "Spark DataFrame, not list"),
        (lambda: made.two.to_torch(["idd"]), ValueError, "'idd'.*'id'"),
        (lambda: made.two.to_torch(["id"], [1, 1]), AssertionError, "feature_shapes has 2 entries"),
        (lambda: made.two.to_torch(["id"], None, []), AssertionError, "feature_types has 0 entries"),
        (lambda: made.two.to_torch(["id"], None, ["big"]), ValueError, "type of 'id' must be a torch dtype"),
        (lambda: made.two.to_torch(["id"]).get_shard(2), ValueError, "shard_index is 2, but .* 2 part"),
        (lambda: list(made.two.to_torch(["four"], [3]).get_shard(0)), ValueError, "'four'"),
        (lambda: list(made.two.to_torch().get_shard(0)), ValueError, "'text'"),
        (lambda: RayMLDataset.to_torch(made.two, 2, 2, 8, print), ValueError, "world_rank is 2"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_cpus_that_spark_holds_are_reported_with_both_numbers(made):
    assert isinstance(made.shortage, TimeoutError)
    assert "2 workers need 2 CPUs, but the Ray cluster has 2 CPUs, with 0 CPUs free" in str(made.shortage)
    assert "Spark" in str(made.shortage)


@pytest.fixture(scope="module")
def executor(made):
    executor = RayExecutor(RayExecutor.create_settings(), num_workers=2)
    executor.start()
    yield executor
    executor.shutdown()


def test_two_workers_train_once_spark_has_stopped_though_one_takes_a_step_more(made, executor):
    def train(dataset):
        hvd.init()
        torch.manual_seed(hvd.rank())
        model = torch.nn.Linear(1, 1)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1e-4))
        shard = dataset.get_shard(hvd.rank())
        fast = [len(x) for x, _ in shard.loader(64)]
        sizes = []
        for _ in range(3):
            for x, y in DataLoader(shard, batch_size=64, num_workers=hvd.rank()):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
                sizes.append(len(x))
        return fast, sizes, model.weight.item()

    dataset = made.two.to_torch(["id"], label_column="even")
    fast, sizes, weights = zip(*executor.run(train, [dataset]), strict=True)
    assert fast == ([63, 2], [62, 2])
    assert sizes == ([64, 1] * 3, [64] * 3)
    assert weights == pytest.approx([2, 2], abs=0.5)


@pytest.mark.parametrize("fast", [False, True], ids=["join", "loader"])
def test_a_collective_after_each_epoch_of_uneven_shards(made, executor, fast):
    def train(dataset):
        hvd.init()
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.5))
        shard = dataset.get_shard(hvd.rank())
        loader = shard.loader(64) if fast else DataLoader(shard, batch_size=64)
        totals = []
        for _ in range(3):
            rows = 0
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                rows += len(x)
            if not fast:
                last = hvd.join()
                hvd.broadcast_parameters(model.state_dict(), root_rank=last)
                hvd.broadcast_optimizer_state(optimizer, root_rank=last)
            totals.append(hvd.allreduce(torch.tensor(rows), op=hvd.Sum).item())
        return totals, model.weight.item(), optimizer.state[model.weight]["momentum_buffer"].item()

    first, second = executor.run(train, [made.two.to_torch(["id"], label_column="even")])
    assert first == second and first[0] == [129] * 3


def test_an_estimator_fits_and_transforms_a_raydp_frame(made):
    made.witness.assert_equals_one_process(made.fitted, made.rows, RATE * 2)
    expected = made.fitted.getModel().layers(torch.tensor(made.rows["x"].tolist())).detach().flatten()
    np.testing.assert_allclose([row.y__output for row in sorted(made.predicted)], expected, atol=1e-5)

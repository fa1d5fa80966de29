"""The collectives on torch tensors: their forms, arithmetic and refusals."""

import inspect
import itertools

import pytest
import torch

import roundel.torch as hvd
from support.ranks import on_ranks

REAL = [
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]
DTYPES = [torch.bool, *REAL, torch.complex64, torch.complex128]


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def forms(name, tensor, *args, **options):
    """Yield the result of each form of a collective, having checked which forms touch their input."""
    for grouped, asynchronous, in_place in itertools.product(["", "grouped_"], ["", "_async"], ["", "_"]):
        if function := getattr(hvd, f"{grouped}{name}{asynchronous}{in_place}", None):
            mine = tensor.clone()
            result = function([mine] if grouped else mine, *args, **options)
            result = hvd.synchronize(result) if asynchronous else result
            if grouped:
                gives_list = not (asynchronous or in_place or name == "allgather")
                assert type(result) is (list if gives_list else tuple)
                (result,) = result
            assert (result is mine) == bool(in_place)
            assert in_place or torch.equal(mine, tensor)
            yield result


@on_ranks(1, 3)
def test_every_form_gives_the_same_result_in_every_dtype(rank, size):
    for dtype in DTYPES:
        everyones = [((torch.arange(8).view(4, 2) + other) % 3).to(dtype) for other in range(size)]
        total = torch.stack(everyones).sum(0).to(dtype)
        for name, args, options, expected, count in [
            ("allreduce", (), {"op": hvd.Sum}, total, 8),
            ("reducescatter", (), {"op": hvd.Sum}, total.tensor_split(size)[rank], 4),
            ("allgather", (), {}, torch.cat(everyones), 4),
            ("broadcast", (size - 1,), {}, everyones[-1], 4),
        ]:
            results = list(forms(name, everyones[rank], *args, **options))
            assert len(results) == count
            for result in results:
                same(result, expected)


def test_the_constants_and_the_order_of_arguments_are_horovods():
    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == list(range(6))
    scale = "prescale_factor postscale_factor"
    reduce = f"average name op {scale} process_set"
    for names, arguments in {
        "allreduce grouped_allreduce": f"average name compression op {scale} process_set",
        "allreduce_ allreduce_async allreduce_async_": reduce,
        "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": reduce,
        "allgather allgather_async grouped_allgather grouped_allgather_async": "name process_set",
        "broadcast broadcast_ broadcast_async broadcast_async_": "root_rank name process_set",
        "alltoall alltoall_async": "splits name process_set",
        "reducescatter grouped_reducescatter": f"name compression op process_set {scale}",
        "reducescatter_async grouped_reducescatter_async": f"name op process_set {scale}",
        "sparse_allreduce_async": "name op process_set",
    }.items():
        for name in names.split():
            first = "tensors" if name.startswith("grouped") else "tensor"
            assert list(inspect.signature(getattr(hvd, name)).parameters) == [first, *arguments.split()]


@on_ranks(3)
def test_ops_and_scale_factors(rank, size):
    expected = {hvd.Average: 4, hvd.Sum: 12, hvd.Min: 2, hvd.Max: 6, hvd.Product: 48}
    for dtype, (op, value) in itertools.product(REAL, expected.items()):
        mine = torch.tensor(rank + 1, dtype=dtype)
        for result in forms("allreduce", mine, op=op, prescale_factor=2, postscale_factor=0.5):
            same(result, torch.tensor(value // 2, dtype=dtype))
    same(
        hvd.reducescatter(torch.full((3,), rank + 1.0), prescale_factor=2, postscale_factor=3),
        torch.tensor([12.0]),
    )
    same(hvd.allreduce(torch.tensor([rank + 1j]), op=hvd.Product), torch.tensor([1j * (1 + 1j) * (2 + 1j)]))
    flags = torch.tensor([False, rank == 1, True])
    for op, middle in {
        hvd.Sum: True,
        hvd.Max: True,
        hvd.Min: False,
        hvd.Product: False,
        hvd.Average: False,
    }.items():
        same(hvd.allreduce(flags, op=op), torch.tensor([False, middle, True]))
    for op in (hvd.Min, hvd.Max):
        assert hvd.allreduce(torch.tensor(torch.nan if rank == 1 else 0.0), op=op).isnan()


@on_ranks(2)
def test_average_is_the_default_and_its_old_spelling_warns(rank, size):
    mine = torch.tensor([2.0 * rank])
    assert hvd.allreduce(mine) == hvd.allreduce_(mine.clone()) == 1
    for average, value in ((True, 1), (False, 2)):
        with pytest.warns(DeprecationWarning, match="op=") as caught:
            assert {result.item() for result in forms("allreduce", mine, average)} == {value}
        assert {each.filename for each in caught} == {forms.__code__.co_filename}
    with pytest.raises(ValueError, match="not both"):
        hvd.allreduce(mine, average=True, op=hvd.Sum)


@on_ranks(2)
def test_whole_numbers_are_divided_exactly_and_toward_zero(rank, size):
    mine = torch.tensor([[1, -1, 2**61 + 1], [2, -2, 2**61 + 5]])[rank]
    same(hvd.allreduce(mine), torch.tensor([1, -1, 2**61 + 3]))
    same(hvd.reducescatter(mine.repeat(2)), torch.tensor([1, -1, 2**61 + 3]))
    same(
        hvd.allreduce(torch.tensor([7, -7]), op=hvd.Sum, prescale_factor=0.5, postscale_factor=0.9),
        torch.tensor([5, -5]),
    )


@pytest.mark.parametrize("count", [1, 100_000])
@on_ranks(4)
def test_half_types_accumulate_in_float32(rank, size, count):
    for dtype, large in ((torch.float16, 2048), (torch.bfloat16, 256)):
        mine = torch.full((count,), [large, 1, 1, 2][rank], dtype=dtype)
        assert (hvd.allreduce(mine, op=hvd.Sum) == large + 4).all()
    assert (hvd.allreduce(torch.full((count,), 60000, dtype=torch.float16)) == 60000).all()


def adasum(a, b):
    shares = [1 - (a * b).sum() / (2 * (x * x).sum()) if x.any() else 1 for x in (a, b)]
    return shares[0] * a + shares[1] * b


@on_ranks(1, 2, 4)
def test_adasum_combines_each_tensor_up_a_tree(rank, size):
    torch.manual_seed(0)
    groups = [list(torch.randn(size, *shape, dtype=torch.float64)) for shape in ((5,), (300, 200))]
    groups[0][0] *= 0
    for dtype in (torch.float64, torch.float32, torch.float16):
        results = hvd.grouped_allreduce([each[rank].to(dtype) for each in groups], op=hvd.Adasum)
        for level, result in zip(groups, results, strict=True):
            level = [each.to(dtype).double() for each in level]
            while len(level) > 1:
                level = [adasum(*level[i : i + 2]) for i in range(0, len(level), 2)]
            torch.testing.assert_close(result, level[0].to(dtype))
    with pytest.raises(ValueError, match="Adasum is not defined for int64"):
        hvd.allreduce(torch.tensor([1]), op=hvd.Adasum)


@on_ranks(2)
def test_tensors_of_any_layout_are_taken_by_their_values(rank, size):
    values = torch.arange(24.0).view(1, 2, 3, 4)
    numbers = torch.complex(values, values + 1)

    class Subclass(torch.Tensor):
        pass

    for special, plain in [
        (values.contiguous(memory_format=torch.channels_last), values),
        (values.repeat_interleave(2, 3)[..., ::2], values),
        (numbers.conj().resolve_conj().conj(), numbers),
        (torch.tensor(1 + 2j).conj().imag, torch.tensor(-2.0)),
        (torch.nn.Parameter(values.clone()), values),
        (values.clone().as_subclass(Subclass), values),
    ]:
        mine = special if rank else plain.clone()
        assert torch.equal(hvd.allreduce(mine, op=hvd.Sum), 2 * plain)
        assert torch.equal(hvd.broadcast(mine, 1), plain)
        assert plain.ndim == 0 or torch.equal(hvd.allgather(mine), torch.cat([plain, plain]))
        strides = mine.stride()
        assert (
            hvd.allreduce_(mine, op=hvd.Sum)
            is hvd.synchronize(hvd.allreduce_async_(mine, op=hvd.Sum))
            is mine
        )
        assert torch.equal(mine, 4 * plain)
        assert mine.stride() == strides
    same(hvd.allreduce(torch.tensor(1.0).expand(3), op=hvd.Sum), torch.full((3,), 2.0))
    with torch.inference_mode():
        assert hvd.allreduce_(torch.ones(2, 2).T[0], op=hvd.Sum).sum() == 4


@on_ranks(3)
def test_rows_may_be_uneven_or_missing(rank, size):
    same(hvd.allgather(torch.full((rank, 2), rank)), torch.tensor([[1, 1], [2, 2], [2, 2]]))
    assert hvd.allgather(torch.ones(0, 2)).shape == (0, 2)
    assert hvd.allgather(torch.ones(rank, 0)).shape == (3, 0)
    first, second = hvd.grouped_allgather(
        [torch.ones(rank), torch.ones(2 - rank, 2, dtype=torch.int8) * rank]
    )
    assert (len(first), second[:, 0].tolist()) == (3, [0, 0, 1])
    assert hvd.reducescatter(torch.arange(2.0)).tolist() == [[0], [1], []][rank]
    assert hvd.reducescatter(torch.arange(8.0)).tolist() == [[0, 1, 2], [3, 4, 5], [6, 7]][rank]


@on_ranks(3)
def test_alltoall(rank, size):
    mine = torch.arange(6) + 10 * rank
    equal_parts = torch.tensor([10 * sender + 2 * rank + i for sender in range(size) for i in range(2)])
    same(hvd.alltoall(mine), equal_parts)
    same(hvd.synchronize(hvd.alltoall_async(mine)), (equal_parts, torch.tensor([2, 2, 2], dtype=torch.int32)))
    # Rank r sends r rows to rank 0, none to rank 1 and one to rank 2, and keeps the rest.
    rows, counts = [([10, 20, 21], [0, 1, 2]), ([], [0, 0, 0]), ([0, 11, 22], [1, 1, 1])][rank]
    expected = torch.tensor(rows, dtype=torch.int64), torch.tensor(counts, dtype=torch.int32)
    same(hvd.alltoall(mine, [rank, 0, 1]), expected)
    same(hvd.alltoall(mine, torch.tensor([rank, 0, 1], dtype=torch.int32)), expected)


@on_ranks(2)
def test_compression(rank, size):
    class Doubling:
        def compress(self, tensor):
            return tensor * 2, "context"

        def decompress(self, tensor, context):
            return tensor + len(context)

    precise = torch.full((2,), 1.0001, dtype=torch.float64)
    same(hvd.allreduce(precise, compression=hvd.Compression.fp16), torch.ones(2, dtype=torch.float64))
    same(hvd.reducescatter(precise, compression=hvd.Compression.fp16), torch.ones(1, dtype=torch.float64))
    same(hvd.allreduce(precise, compression=hvd.Compression.none), precise)
    same(hvd.allreduce(torch.tensor([4097]), compression=hvd.Compression.fp16), torch.tensor([4097]))
    assert [each.item() for each in hvd.grouped_allreduce(torch.eye(2)[:, :1], compression=Doubling())] == [
        9,
        7,
    ]
    assert hvd.Compression.fp16.compress(precise)[0].dtype == torch.float16
    large = torch.tensor([2.0**100 * (1 + 2**-9)])  # float16 has no such range, and bfloat16 no such digit
    same(hvd.allreduce(large, compression=hvd.Compression.bf16), torch.tensor([2.0**100]))
    assert hvd.allreduce(large.numpy(), compression=hvd.Compression.bf16).tolist() == [2.0**100]


@on_ranks(2)
def test_sparse_allreduce_gathers_the_entries(rank, size):
    dense = torch.tensor([[[0.0, 0], [2, 4], [0, 0]], [[6, 0], [2, 0], [0, 0]]])
    for op, divisor in ((hvd.Average, 2), (hvd.Sum, 1)):
        for sparse_dims in (1, 2):
            result = hvd.sparse_allreduce_async(dense[rank].to_sparse(sparse_dims), "s", op)()
            assert not result.is_coalesced()
            same(result.to_dense(), dense.sum(0) / divisor)
    same(hvd.sparse_allreduce_async((dense[1] * rank).to_sparse(), "s", hvd.Sum)().to_dense(), dense[1])
    with pytest.raises(hvd.HorovodInternalError, match="shape"):
        hvd.sparse_allreduce_async(torch.ones(2 + rank).to_sparse(), "s", hvd.Sum)()


@on_ranks(3)
def test_sparse_allreduce_gives_what_the_dense_reduction_does(rank, size):
    """Each entry comes in two halves. Rank 2 has none in the second round, and has joined in the third."""
    everyones = torch.tensor([[[2, 0], [-4, 6], [0, 0]], [[4, 0], [2, 0], [0, 0]], [[6, -2], [8, 2], [0, 0]]])
    ops = {
        hvd.Min: lambda rows: rows.amin(0),
        hvd.Max: lambda rows: rows.amax(0),
        hvd.Product: lambda rows: rows.prod(0),
        hvd.Sum: lambda rows: rows.sum(0),
        hvd.Average: lambda rows: rows.sum(0) / size,
    }
    for rows in (everyones, everyones * torch.tensor([1, 1, 0]).view(3, 1, 1), everyones[:2]):
        cases = itertools.product(ops, (torch.int32, torch.float64), (1, 2)) if rank < len(rows) else []
        for op, dtype, dims in cases:
            half = (rows[rank] // 2).to(dtype).to_sparse(dims)
            indices, values = half.indices().repeat(1, 2), torch.cat([half.values()] * 2)
            mine = torch.sparse_coo_tensor(indices, values, half.shape, check_invariants=True)
            found = hvd.sparse_allreduce_async(mine, "s", op)().to_dense()
            torch.testing.assert_close(found, ops[op](rows.double()).to(dtype))
    hvd.join()
    with pytest.raises(ValueError, match="Adasum"):
        hvd.sparse_allreduce_async(torch.ones(1).to_sparse(), "s", hvd.Adasum)
    with pytest.raises(hvd.HorovodInternalError, match="disagree on the op"):
        hvd.sparse_allreduce_async(torch.ones(1).to_sparse(), "s", hvd.Max if rank else hvd.Min)()


@on_ranks(3)
def test_a_bad_call_raises_at_once_on_its_own_rank(rank, size):
    rows = torch.ones(4)
    refusals = [
        (ValueError, "dtype torch.float8_e5m2", lambda: hvd.allreduce(rows.to(torch.float8_e5m2))),
        (ValueError, "dense tensors", lambda: hvd.allreduce(rows.to_sparse())),
        (ValueError, "dense tensors", lambda: hvd.allreduce_(rows.to_sparse())),
        (ValueError, "sparse COO", lambda: hvd.sparse_allreduce_async(rows, "s", hvd.Sum)),
        (ValueError, "meta", lambda: hvd.allreduce_(rows.to("meta"))),
        (ValueError, "Max is not defined for complex64", lambda: hvd.allreduce(rows * 1j, op=hvd.Max)),
        (ValueError, "op must be", lambda: hvd.allreduce(rows, op=6)),
        (ValueError, "root rank 3 is not in", lambda: hvd.broadcast_async(rows, 3)),
        (ValueError, "root_rank must be", lambda: hvd.broadcast(rows, -1)),
        (ValueError, "at least one dimension", lambda: hvd.allgather(rows[0])),
        (ValueError, "at least one dimension", lambda: hvd.reducescatter(rows[0])),
        (ValueError, "at least one tensor", lambda: hvd.grouped_allreduce([])),
        (ValueError, "3 ranks divide, not 4", lambda: hvd.alltoall(rows)),
        (ValueError, "2 entries", lambda: hvd.alltoall(rows, [2, 2])),
        (ValueError, "empty", lambda: hvd.alltoall(rows[:3], [])),
        (ValueError, "more than the 4 rows", lambda: hvd.alltoall_async(rows, [2, 2, 1])),
        (ValueError, "negative", lambda: hvd.alltoall(rows, [2, -1, 1])),
        (ValueError, "whole numbers", lambda: hvd.alltoall(rows, [1.0, 1, 1])),
        (ValueError, "float32", lambda: hvd.alltoall(rows, torch.ones(3))),
        (ValueError, "2-d", lambda: hvd.alltoall(rows, torch.ones(1, 3, dtype=torch.int32))),
        (TypeError, "name must be", lambda: hvd.allreduce(rows, name=1)),
        (TypeError, "only torch tensors", lambda: hvd.grouped_allreduce([rows, rows.numpy()])),
        (hvd.HorovodInternalError, "op=Sum or op=Average", lambda: hvd.reducescatter(rows, op=hvd.Max)),
        (NotImplementedError, "power of two", lambda: hvd.allreduce(rows, op=hvd.Adasum)),
    ]
    for kind, words, call in refusals if rank == 1 else []:
        with pytest.raises(kind, match=words):
            call()
    assert hvd.allreduce(rows, op=hvd.Sum)[0] == size


@on_ranks(2)
def test_a_dropped_tensor_stays_alive_while_it_is_in_flight(rank, size):
    handle = hvd.allreduce_async(torch.full((100_000,), 2.0), name="late") if rank == 0 else None
    litter = [torch.zeros(100_000) for _ in range(10)]
    hvd.barrier()
    assert (hvd.synchronize(handle or hvd.allreduce_async(litter[0], name="late")) == 1).all()


def test_the_probes_answer_as_a_gloo_build_does_even_before_init():
    assert (hvd.gloo_built(), hvd.gloo_enabled()) == (True, True)
    assert [hvd.mpi_built(), hvd.mpi_enabled(), hvd.ddl_built(), hvd.ccl_built(), hvd.rocm_built()] == [
        False
    ] * 5
    assert hvd.cuda_built() is (torch.version.cuda is not None)
    assert (hvd.nccl_built() > 20000) if torch.distributed.is_nccl_available() else (hvd.nccl_built() == 0)
    with pytest.raises(ValueError, match="MPI is not in use"):
        hvd.mpi_threads_supported()


@on_ranks(3)
def test_an_average_of_whole_numbers_never_overflows(rank, size):
    for dtype in REAL[:5]:
        limits = torch.iinfo(dtype)
        mine = torch.tensor([limits.max - rank, limits.min + rank, limits.max - rank // 2], dtype=dtype)
        expected = torch.tensor([limits.max - 1, limits.min + 1, limits.max - 1], dtype=dtype)
        same(hvd.grouped_allreduce([mine, torch.ones(1)])[0], expected)
        same(hvd.reducescatter(mine), expected[rank : rank + 1])


@on_ranks(2)
def test_a_dropped_sparse_result_frees_its_name(rank, size):
    for _ in range(3):
        hvd.sparse_allreduce_async(torch.ones(1).to_sparse(), "s", hvd.Sum)
        hvd.barrier()
    assert hvd.sparse_allreduce_async(torch.ones(1).to_sparse(), "s", hvd.Sum)().to_dense() == 2

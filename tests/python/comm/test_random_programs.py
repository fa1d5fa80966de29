"""Seeded random sequences of collectives, compared with NumPy on every transport."""

import functools

import numpy as np
import pytest

import roundel.numpy as hvd
from roundel._comm import state
from support.ranks import run_ranks

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
# On both sides of each size at which an algorithm changes, and of a link's buffer.
BYTES = [0, 1, 8, 100, 4000, 32 << 10, (32 << 10) + 16, 300_000, 1_400_000, 3_000_000]
KINDS = ["allreduce", "grouped_allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "barrier"]


def values(rng, shape, dtype):
    """Small whole numbers, whose sums and products are exact in every dtype and in any order."""
    numbers = rng.integers(0 if dtype.kind in "bu" else -2, 2 if dtype.kind == "b" else 3, shape, np.int8)
    return (numbers + 1j * rng.integers(-1, 2, shape, np.int8) if dtype.kind == "c" else numbers).astype(
        dtype
    )


def reduced(op, arrays):
    if op != hvd.Average:
        function = {hvd.Sum: np.add, hvd.Min: np.minimum, hvd.Max: np.maximum, hvd.Product: np.multiply}[op]
        return functools.reduce(function, arrays)
    dtype = arrays[0].dtype
    mean = np.mean(arrays, axis=0, dtype=np.complex128 if dtype.kind == "c" else np.float64)
    return np.asarray(np.trunc(mean) if dtype.kind in "biu" else mean).astype(dtype)


def draw_call(rng, rank, size):
    """Return a collective's name, this rank's arguments, and the arrays that it must give."""
    kind = str(rng.choice(KINDS))
    dtype = np.dtype(rng.choice(DTYPES))
    tail = [(), (3,), (2, 5), (1,)][rng.integers(4)]
    odds = np.array([3] * (len(BYTES) - 2) + [1, 1])
    rows = int(rng.choice(BYTES, p=odds / odds.sum()) // dtype.itemsize // np.prod(tail, dtype=int))
    ops = [hvd.Average, hvd.Sum, hvd.Product] + ([] if dtype.kind == "c" else [hvd.Min, hvd.Max])
    op = int(rng.choice(ops[:2] if kind == "reducescatter" else ops))

    def everyones(row_counts):
        return [values(rng, (count, *tail), dtype) for count in row_counts]

    if kind == "allgather":
        inputs = everyones(rng.integers(0, rows + 1, size) * rng.integers(0, 4, size).clip(0, 1))
        return kind, (inputs[rank],), {}, [np.concatenate(inputs)]
    if kind == "alltoall":
        splits = rng.integers(0, rows // size + 2, (size, size))
        inputs = everyones(splits.sum(1))
        mine = [np.split(inputs[sender], splits[sender].cumsum())[rank] for sender in range(size)]
        return (
            kind,
            (inputs[rank], splits[rank].tolist()),
            {},
            [np.concatenate(mine), splits[:, rank].astype("i4")],
        )
    if kind == "grouped_allreduce":
        groups = [everyones([count] * size) for count in (rows, *rng.integers(0, 3000, rng.integers(12)))]
        return kind, ([each[rank] for each in groups],), {"op": op}, [reduced(op, each) for each in groups]
    inputs = everyones([rows] * size)
    if kind == "broadcast":
        root = int(rng.integers(size))
        return kind, (inputs[rank], root), {}, [inputs[root].copy()]
    result = reduced(op, inputs).copy()
    return (
        kind,
        (inputs[rank],),
        {"op": op},
        [np.array_split(result, size)[rank] if kind == "reducescatter" else result],
    )


def check(result, expected, what):
    results = result if isinstance(result, list | tuple) else [result]
    for got, wanted in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), what
        # Dividing by the size is the only rounding.
        tolerance = 2 * np.finfo(got.dtype).eps if got.dtype.kind in "fc" else 0
        assert np.array_equal(got, wanted) or np.allclose(got, wanted, rtol=tolerance, atol=0), what


def program(rank, size, seed):
    rng = np.random.default_rng(seed)
    own = np.random.default_rng([seed, rank])
    for step in range(12):
        calls = [draw_call(rng, rank, size) for _ in range(rng.integers(1, 5))]
        calls = [(*call, rng.random() < 0.5) for call in calls]
        started = []
        asynchronous = rng.random() < 0.5
        for i in own.permutation(len(calls)) if asynchronous else range(len(calls)):
            kind, args, options, expected, in_place = calls[i]
            what = f"seed {seed}, step {step}: {kind} {options}"
            suffix = "_" if in_place and kind.endswith(("allreduce", "broadcast")) else ""
            if kind == "barrier":
                hvd.barrier()
            elif asynchronous:
                started.append(
                    (getattr(hvd, f"{kind}_async{suffix}")(*args, name=f"n{i}", **options), expected, what)
                )
            else:
                check(getattr(hvd, kind + suffix)(*args, **options), expected, what)
        for i in own.permutation(len(started)):
            check(hvd.synchronize(started[i][0]), *started[i][1:])

    noise = own.standard_normal(100_000).astype(np.float32)
    sums = [
        hvd.allreduce(noise[:count].astype(dtype)).tobytes()
        for count in (100, 100_000)
        for dtype in ("f2", "f4")
    ]
    return hvd.local_size(), [state.transport(peer) for peer in range(size)], sums


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 4))]


def run_program(layout, seed, between_neighbours, **options):
    size = len(layout)
    results = run_ranks(program, size, seed * 100 + size, **options)
    for rank, (local_size, transports, sums) in enumerate(results):
        assert local_size == layout.count(layout[rank])
        assert transports == [
            "self" if peer == rank else between_neighbours if layout[peer] == layout[rank] else "tcp"
            for peer in range(size)
        ]
        assert sums == results[0][2], "every rank must get the same bits"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_on_one_host(size, transport, seed):
    run_program([0] * size, seed, transport, env={"ROUNDEL_TRANSPORT": transport})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", ["01", "010", "0011", "00012", "01011"])
def test_across_hosts(hosts, layout, seed):
    before = hosts[1].bytes_sent()
    run_program(layout, seed, "shm", hosts=[hosts[int(number)] for number in layout])
    assert hosts[1].bytes_sent() - before > 100_000

"""GPU tensors get what CPU tensors get. Each test runs on the stand-in, and on a GPU if there is one."""

import datetime
import itertools
import threading
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import roundel.torch as hvd
from roundel import HorovodInternalError
from roundel._comm.calls import Call, Kind, run
from roundel._comm.process_sets import native_of
from roundel.torch._gpu.rendezvous import CoreStore
from support.backend import LOOPBACK, run_on_backend
from support.gpus import RealGpu, StandIn
from support.ranks import on_ranks, run_ranks

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_every_path = pytest.mark.parametrize(
    ("path", "size"),
    [
        ("gloo", 2),
        ("gloo", 3),
        ("shared", 2),
        pytest.param("gloo", 1, marks=pytest.mark.exhaustive),
        pytest.param("cuda", 1, marks=needs_gpu, id="nccl"),
        pytest.param("cuda", 2, marks=needs_gpu, id="pinned"),
    ],
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
WHOLE = [torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64]


def gpu_for(path, rank):
    return RealGpu() if path == "cuda" else StandIn(rank if path == "gloo" else 0)


def is_staged(path, size):
    return path != "gloo" and size > 1


def values(seed, *shape, dtype=torch.float32):
    drawn = torch.randint(-6, 7, shape, generator=torch.Generator().manual_seed(seed))
    return (drawn + 1j * drawn.flip(()) ** 2).to(dtype) if dtype.is_complex else drawn.to(dtype)


def compare(gpu, collective, *tensors, **options):
    """Run a collective on the CPU and on the GPU."""
    found = collective(*map(gpu.put, tensors), **options)
    expected = collective(*(tensor.clone() for tensor in tensors), **options)
    found, expected = ([each] if isinstance(each, torch.Tensor) else each for each in (found, expected))
    assert_close(
        list(map(gpu.fetch, found)), list(expected), equal_nan=True, msg=lambda text: f"{options}: {text}"
    )


def grouped(collective):
    return lambda *tensors, **options: collective(tensors, **options)


def in_background(start):
    def collective(*tensors, **options):
        handle = start(*tensors, **options)
        while not hvd.poll(handle):  # so that the progress thread makes the call
            threading.Event().wait(0.001)
        return hvd.synchronize(handle)

    return collective


def reductions(rank, size, path):
    gpu = gpu_for(path, rank)
    ops = [hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product]
    cases = [*itertools.product(FLOATS + WHOLE, ops), *itertools.product([torch.complex64], ops[:2])]
    averaged_on_host = [(dtype, hvd.Average) for dtype in WHOLE if dtype is not torch.bool]
    cases = [case for case in cases if case not in averaged_on_host]
    for (dtype, op), (before, after) in itertools.product(cases, [(1, 1), (0.5, 30)]):
        factors = {"prescale_factor": before, "postscale_factor": after}
        compare(gpu, hvd.allreduce, values(rank, 5, dtype=dtype), op=op, **factors)
        if op in ops[:2]:
            compare(gpu, hvd.reducescatter, values(rank, 5, 2, dtype=dtype), op=op, **factors)
    for shape in [(), (0, 3), (1,), (6, 2)]:
        compare(gpu, hvd.allreduce_, values(rank, *shape, dtype=torch.float16))
        compare(gpu, in_background(hvd.allreduce_async_), values(rank, *shape))
        if shape:
            compare(gpu, in_background(hvd.reducescatter_async), values(rank, *shape))
    mixed = [values(rank, *shape, dtype=dtype) for dtype in FLOATS + WHOLE for shape in [(3,), (0,), (2, 2)]]
    compare(gpu, grouped(hvd.grouped_allreduce), *mixed, op=hvd.Sum)
    compare(gpu, grouped(hvd.grouped_allreduce_), *mixed, op=hvd.Sum)
    compare(gpu, lambda tensor: (hvd.allreduce_(tensor.T[::2]), tensor), values(rank, 3, 4))

    compare(gpu, hvd.allreduce, torch.tensor([60000.0, 1 + 2047 * (rank == 0)]).half())  # half sums go wrong
    compare(gpu, hvd.allreduce, torch.tensor([1.0, torch.nan if rank == 0 else 1]), op=hvd.Max)
    compare(gpu, hvd.allreduce, torch.tensor([2**62, -(2**62), 3]), op=hvd.Min, postscale_factor=4)
    compare(gpu, lambda x: run(Call(Kind.ALLREDUCE, [x], weight=rank / 2)).tensors, values(rank, 4))
    assert bool(gpu.calls["pinned"]) == is_staged(path, size)

    gpu.calls.clear()
    lacking = [(torch.int16, hvd.Sum), (torch.complex128, hvd.Product), (torch.float32, hvd.Adasum)]
    for dtype, op in lacking[: 2 if size == 3 else 3] + averaged_on_host:
        compare(gpu, hvd.allreduce, values(rank, 5, dtype=dtype), op=op)
    assert set(gpu.calls) == {"pinned"}


@on_every_path
def test_reductions(path, size):
    run_ranks(reductions, size, path, env=LOOPBACK)


def movements(rank, size, path):
    gpu = gpu_for(path, rank)
    splits = [(rank + to) % 3 * (rank != 1) for to in range(size)]
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex128):
        compare(gpu, hvd.broadcast, values(rank, 2, 3, dtype=dtype), root_rank=size - 1)
        compare(gpu, in_background(hvd.broadcast_async_), values(rank, dtype=dtype), root_rank=0)
        shapes = [(2, 3), (rank, 2), (0, 2), (2, 0)]
        compare(gpu, grouped(hvd.grouped_allgather), *(values(rank, *each, dtype=dtype) for each in shapes))
        compare(gpu, hvd.alltoall, values(rank, 2 * size, 3, dtype=dtype))
        compare(gpu, lambda x: hvd.alltoall(x, splits)[0], values(rank, sum(splits) + 1, 2, dtype=dtype))
    assert bool(gpu.calls["pinned"]) == is_staged(path, size)


@on_every_path
def test_movements(path, size):
    run_ranks(movements, size, path, env=LOOPBACK)


def other_streams_and_modes(rank, size, path):
    gpu = gpu_for(path, rank)
    with gpu.using(gpu.new_stream()):
        handles = [hvd.allreduce_async(gpu.put(torch.ones(3))), hvd.allgather_async(gpu.put(torch.ones(1)))]
    with gpu.using(gpu.new_stream()):
        mean, everyone = (gpu.fetch(hvd.synchronize(handle)) for handle in handles)
    assert (mean.tolist(), everyone.tolist()) == ([1] * 3, [1] * size)

    with torch.inference_mode():
        compare(gpu, in_background(hvd.allreduce_async_), values(rank, 3))
    with torch.autocast(gpu.put(mean).device.type, torch.bfloat16):
        compare(gpu, grouped(hvd.grouped_allreduce), *[values(rank, 3, dtype=torch.float16)] * 2)
    with pytest.raises(ValueError, match="on the CPU or on one CUDA device"):
        hvd.grouped_allreduce([gpu.put(mean), mean])
    if size > 1:
        with pytest.raises(HorovodInternalError, match=r"device .*rank 0: CPU"):
            hvd.allreduce(gpu.put(mean) if rank else mean)


@on_every_path
def test_other_streams_and_modes(path, size):
    run_ranks(other_streams_and_modes, size, path, env=LOOPBACK)


@on_ranks(2)
def test_a_joined_rank_takes_part_through_the_host(rank, size):
    gpu = StandIn(rank)
    for _ in range(2):  # before there is a communicator, and after
        if rank == 1:
            assert gpu.fetch(hvd.allreduce(gpu.put(torch.ones(2)))).tolist() == [0.5, 0.5]
            assert gpu.fetch(hvd.allgather(gpu.put(torch.ones(2)))).tolist() == [1, 1]
            assert set(gpu.calls) == {"pinned"}
        hvd.join()
        gpu.calls.clear()
        compare(gpu, hvd.allreduce, values(rank, 2))
        assert gpu.calls.pop("allreduce") == 1 and not gpu.calls


@on_ranks(2)
def test_names_match_in_any_order_and_a_rank_may_change_gpu(rank, size):
    gpu = StandIn(rank)
    starts = {
        "a": lambda: hvd.allreduce_async(gpu.put(torch.ones(2)), name="a", op=hvd.Sum),
        "b": lambda: hvd.allgather_async(gpu.put(torch.tensor([rank]), index=rank), name="b"),
        "c": lambda: hvd.allreduce_async_(gpu.put(torch.tensor([rank + 1.0]), index=1), name="c"),
    }
    handles = {name: starts[name]() for name in ("abc", "cba")[rank]}
    results = [hvd.synchronize(handles[name]) for name in "abc"]
    assert [gpu.fetch(each).tolist() for each in results] == [[2, 2], [0, 1], [1.5]]
    assert [each.device.index for each in results] == [0, rank, 1] and not gpu.calls["pinned"]


@on_ranks(3)
def test_each_process_set_chooses_its_path_and_ends_with_the_session(rank, size):
    gpu = StandIn(rank // 2)  # ranks 0 and 1 share
    for _ in range(2):
        hvd.init(process_sets=[pair := hvd.ProcessSet([1, 2])])
        compare(gpu, hvd.allreduce, values(rank, 2))
        assert gpu.calls.pop("pinned") == 1
        if rank != 0:
            compare(gpu, hvd.broadcast, values(rank, 2), root_rank=2, process_set=pair)
        listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        assert set(listening) <= {"127.0.0.1", "::1"} and not dist.is_initialized()
        hvd.barrier()
        hvd.shutdown()
        assert gpu.calls == ({"broadcast": 1, "shutdown": 1} if rank else {})
        gpu.calls.clear()


def backend_collectives(rank, size, path):
    warnings.simplefilter("ignore", FutureWarning)
    gpu = gpu_for(path, rank)

    def poll(work):
        while not work.is_completed():
            threading.Event().wait(0.001)
        work.wait()

    def everything(x, wait):
        outputs = [x.clone() for _ in range(6)]
        parts = [x.new_empty(2) for _ in range(size)]
        whole, share = x.new_empty(2 * size), x.new_empty(2)
        for work in [
            dist.all_reduce(outputs[0], async_op=True),
            dist.all_reduce(outputs[1].T, dist.ReduceOp.MAX, async_op=True),
            dist.broadcast(outputs[2], size - 1, async_op=True),
            dist.reduce(outputs[3], 0, async_op=True),
            dist.all_to_all_single(outputs[4], x.clone(), async_op=True),
            dist.all_gather(parts, x[0].clone(), async_op=True),
            dist.all_gather_into_tensor(whole, x[0].clone(), async_op=True),
            dist.reduce_scatter_tensor(share, x.clone(), dist.ReduceOp.MIN, async_op=True),
        ]:
            wait(work)
        dist.scatter(outputs[5][0], [row.clone() for row in x] if rank == 0 else None)
        return [*outputs, *parts, whole, share]

    for dtype in (torch.float32, torch.int64):
        compare(gpu, everything, values(rank, size, 2, dtype=dtype), wait=poll)
        compare(
            gpu, everything, values(rank, size, 2, dtype=dtype), wait=lambda work: work.get_future().wait()
        )
    assert bool(gpu.calls["pinned"]) == is_staged(path, size)


@on_every_path
def test_the_backend(path, size):
    run_on_backend(backend_collectives, size, path)


def training(rank, size):
    def weights(device, wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(1500, 1500), torch.nn.Linear(1500, 1)).to(device)
        net, optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=1e-4))
        for step in range(3):
            optimizer.zero_grad()
            net(values(10 * rank + step, 4, 1500).to(device)).square().mean().backward()
            optimizer.step()
        return model.cpu().state_dict()

    for wrap in (
        lambda model, optimizer: (torch.nn.parallel.DistributedDataParallel(model), optimizer),
        lambda model, optimizer: (model, hvd.DistributedOptimizer(optimizer)),
    ):
        assert_close(weights("cuda", wrap), weights("cpu", wrap), rtol=1e-3, atol=1e-4)
    if size > 1:
        message = torch.full((3,), float(rank), device="cuda")
        dist.recv(message, 0) if rank else dist.send(message, 1)
        assert message.tolist() == [0] * 3


@needs_gpu
@pytest.mark.parametrize("size", [1, 2])
def test_training_on_a_gpu(size):
    run_on_backend(training, size, init=True)


@on_ranks(3)
def test_the_store(rank, size):
    core = CoreStore(native_of(hvd.global_process_set))
    store = dist.PrefixStore("job", core)  # which calls it from C++, as NCCL does
    assert not store.check([f"rank {rank}"])
    store.set(f"rank {rank}", bytes([0, rank, 255]))
    assert store.multi_get([f"rank {each}" for each in range(size)]) == [
        bytes([0, i, 255]) for i in range(size)
    ]
    if rank == 0:
        store.set("late", "")
    while not store.check(["late", "rank 2"]):
        threading.Event().wait(0.001)
    assert (store.clone().get("late"), store.num_keys(), store.delete_key("late")) == (b"", 4, True)
    with pytest.raises(RuntimeError, match="'job/never' was not set: timed out"):
        store.wait(["never"], datetime.timedelta(milliseconds=20))
    hvd.barrier()


@on_ranks(1)
def test_other_devices_are_refused(rank, size):
    with pytest.raises(ValueError, match="not on meta"):
        hvd.allreduce(torch.ones(2, device="meta"))

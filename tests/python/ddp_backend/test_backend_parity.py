"""One table of programs, each run with Gloo and with "roundel" as the default group, in one job."""

import contextlib
import copy
import datetime
import itertools
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from support.backend import LOOPBACK
from support.ranks import run_ranks

CASES = {}
PRELOAD = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint")


def case(program):
    """A program takes its rank and a folder, and returns tensors and numbers."""
    CASES[program.__name__] = program
    return program


def rows(rank, count=4):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(rank))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def mesh(*shape):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def whole(tensors):
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]


def trained(model, rank, steps=3, optimizer=None, call=None):
    """DDP rebuilds its buckets in the second step."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        x = rows(10 * rank + step).to(next(model.parameters()).dtype)
        (model if call is None else call)(x).square().mean().backward()
        optimizer.step()
    return whole(weight.detach() for weight in model.parameters())


def tensor_parallel(on=None):
    return parallelize_module(mlp(), on or mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})


@case
def every_dtype_and_op(rank, folder):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    whole_types = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool]
    found = []
    for op, dtype in [
        *itertools.product(
            [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX], dtypes + whole_types
        ),
        *itertools.product([ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR], whole_types),
        *itertools.product([ReduceOp.SUM, ReduceOp.AVG], [*dtypes, torch.complex64, torch.complex128]),
    ]:
        mine = torch.arange(2 * dist.get_world_size()).add(rank).remainder(3).to(dtype)
        dist.reduce_scatter_tensor(share := mine.new_empty(2), mine, op)
        dist.all_reduce(mine, op)
        found += [share, mine]
    return found


@case
def several_tensors_from_each_rank(rank, folder):
    dist.group.WORLD.allreduce(summed := [rows(rank), rows(rank + 5)]).wait()
    options = dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 1, 1
    dist.group.WORLD.broadcast(copied := [rows(rank), rows(rank + 5)], options).wait()
    return summed, copied


@case
def functional_collectives(rank, folder):
    x, world, size = rows(rank), dist.group.WORLD, dist.get_world_size()
    ops, name = torch.ops._c10d_functional, world.group_name
    found = [
        funcol.all_reduce(x, "max", world),
        funcol.broadcast(x, 1, world),
        funcol.all_gather_tensor(x, 1, world),
        funcol.reduce_scatter_tensor(x, "avg", 0, world),
        funcol.all_to_all_single(x, None, None, world),
        funcol.permute_tensor(x.flatten(), [(each + 1) % size for each in range(size)], world),
        *funcol.all_reduce_coalesced([x, x[0]], "sum", world),
        *funcol.all_gather_into_tensor_coalesced([x, x[0]], world),
        *funcol.reduce_scatter_tensor_coalesced([x, x[0]], "sum", [0, 0], world),
        ops.all_gather_into_tensor_out(x, size, name, out=torch.empty(4 * size, 4)),
        ops.reduce_scatter_tensor_out(x, "sum", size, name, out=torch.empty(4 // size, 4)),
    ]
    return [ops.wait_tensor(each).clone() for each in found]


@case
def functional_messages(rank, folder):
    ops, name, peer = torch.ops._c10d_functional, dist.group.WORLD.group_name, rank ^ 1
    if not hasattr(ops, "batch_p2p_ops"):  # an older torch
        return []
    sent = ops.isend(x := rows(rank), peer, 0, name)
    received = ops.wait_tensor(ops.irecv(torch.empty(4, 4), peer, 0, name))
    ops.wait_tensor(sent)
    batch = ops.batch_p2p_ops(["isend", "irecv"], [peer, peer], [0, 0], [x, torch.empty(4, 4)], name)
    return received, [ops.wait_tensor(each) for each in batch]


@case
def functional_collective_of_a_gloo_group(rank, folder):
    ops, size, gloo = torch.ops._c10d_functional, dist.get_world_size(), dist.new_group(backend="gloo")
    dist.monitored_barrier(gloo)
    out = torch.empty(4 * size, 4)
    return ops.wait_tensor(ops.all_gather_into_tensor_out(rows(rank), size, gloo.group_name, out=out))


@case
def waiting_by_tensor(rank, folder):
    with funcol.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := rows(rank), async_op=True)
        return torch.ops._c10d_functional.wait_tensor(x).clone()


@case
def pending_results_as_arguments(rank, folder):
    def pending():
        return funcol.all_reduce(rows(rank), "sum", dist.group.WORLD)

    size = dist.get_world_size()
    dist.all_reduce(summed := pending())
    dist.all_reduce(vector := pending().view(-1), async_op=True).wait()
    dist.broadcast(copied := funcol.reduce_scatter_tensor(rows(rank), "sum", 0, dist.group.WORLD), 1)
    dist.all_gather(gathered := [pending() for _ in range(size)], pending()[rank].repeat(4, 1))
    dist.reduce_scatter_tensor(share := torch.empty(4 // size, 4), pending())
    dist.all_to_all_single(swapped := pending(), pending())
    received = pending()
    dist.recv(received, rank - 1) if rank % 2 else dist.send(received.T[0].contiguous().repeat(4), rank + 1)
    return [each + 0 for each in (summed, vector, copied, *gathered, share, swapped, received)]


@case
def differentiable_collectives(rank, folder):
    import torch.distributed.nn.functional as differentiable

    x, size = rows(rank).requires_grad_(), dist.get_world_size()
    outputs = [
        differentiable.all_reduce(x),
        differentiable.broadcast(x, 1),
        *differentiable.all_gather(x),
        *differentiable.all_to_all([torch.empty(4 // size, 4) for _ in range(size)], x.chunk(size)),
        funcol.all_gather_tensor_autograd(x, 0, dist.group.WORLD),
        funcol.all_to_all_single_autograd(x, None, None, dist.group.WORLD),
    ]
    sum(each.square().sum() for each in outputs).backward()
    return x.grad + 0


@case
def redistributing(rank, folder):
    line, layouts = mesh(), [Shard(0), Shard(1), Replicate()]
    sources = [distribute_tensor(rows(rank, 5), line, [layout]) for layout in layouts]
    sources.append(DTensor.from_local(rows(rank, 5), line, [Partial()]))
    return [each.redistribute(line, [layout]).to_local() + 0 for each in sources for layout in layouts]


@case
def training_tensor_parallel(rank, folder):
    return trained(tensor_parallel(), 0)


@case
def fully_sharded(rank, folder):
    model = mlp()
    for part in (model[0], model):
        fully_shard(part, mesh=mesh())
        part.set_allocate_memory_from_process_group_for_comm(True)
    return trained(model, rank), whole([nn.utils.clip_grad_norm_(model.parameters(), 0.1)])


@case
def two_dimensional_meshes(rank, folder):
    grid = mesh(dist.get_world_size() // 2, 2)
    both = fully_shard(tensor_parallel(grid["inner"]), mesh=grid["outer"])
    return trained(fully_shard(mlp(), mesh=grid), rank), trained(both, rank // 2)


@case
def sharded_tensors(rank, folder):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    places = [f"rank:{each}/cpu" for each in range(dist.get_world_size())]
    tensor = sharded_tensor.zeros(sharding_spec.ChunkShardingSpec(0, places), 8, 2)
    tensor.local_tensor().add_(rank)
    tensor.gather(0, out := torch.empty(8, 2) if rank == 0 else None)
    return out, tensor._get_preferred_device().type == "cpu"


@case
def checkpoints(rank, folder):
    model = fully_shard(mlp(), mesh=mesh())
    trained(model, rank)
    dcp.save(model.state_dict(), checkpoint_id=folder / "now")
    dcp.async_save(model.state_dict(), checkpoint_id=folder / "later").result()
    found = []
    for name in ("now", "later"):
        dcp.load(state := tensor_parallel().state_dict(), checkpoint_id=folder / name)
        found += whole(state.values())
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dict.set_model_state_dict(model, mlp().state_dict() if rank == 0 else {}, options=options)
    return found, state_dict.get_model_state_dict(model, options=options)


@case
def pipelines(rank, folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    found, size = [], dist.get_world_size()
    for kind in (ScheduleGPipe, Schedule1F1B):
        stage = PipelineStage(layers := mlp(), rank, size, torch.device("cpu"))
        schedule = kind(stage, 4, loss_fn=nn.functional.mse_loss)
        schedule.step(*[rows(0, 8)] * (rank == 0), target=rows(1, 8) if rank == size - 1 else None)
        found += [weight.grad for weight in layers.parameters()]
    return found


@case
def built_in_hooks(rank, folder):
    found = []
    kinds = dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS
    for kind, dtype, uneven in itertools.product(kinds, (torch.float32, torch.float16), (False, True)):
        model = DistributedDataParallel(mlp().to(dtype))
        model._register_builtin_comm_hook(kind)
        with model.join(enable=uneven):
            found.append([each.half() for each in trained(model, rank, 3 + rank * uneven)])
    return found


@case
def python_hooks(rank, folder):
    found = []
    for state, hook in [
        (None, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)),
        (powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook),
        (
            post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(2)[0], 1),
            post_localSGD_hook.post_localSGD_hook,
        ),
    ]:
        model = DistributedDataParallel(mlp())
        model.register_comm_hook(state, hook)
        found.append([each.half() for each in trained(model, rank)])
    return found


@case
def joining_with_a_sharded_optimizer(rank, folder):
    model = copy.deepcopy(DistributedDataParallel(mlp()))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, parameters_as_bucket_view=True)
    with Join([model, optimizer]):
        trained(model, rank, 2 + rank, optimizer)
    optimizer.consolidate_state_dict()
    return model.state_dict(), optimizer.state_dict()["state"] if rank == 0 else None


@case
def groups_and_objects(rank, folder):
    pair, _ = dist.new_subgroups(2)
    dist.monitored_barrier()
    dist.monitored_barrier(pair, datetime.timedelta(seconds=60), wait_all_ranks=True)
    dist.all_gather_object(everyone := [None, None], {"rows": rows(rank)}, pair)
    dist.broadcast_object_list(shared := [rank], group=pair, group_src=1)
    dist.barrier(pair, async_op=True).wait()
    return everyone, shared, dist.get_process_group_ranks(pair), dist.get_global_rank(pair, 1)


@case
def coalescing(rank, folder):
    with dist._coalescing_manager(async_ops=True) as manager:
        for each in (sums := [rows(rank), rows(rank, 2)]):
            dist.all_reduce(each)
    manager.wait()
    dist._broadcast_coalesced(dist.group.WORLD, copies := [rows(rank), rows(rank).long()], 64, 1)
    return sums, copies


@case
def profiling(rank, folder):
    model, size = DistributedDataParallel(mlp()), dist.get_world_size()
    trained(model, rank)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trained(model, rank, 2)
        dist.all_reduce(rows(rank), async_op=True).wait()
        dist.broadcast(rows(rank), 0)
        dist.all_gather([rows(0) for _ in range(size)], rows(rank))
        dist.all_to_all_single(rows(0), rows(rank))
        (dist.recv if rank % 2 else dist.send)(rows(rank), rank ^ 1)
        dist.barrier()
    names = [event.name for event in profile.events()]
    kinds = "all_reduce", "broadcast", "all_gather", "all_to_all", "send", "recv", "barrier"
    return {kind: names.count(f"{dist.get_backend()}:{kind}") for kind in kinds}


@case
def compiled_ddp(rank, folder):
    outside = DistributedDataParallel(nn.Sequential(mlp(), nn.BatchNorm1d(4)))
    inside = DistributedDataParallel(torch.compile(mlp(), backend="aot_eager"))
    return trained(outside, rank, call=torch.compile(outside, backend="aot_eager")), trained(inside, rank)


@case
def compiled_step_with_backward(rank, folder):
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="eager")
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(x, async_op=True).wait()
        dist.barrier()
        return x + 1

    return [step(rows(rank + each)) for each in range(3)], model.state_dict()


@case
def compiled_collectives_in_one_graph(rank, folder):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def program(x, group):
        y = x * (dist.get_rank(group) + 1)
        dist.all_reduce(y, group=group)
        dist.all_gather_into_tensor(everyone := x.new_empty(4 * group.size(), 4), x + y)
        return funcol.reduce_scatter_tensor(everyone, "sum", 0, group) / dist.get_world_size()

    return program(rows(rank), dist.new_group()) if torch.__version__ >= "2.13" else None


@case
def compiled_tensor_parallel(rank, folder):
    model = tensor_parallel()
    return trained(model, 0, call=torch.compile(model, backend="aot_eager", fullgraph=True))


def run_table(rank, size, folder):
    """Return the cases that failed or differ, with why."""
    warnings.simplefilter("ignore")
    results, failures = {}, {}
    for backend in ("gloo", "roundel"):
        timeout = datetime.timedelta(seconds=30)
        dist.init_process_group(backend, f"file://{folder}/{backend}.store", timeout, size, rank)
        for name, program in CASES.items():
            torch.compiler.reset()
            try:
                found = program(rank, folder / backend)
                assert_close(found, results.setdefault(name, found))
            except Exception:
                failures[name, backend] = traceback.format_exc()
        with contextlib.suppress(RuntimeError):  # a failed case may have ended the group
            dist.barrier()
        dist.destroy_process_group()
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
    return failures


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_what_works_on_gloo_gives_the_same_on_roundel(size, tmp_path):
    found = run_ranks(run_table, size, tmp_path, init=False, env=LOOPBACK, timeout=280, preload=PRELOAD)
    failures = {key: text for failures in found for key, text in failures.items()}
    assert not failures, "\n".join(f"{key}: {text}" for key, text in failures.items())

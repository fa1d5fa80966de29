"""Starts each library as its users do."""

import atexit
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Group:
    library: str
    rank: int
    size: int
    barrier: Callable[[], object]
    summing: Callable[[Any], Callable[[], object]]  # gives the call that sums a tensor or array in place
    version: str = ""
    context: Any = None  # what the library's collectives need, such as a strategy


def start_torch_distributed(backend: str) -> None:
    import torch.distributed as dist

    if not dist.is_initialized():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group(
            backend, f"file://{os.environ['TEAM_FOLDER']}/store", rank=rank, world_size=size
        )
        atexit.register(dist.destroy_process_group)


def roundel() -> Group:
    import roundel.torch as hvd

    hvd.init()
    return Group(
        "roundel", hvd.rank(), hvd.size(), hvd.barrier, lambda data: lambda: hvd.allreduce_(data, op=hvd.Sum)
    )


def roundel_alone() -> Group:
    """Without torch."""
    import roundel.numpy as hvd

    hvd.init()
    return Group("roundel", hvd.rank(), hvd.size(), hvd.barrier, lambda data: lambda: hvd.allreduce_(data))


def tensorflow_own() -> Group:
    """As with `jax_own`, Roundel gives only the barrier before a turn."""
    import tensorflow as tf

    group = roundel_alone()
    workers = [f"127.0.0.1:{_spare_port() + 100 * rank}" for rank in range(group.size)]
    task = {"type": "worker", "index": group.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return dataclasses.replace(group, context=tf.distribute.MultiWorkerMirroredStrategy())


def jax_own() -> Group:
    import jax

    group = roundel_alone()
    address = f"127.0.0.1:{_spare_port()}"
    jax.distributed.initialize(
        address,
        group.size,
        group.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    return dataclasses.replace(group, context=jax.sharding.Mesh(jax.devices(), ("ranks",)))


def _spare_port() -> int:
    return int(os.environ["MASTER_PORT"]) + 1000


def gloo() -> Group:
    import torch
    import torch.distributed as dist

    start_torch_distributed("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    version = f"that of torch {_release(torch)}"
    return Group("gloo", rank, size, dist.barrier, lambda data: lambda: dist.all_reduce(data), version)


def horovod() -> Group:
    import horovod.torch as hvd
    import torch

    import horovod

    def summing(data: Any) -> Callable[[], object]:
        name = f"{len(data)} values"  # with a name, Horovod's cache spares it the negotiation
        return lambda: hvd.allreduce_(data, op=hvd.Sum, name=name)

    hvd.init()
    version = f"{_release(horovod)}, on MPICH and torch {_release(torch)}"
    return Group("horovod", hvd.rank(), hvd.size(), hvd.barrier, summing, version)


def mpi() -> Group:
    import mpi4py
    from mpi4py import MPI

    def summing(data: Any) -> Callable[[], object]:
        typed = [data, MPI.FLOAT]  # which spares mpi4py from working the type out
        return lambda: world.Allreduce(MPI.IN_PLACE, typed)

    world = MPI.COMM_WORLD
    version = f"{'.'.join(map(str, MPI.get_vendor()[1]))}, through mpi4py {_release(mpi4py)}"
    return Group("mpi", world.rank, world.size, world.Barrier, summing, version)


def deepspeed() -> Group:
    """Its shared-memory operator, called as directly as it can be."""
    import deepspeed
    import torch
    import torch.distributed as dist
    from deepspeed.comm.torch import build_shm_op

    start_torch_distributed("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    build_shm_op().initialize(size, rank)
    reduce = torch.ops.deepspeed.inference_all_reduce_.default
    version = f"{_release(deepspeed)}, on torch {_release(torch)}"
    return Group("deepspeed", rank, size, dist.barrier, lambda data: lambda: reduce(data), version)


def nothing() -> Group:
    """Each process is a group of one."""
    return Group("nothing", 0, 1, lambda: None, lambda data: lambda: None)


def _release(module: Any) -> str:
    return ".".join(module.__version__.partition("+")[0].split(".")[:3])

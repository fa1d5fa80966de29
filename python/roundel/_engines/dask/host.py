"""A Dask worker as the host of some ranks.

Its threads share one process and may hold the only copy of other data, so no rank runs in it. It puts their
rows aside, starts an agent as ssh would, and carries messages between that and the driver.
"""

import contextlib
import dataclasses
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from distributed import get_worker, secede
from distributed.utils import sync

from roundel._comm.channel import Channel, Message
from roundel._comm.launch import network_id
from roundel._comm.launchers.own import DIAL_SECONDS
from roundel._data.handoff import hand_off
from roundel._data.memory import resolve_limit
from roundel._engines.local import agent
from roundel._engines.local.agent import PROGRAM
from roundel._engines.local.agent_handles import AgentProcess, python_command
from roundel._job.failure import Failure


class Whereabouts(NamedTuple):
    network: str
    ip: str
    threads: int
    gpu: str
    command: list[str]
    folder: str
    path: list[str]


def own_gpu() -> str:
    """Return the first that this worker is told to see, which dask-cuda makes its own."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip()


def whereabouts(dask_worker: Any) -> Whereabouts:
    return Whereabouts(
        network_id(),
        dask_worker.ip,
        dask_worker.state.nthreads,
        own_gpu(),
        python_command(sys.executable, PROGRAM),
        os.getcwd(),
        [os.path.abspath(entry) for entry in sys.path],
    )


@dataclasses.dataclass(frozen=True)
class Order:
    """It names its tables by key, or Dask would bring them all into memory at once."""

    first_rank: int
    tables_by_rank: Sequence[Sequence[Any]] = dataclasses.field(repr=False)
    memory_limit: int | str | None  # of each rank
    ranks_on_machine: int
    spill_folder: str | None
    relay: str
    secret: str = dataclasses.field(repr=False)


def host_ranks(order: Order) -> None:
    """The task that lasts as long as the job."""
    worker = get_worker()
    secede()  # two jobs that each held some of the threads would wait for each other
    with contextlib.ExitStack() as stack:
        driver = stack.enter_context(
            contextlib.closing(Channel.dial(order.relay, order.secret.encode(), DIAL_SECONDS))
        )
        driver.send(Message("agent", rank=order.first_rank))
        limit = resolve_limit(order.memory_limit) // (1 if order.memory_limit else order.ranks_on_machine)
        try:
            parts = [
                hand_off(_batches(worker, keys), 1, limit, order.spill_folder)
                for keys in order.tables_by_rank
            ]
        except Exception as error:
            driver.send(Failure.from_exception(order.first_rank, error).message())
            return
        child = AgentProcess(python_command(sys.executable, agent.__name__))
        stack.callback(child.end)
        if child.await_greeting():
            threading.Thread(target=_pass_orders, args=(driver, child.channel), daemon=True).start()
            while (message := child.channel.receive()) is not None:
                if message.kind == "ready":
                    message.blobs = [pickle.dumps([own[0] if own else None for own in parts])]
                driver.send(message)
        if complaint := child.complaint():
            driver.send(Message("complaint", text=complaint))


def _batches(worker: Any, keys: Sequence[Any]) -> Iterator[pa.RecordBatch]:
    async def fetch(key: Any) -> Any:  # only the event loop may touch what the worker spills
        return worker.data[key]

    for key in keys:
        yield from sync(worker.loop, fetch, key).to_batches()


def _pass_orders(driver: Channel, child: Channel) -> None:
    while (message := driver.receive()) is not None:
        child.send(message)
    child.close()  # at which the agent ends its ranks

"""A task's ranks on a Dask cluster, from the driver."""

import collections
import math
import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from distributed import Client, Future

from roundel._comm import settings
from roundel._comm.channel import Channel
from roundel._comm.launch import network_id
from roundel._engines.dask.host import Order, Whereabouts, host_ranks, whereabouts
from roundel._engines.local.agent_handles import AgentHandle
from roundel._engines.local.crew import TaskCrew
from roundel._engines.local.hosts import Host
from roundel._engines.local.processes import Placement
from roundel._job import resources
from roundel._job.assignment import assign
from roundel._job.environment import job_settings
from roundel._job.failure import Failure
from roundel._job.reused_process import project_path
from roundel._job.task import ShardOptions, Task

_CHECK_SECONDS = 1.0
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")  # a nanny sets each to 1


class DaskCrew(TaskCrew):
    """The ranks are spread evenly over Dask's workers, or over those with the most rows if there are more."""

    def __init__(
        self, task: Task, client: Client, size: int, tables: list[Any], sizes: list[int], repeatable: bool
    ) -> None:
        self._client, shard = client, task.shard or ShardOptions()
        self._limit = shard.memory_limit or os.environ.get("ROUNDEL_MEMORY_LIMIT") or None
        holders = client.who_has(tables) if tables else {}
        homes = [min(holders.get(table.key, ()), default=None) for table in tables]
        self._found: dict[str, Whereabouts] = client.run(whereabouts)
        hosting = {
            address: sum("host_ranks" in str(key) for key in keys)
            for address, keys in client.processing().items()
        }
        self._addresses = _place(self._found, homes, sizes, size, hosting)
        nodes = [address for host, address in self._addresses.items() for _ in host.ranks]
        self._tables = [
            [
                client.submit(_slice, tables[i], start, stop, workers=[node], pure=False)
                for i, start, stop in own
            ]
            for node, own in zip(
                nodes, assign(sizes, None if repeatable else homes, nodes, shard.balance), strict=True
            )
        ]
        self._hosting: dict[Host, Future[None]] = {}
        super().__init__(task, Placement(list(self._addresses)))

    def wait(self) -> None:
        supervisor, relay = self.supervisor, self.supervisor.relay
        self._watch(lambda: all(table.done() for own in self._tables for table in own))
        for host, address in self._addresses.items():
            keys = [[table.key for table in self._tables[rank]] for rank in host.ranks]
            beside = sum(len(each.ranks) for each in self._addresses if each.name == host.name)
            folder = os.environ.get("ROUNDEL_SPILL_DIR")
            order = Order(host.ranks[0], keys, self._limit, beside, folder, relay.address, relay.secret)
            self._hosting[host] = self._client.submit(host_ranks, order, workers=[address], pure=False)
        self._watch(lambda: len(supervisor.agents) == len(self._addresses), settings.start_timeout())
        super().wait()

    def stop(self, cause: BaseException | None) -> None:
        try:
            super().stop(cause)
        finally:
            self._tables.clear()
            self._hosting.clear()

    def _reach(self, host: Host) -> Channel:
        return self.supervisor.agents[host.ranks[0]]

    def _await_hosts(self, test: Callable[[AgentHandle], bool]) -> None:
        """A host answers once it has put its rows aside, which may take any time."""
        self._watch(self._all(test))

    def _start(self) -> None:
        self._tables.clear()
        super()._start()

    def _process_on(self, host: Host) -> tuple[list[str], str, dict[str, str]]:
        own = self._found[self._addresses[host]]
        env = dict.fromkeys(_THREAD_COUNTS, str(max(own.threads // len(host.ranks), 1)))
        sharers = [
            each for each in self._found.values() if (each.network, each.gpu) == (own.network, own.gpu)
        ]
        if own.gpu and len(sharers) == len(host.ranks) == 1:
            env[resources.ASSIGNED] = own.gpu
        return own.command, own.folder, env | job_settings()

    def _share_of(self, rank: int) -> tuple[object, list[str], bool]:
        handle = next(each for each in self._agents if rank in each.host.ranks)
        assert handle.answer is not None
        part = pickle.loads(handle.answer.blobs[0])[rank - handle.host.ranks[0]]
        return part, [*self._found[self._addresses[handle.host]].path, *project_path()], False

    def _watch(self, finished: Callable[[], bool], timeout: float = math.inf) -> None:
        """Dask keeps a task waiting for ever once the worker that it is bound to has gone."""
        began = time.monotonic()
        while True:
            self.supervisor.wait(finished, _CHECK_SECONDS)
            for host, hosting in self._hosting.items():
                if hosting.status == "error":
                    text = f"could not be started on Dask's worker {self._addresses[host]}"
                    raise Failure(host.ranks[0], f"{text}: {hosting.exception()!r}").error()
            for table in (table for own in self._tables for table in own):
                if table.status in ("error", "cancelled"):
                    table.result()
            if finished():
                return
            alive = self._client.nthreads()
            for host, address in self._addresses.items():
                if address not in alive:
                    raise Failure(host.ranks[0], f"was lost with Dask's worker {address}").error()
            if time.monotonic() - began > timeout:
                raise TimeoutError(f"other tasks held Dask's threads for {timeout:g} s (the start timeout)")


def _place(
    found: dict[str, Whereabouts],
    homes: Sequence[str | None],
    sizes: Sequence[int],
    size: int,
    hosting: dict[str, int],
) -> dict[Host, str]:
    """Return each host with its worker's address. A machine's ranks are consecutive, and this one's first."""
    held, here = collections.Counter[str | None](), network_id()
    for home, rows in zip(homes, sizes, strict=True):
        held[home] += rows
    chosen = sorted(found, key=lambda address: (-held[address], hosting.get(address, 0)))[:size]
    chosen.sort(key=lambda address: (found[address].network != here, found[address].network))
    bounds = [i * size // len(chosen) for i in range(len(chosen) + 1)]
    return {
        Host(
            "localhost" if found[address].network == here else found[address].ip, range(*bounds[i : i + 2])
        ): address
        for i, address in enumerate(chosen)
    }


def _slice(table: pa.Table, start: int, stop: int) -> pa.Table:
    return table.slice(start, stop - start)

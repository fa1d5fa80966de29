"""Timing contenders against each other on two ranks, in turns, so that all meet the same noise."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import roundel
import roundel.torch as hvd

RANKS = 2


def on_ranks(fn: Callable[..., Any], *args: Any) -> Any:
    """Return rank 0's result of `fn`, with one thread for each rank and both Roundel and Gloo started."""
    with tempfile.TemporaryDirectory() as folder:
        return roundel.run(_as_rank, (folder, fn, args), num_proc=RANKS)[0]


def _as_rank(folder: str, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    torch.set_num_threads(1)
    hvd.init()
    with _gloo(folder):
        return fn(*args)


@contextlib.contextmanager
def _gloo(folder: str) -> Iterator[None]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=hvd.rank(), world_size=hvd.size())
    yield
    dist.destroy_process_group()


def race(contenders: Mapping[str, Callable[[], object]], turns: int, turn_seconds: float) -> dict[str, float]:
    """Return each contender's microseconds per call: the median over its turns of the slower rank's mean."""

    def turn(work: Callable[[], object], calls: int) -> float:
        hvd.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return max(hvd.allgather_object((time.perf_counter() - start) / calls))

    def calls_in_a_turn(work: Callable[[], object]) -> int:
        turn(work, 3)  # warms up
        return max(3, round(turn_seconds / turn(work, max(3, round(turn_seconds / 10 / turn(work, 3))))))

    calls = {name: calls_in_a_turn(work) for name, work in contenders.items()}
    rounds = [{name: turn(work, calls[name]) for name, work in contenders.items()} for _ in range(turns)]
    return {name: 1e6 * statistics.median(each[name] for each in rounds) for name in contenders}


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")


def micros(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"

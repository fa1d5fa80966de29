"""What every job has: pieces of work by name, and a way to time them."""

import itertools
import time
from collections.abc import Callable

from ranks.libraries import Group


class TimedJob:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.version = group.version
        self.works: dict[str, Callable[[], object]] = {}
        self.device = "cpu"
        self._finish: Callable[[], object] = lambda: None

    def use(self, device: str) -> None:
        """Ranks share the GPUs if there are too few."""
        self.device = device
        if device == "cuda":
            import torch

            torch.cuda.set_device(self.group.rank % torch.cuda.device_count())
            self._finish = torch.cuda.synchronize

    def time(self, name: str, calls: int) -> float:
        work = self.works[name]
        for _ in range(calls // 10):  # the caches hold the last contender's data
            work()
        self._finish()
        self.group.barrier()
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            work()
        self._finish()
        return time.perf_counter() - start

"""An optimizer that writes down when each worker takes a step, and can kill one."""

import itertools
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from harness.memory import status_bytes
from ranks.workloads import RATE, adam


class Diary:
    def __init__(self, folder: str, kills_at: int | None = None) -> None:
        """Worker 1 dies at this one of its steps, once in all."""
        self._folder, self._kills_at, self._steps = Path(folder), kills_at, 0

    def optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        optimizer = adam(model.parameters(), RATE)
        optimizer.register_step_post_hook(self._note)
        return optimizer

    def longest_pause(self) -> float:
        if not (self._folder / "killed").exists():
            raise RuntimeError("no worker was killed")
        return max(later - earlier for earlier, later in itertools.pairwise(sorted(self._column(0))))

    def first_step(self) -> float:
        """By `time.monotonic`."""
        return min(self._column(0))

    def peak_bytes(self) -> float:
        return max(self._column(1))

    def _column(self, number: int) -> Iterable[float]:
        return (float(line.split()[number]) for line in (self._folder / "steps").read_text().splitlines())

    def _note(self, *_: Any) -> None:
        self._steps += 1
        with (self._folder / "steps").open("a") as file:
            file.write(f"{time.monotonic()} {status_bytes('VmHWM')}\n")
        killed = self._folder / "killed"
        if self._steps == self._kills_at and os.environ["RANK"] == "1" and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)

"""What the ranks do. Every result is checked, up to the fault."""

import contextlib
import dataclasses
import itertools
import os
import random
import subprocess
import threading

import numpy as np

import roundel
import roundel.numpy as hvd
from roundel._comm import state
from roundel._engines.local import api, engine
from roundel._job.task import Task

ROWS = 20_000  # for each rank
COUNTS = (1, 7, 1000, 9000, 300_000)  # from a part of one message to many times a link's buffer


def checked_collective(draw, counts=COUNTS):
    """Make a random collective, the same on all ranks whose `draw` is in the same state, and check it."""
    rank, size = hvd.rank(), hvd.size()
    kind, count, base = draw.randrange(8), draw.choice(counts), draw.randrange(1000)
    mine = np.full(count, base + rank, np.float32)
    everyone = base + np.arange(size)
    if kind == 0:
        found, expected = hvd.allreduce(mine, op=hvd.Sum), everyone.sum()
    elif kind == 1:
        found, expected = hvd.allgather(mine), everyone.repeat(count)
    elif kind == 2:
        found, expected = hvd.broadcast(mine, base % size), base + base % size
    elif kind == 3:
        found, expected = hvd.alltoall(mine.repeat(size)), everyone.repeat(count)
    elif kind == 4:
        found, expected = hvd.reducescatter(mine.repeat(size), op=hvd.Sum), everyone.sum()
    elif kind == 5:
        found, expected = np.array(hvd.allgather_object(base + rank)), everyone
    elif kind == 6:
        found, expected = hvd.grouped_allreduce([mine, mine + 1], op=hvd.Min)[1], base + 1
    else:  # the ranks' orders differ, so they have to negotiate
        order = (0, 1) if rank % 2 else (1, 0)
        handles = {i: hvd.allreduce_async(mine * i, name=f"{base}.{i}", op=hvd.Sum) for i in order}
        found, expected = hvd.synchronize(handles[1]) - hvd.synchronize(handles[0]), everyone.sum()
    assert found.size >= min(count, size) and (found == expected).all(), f"a wrong result in kind {kind}"


def open_files():
    found = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/self/fd/{fd}"))
    return found


def balance_and_reduce(trap):
    """Balance rows that spill, then make collectives for ever."""
    scenario = trap.scenario
    rank = int(os.environ["RANK" if scenario.job == "bare" else "HOROVOD_RANK"])
    if scenario.job != "bare":
        subprocess.Popen(["sleep", "600"])  # a driver must end its workers' children too
    trap.arm(rank)
    try:
        hvd.init()
        assert {state.transport(peer) for peer in range(scenario.size)} == {"self", scenario.transport}
        if scenario.phase == "balancing":
            import pyarrow as pa

            ids = np.arange(ROWS * scenario.size * (rank == 0))
            shard = roundel.Shard(pa.table({"id": ids, "copy": ids}), memory_limit="64KB")
            assert shard.num_rows == ROWS
        draw = random.Random(scenario.seed)
        for step in itertools.count():
            if step == 10 and scenario.phase == "collective" and rank == trap.trigger:
                threading.Timer(trap.draw().uniform(0, 0.05), trap.fire).start()
            checked_collective(draw)
    except AssertionError as error:
        (trap.folder / "wrong").write_text(repr(error))  # a driver might report only the fault
        raise


@dataclasses.dataclass(frozen=True)
class TrappedTask(Task):
    """A fit's workers form their group before they unpickle anything of the user's, so this arms the trap."""

    trap: object = None

    def __setstate__(self, values):
        vars(self).update(values)
        self.trap.arm(int(os.environ["HOROVOD_RANK"]))


def arm_before_init(trap):
    """In a driver's process: make every local job a TrappedTask."""
    crew = engine.TaskCrew

    def trapped(task, *args, **kwargs):
        return crew(TrappedTask(task.call, task.shard, trap), *args, **kwargs)

    api.TaskCrew = engine.TaskCrew = trapped


class TrappedLoss:
    """A fit's loss. A worker that unpickles it arms the trap."""

    def __init__(self, trap, steps_in_an_epoch):
        self.trap, self.steps_in_an_epoch = trap, steps_in_an_epoch

    def __setstate__(self, fields):
        vars(self).update(fields)
        trap = self.trap
        if trap is None or "HOROVOD_RANK" not in os.environ:
            return
        trap.arm(rank := int(os.environ["HOROVOD_RANK"]))
        if trap.scenario.phase == "collective" and rank == trap.trigger:
            step = self.steps_in_an_epoch * 2 + trap.draw().randrange(self.steps_in_an_epoch)
            self.compute = trap.firing_before(self.compute, step)

    def __call__(self, outputs, labels):
        return self.compute(outputs, labels)

    def compute(self, outputs, labels):
        return ((outputs.flatten() - labels.flatten()) ** 2).mean()


def fit_wide_model(size, folder, to_frame=lambda rows: rows):
    """On a driver: check a fit against one process. Its gradients outweigh all else that the hosts send."""
    from torch import nn

    from support.estimators import RATE, Witness, make_rows

    witness, rows = Witness(folder), make_rows(163)
    layers = [nn.Linear(3, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)]
    witness.model.layers = nn.Sequential(*layers)
    fitted = roundel.TorchEstimator(**witness.settings(num_proc=size, scale_lr=False)).fit(to_frame(rows))
    witness.assert_equals_one_process(fitted, rows, RATE)

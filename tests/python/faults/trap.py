"""What springs a fault from inside a job, at the chosen moment."""

import contextlib
import dataclasses
import errno
import itertools
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from faults.scenario import Scenario
from roundel._comm import state

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "interrupt": signal.SIGINT}


@dataclasses.dataclass
class Trap:
    """Processes leave their ids in `folder`, and the one that fires leaves the time there."""

    scenario: Scenario
    folder: Path
    cut_command: list[str]

    @property
    def small_disk(self):
        return self.folder / "disk"

    @property
    def trigger(self):
        """The rank that fires. If that is not the victim, the victim may be anywhere in its work."""
        scenario = self.scenario
        if scenario.phase == "checkpoint":
            return 0
        if scenario.phase == "rendezvous" or scenario.fault == "fill-disk":
            return scenario.victim
        return self.draw().randrange(scenario.size)

    def draw(self):
        return random.Random(self.scenario.seed)

    def announce(self, name):
        (self.folder / f"{name}.pid").write_text(str(os.getpid()))

    def pid(self, name):
        return int((self.folder / f"{name}.pid").read_text())

    def fired_at(self):
        with contextlib.suppress(FileNotFoundError):
            return float((self.folder / "fired").read_text())

    def arm(self, rank):
        """Call this on every rank before its work. The job itself fires in the collective phase."""
        self.announce(rank)
        if rank != self.trigger or self.fired_at():
            return
        phase, fault = self.scenario.phase, self.scenario.fault
        if phase == "rendezvous":
            self._arm_rendezvous()
        elif (phase, fault) == ("balancing", "fill-disk"):
            os.environ["ROUNDEL_SPILL_DIR"] = str(self.small_disk)
            self.fire()
        elif phase == "balancing":
            from roundel._data import balance

            balance.alltoall = self.firing_before(
                balance.alltoall, 0 if self.scenario.job == "fit" else self.draw().randrange(5)
            )
        elif phase == "checkpoint":
            # Once the second is written but not yet in place. A disk fills just after the first.
            os.fsync = self.firing_before(os.fsync, 0 if fault == "fill-disk" else 1)

    def firing_before(self, function, call):
        calls = itertools.count()

        def wrapped(*args, **kwargs):
            if next(calls) == call:
                self.fire()
            return function(*args, **kwargs)

        return wrapped

    def fire(self):
        if self.fired_at():  # in an earlier attempt
            return
        (self.folder / "fired").write_text(repr(time.monotonic()))
        action, _, target = self.scenario.fault.partition("-")
        if action == "cut":
            subprocess.run(self.cut_command, check=True)
        elif action == "fill":
            self._fill_disk()
        else:
            pid = self.pid(target or self.scenario.victim)
            (self.folder / "struck.pid").write_text(str(pid))  # a later attempt takes over the victim's file
            os.kill(pid, _SIGNALS[action])

    def _fill_disk(self):
        with open(self.small_disk / "filler", "wb", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(1 << 16))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def _arm_rendezvous(self):
        """Fire between learning rank 0's address and connecting to it, when no heartbeat has been sent."""
        form_group = state.form_group

        def form_group_and_fire(launch):
            def share_address(address):
                shared = launch.share_address(address)
                time.sleep(0.2)  # for the other ranks to be told too
                self.fire()
                return shared

            return form_group(dataclasses.replace(launch, share_address=share_address))

        state.form_group = form_group_and_fire

"""Three test hosts. Drivers run on the first, and reach the others by ssh."""

import contextlib
import dataclasses
import os
import signal

import psutil

from roundel._engines.local import api, engine
from roundel._engines.local.hosts import Ssh, place_ranks
from support.hosts import Host, bridged_hosts
from support.sshd import Sshd, running_on
from support.watching import wait_until


@dataclasses.dataclass(frozen=True)
class Cluster:
    hosts: list[Host]
    sshd: Sshd

    def spread_jobs(self, numbers):
        """In a driver's process: put rank r of every job on host `numbers[r]`, as no estimator offers to."""
        os.environ |= {"PATH": self.sshd.path, "ROUNDEL_FORK": "0"}
        hosts = place_ranks(len(numbers), ",".join(self.hosts[number].address for number in numbers))
        ssh = Ssh(self.sshd.port, self.sshd.folder / "user key")
        crew = engine.TaskCrew

        def crew_on_hosts(task, placement, *args, **kwargs):
            return crew(task, dataclasses.replace(placement, hosts=hosts, ssh=ssh), *args, **kwargs)

        api.TaskCrew = engine.TaskCrew = crew_on_hosts

    def processes(self):
        """Return all but sshd's own, whose sessions outlast a cut by as long as TCP takes to notice."""
        found = set()
        for pid in set().union(*(host.processes() for host in self.hosts)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if not (process := psutil.Process(pid)).name().startswith("sshd"):
                    found.add(process)
        return found

    def listeners(self):
        return [host.listeners() for host in self.hosts]

    @contextlib.contextmanager
    def left_clean(self):
        """Check that what runs meanwhile leaves no process, port or shared memory, even across a cut."""
        processes, listeners = self.processes(), self.listeners()
        try:
            yield
            with contextlib.suppress(AssertionError):
                wait_until(lambda: self.processes() <= processes, timeout=40)
            left = [process.cmdline() for process in self.processes() - processes]
            assert not left, f"processes are left: {left}"
            wait_until(lambda: self.listeners() == listeners, timeout=10)
            assert not [name for name in os.listdir("/dev/shm") if "roundel" in name]
        finally:
            for process in self.processes() - processes:  # only our own jobs run on these hosts
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
            for host in self.hosts:
                host.reconnect()
                host.ip("neighbour flush dev eth0")  # or it would remember that the others are unreachable


@contextlib.contextmanager
def running_cluster(folder):
    with bridged_hosts(3) as hosts, running_on(hosts[1:], folder) as sshd:
        yield Cluster(hosts, sshd)

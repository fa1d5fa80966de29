"""Test hosts: network namespaces joined by a bridge, which has a namespace of its own.

Each lives as long as a process that waits on a pipe from this one, so none outlasts the tests. Without root,
they share a user namespace.
"""

import contextlib
import dataclasses
import json
import os
import subprocess

import pytest


@dataclasses.dataclass(frozen=True)
class Host:
    pid: int
    address: str = ""

    def command(self, *words):
        """Return the command line that runs `words` on this host."""
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        return ["nsenter", "--target", str(self.pid), *user, "--net", *map(str, words)]

    def ip(self, *lines):
        subprocess.run(self.command("ip", "-batch", "-"), input="\n".join(lines), text=True, check=True)

    def bytes_sent(self):
        (link,) = json.loads(
            subprocess.check_output(self.command("ip", "-json", "-stats", "link", "show", "eth0"))
        )
        return link["stats64"]["tx"]["bytes"]


def _hold_namespace(stack, command):
    holder = subprocess.Popen(
        [*command, "sh", "-c", "echo ready && exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    stack.callback(holder.wait)
    stack.callback(holder.kill)
    stack.callback(holder.stdin.close)
    with holder.stdout:
        assert holder.stdout.readline() == b"ready\n", "network namespaces need root, or user namespaces"
    return holder.pid


@contextlib.contextmanager
def bridged_hosts(count):
    with contextlib.ExitStack() as stack:
        user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
        switch = Host(_hold_namespace(stack, ["unshare", *user, "--net"]))
        switch.ip("link add bridge0 type bridge", "link set bridge0 up")
        made = []
        for number in range(1, count + 1):
            host = Host(_hold_namespace(stack, switch.command("unshare", "--net")), f"10.77.0.{number}")
            switch.ip(
                f"link add port{number} type veth peer name eth0 netns {host.pid}",
                f"link set port{number} master bridge0 up",
            )
            host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
            made.append(host)
        yield made


@pytest.fixture(scope="session")
def hosts():
    with bridged_hosts(3) as made:
        yield made

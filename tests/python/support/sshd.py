"""A real sshd, with keys and settings of its own."""

import contextlib
import dataclasses
import os
import pwd
import shutil
import subprocess
from pathlib import Path

from support.watching import wait_until


@dataclasses.dataclass(frozen=True)
class Sshd:
    port: int
    folder: Path  # holds the accepted "user key", an "other_key", and the `ssh` to use

    @property
    def flags(self):
        return ["-p", self.port, "-i", self.folder / "user key"]

    @property
    def path(self):
        """A PATH whose ssh keeps away from the user's own files."""
        return f"{self.folder}:{os.environ['PATH']}"


@contextlib.contextmanager
def running_sshd(folder, address, port, prefix=(), beside=None):
    """`prefix` goes before the server's command, to start it on a test host.

    With `beside`, another server, it accepts that one's user key.
    """
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "these tests need sshd (Debian's openssh-server)"
    for key in ("host_key", "user key", "other_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "sshd_config").write_text(f"""
        ListenAddress {address}:{port}
        HostKey {folder}/host_key
        PidFile {folder}/pid
        AuthorizedKeysFile "{beside.folder if beside else folder}/user key.pub"
        StrictModes no
        PasswordAuthentication no
        KbdInteractiveAuthentication no
        ForceCommand printf 'Welcome, says a login script'; eval "$SSH_ORIGINAL_COMMAND"
    """)
    with ((beside.folder if beside else folder) / "known_hosts").open("a") as known:
        known.write(f"[{address}]:{port} {(folder / 'host_key.pub').read_text()}")
    # ssh finds its files by the password database, so setting HOME would not do.
    (folder / "ssh_config").write_text(f"""
        User {pwd.getpwuid(os.getuid()).pw_name}
        UserKnownHostsFile {folder}/known_hosts
        IdentitiesOnly yes
    """)
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
    (folder / "ssh").chmod(0o700)
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # normally made by the service's start-up script
    command = [*prefix, program, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
    with subprocess.Popen(command) as server:
        try:
            wait_until(lambda: (folder / "pid").exists() or server.poll() is not None)
            assert server.poll() is None, (folder / "log").read_text()
            yield Sshd(port, folder)
        finally:
            server.terminate()


@contextlib.contextmanager
def running_on(hosts, folder):
    """Start a server on each of these test hosts, and yield what reaches them all."""
    # In a user namespace sshd would take itself for the real root, and fail to act as one.
    as_myself = ["unshare", f"--map-user={os.getuid()}", f"--map-group={os.getgid()}"] if os.getuid() else []
    with contextlib.ExitStack() as stack:
        first = None
        for host in hosts:
            (own := folder / host.port).mkdir()
            server = stack.enter_context(
                running_sshd(own, host.address, 2222, host.command(*as_myself), first)
            )
            first = first or server
        yield first

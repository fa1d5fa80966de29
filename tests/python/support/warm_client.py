"""Stands in for a program that `warm_server` runs: it lives as long, takes its signals and ends as it does.

python -I -S warm_client.py FOLDER ARGUMENTS_OF_PYTHON...
"""

import marshal
import os
import signal
import socket
import sys

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGCONT)

fds = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
request = marshal.dumps((os.getpid(), fds, dict(os.environ), os.getcwd(), sys.argv[2:]))
server = socket.socket(socket.AF_UNIX)
server.connect(os.path.join(sys.argv[1], "socket"))
socket.send_fds(server, [len(request).to_bytes(4, "little")], fds)
server.sendall(request)
for fd in fds:  # so that a pipe ends when the program closes it
    os.close(fd)
for number in FORWARDED:
    signal.signal(number, lambda number, _: server.send(bytes([number])))

reply = server.recv(16)
status = int(reply) if reply else -signal.SIGKILL
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
os._exit(status)

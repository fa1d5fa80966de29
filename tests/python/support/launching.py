"""Running `roundel run` as a user does, and a program for it to run."""

import concurrent.futures
import json
import os
import re
import socket
import subprocess
import sys
import textwrap

ROUNDEL = [sys.executable, "-m", "roundel"]

# Prints its rank, the size, and a sum to which each rank adds its first argument. It does so twice, since a
# program may call init() again. One write a line, as mpirun does not keep lines whole.
SUM_PROGRAM = """
import os, sys
from roundel._comm import objects, state
for _ in range(2):
    state.init()
    total = sum(objects.allgather_object(int(sys.argv[1])))
    line = f"{state.rank()}/{state.size()} {total}\\n"
    state.shutdown()
os.write(1, line.encode())
"""


def python(program, *args):
    return [sys.executable, "-c", textwrap.dedent(program), *args]


def roundel_run(*args, **options):
    command = [*ROUNDEL, "run", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def free_port(address="127.0.0.1"):
    with socket.create_server((address, 0)) as probe:
        return probe.getsockname()[1]


def outputs(*jobs):
    """Run (command, variables) pairs together, and return the sorted lines of each."""

    def run(job):
        output = subprocess.check_output(job[0], env=os.environ | job[1], text=True, timeout=120)
        return sorted(output.splitlines())

    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def printed(done):
    """Return the JSON that each rank printed, by rank."""
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"^\[(\d+)]<stdout>:(.*)$", done.stdout, re.MULTILINE)
    return [json.loads(text) for _, text in sorted(lines, key=lambda line: int(line[0]))]


AWKWARD_ARGUMENTS = [
    "two words",
    "'single'",
    '"double"',
    "$HOME `id` $(id)",
    "",
    "a\nb",
    "*;\\",
    "-np",
    "--",
    "é",
]
SHOW_ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"
SHOW_ENVIRONMENT = "import json, os; print(json.dumps({**os.environ, 'cwd': os.getcwd()}))"

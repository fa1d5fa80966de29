"""Python processes that start at once: each is forked from a server that has already imported a framework.

`python()` is a program to use in the place of `sys.executable`, and `use` gives it to the local engine. The
process that is started is a small client, which passes on its files, variables, namespaces and signals, and
ends as the fork does. In the fork, `sys.executable` is that program too.

Use `sys.executable` itself to test what happens on import or at exit, and who is whose child.
"""

import atexit
import contextlib
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

TORCH = ("roundel._frameworks.torch.estimator", "roundel._engines.local.program", "torch._dynamo", "pandas")
LIGHTNING = (*TORCH, "lightning", "torch.utils.tensorboard", "roundel._frameworks.lightning.estimator")
TRANSFORMERS = (
    *TORCH,
    *(
        f"transformers.{name}"
        for name in ("trainer", "models.bert.modeling_bert", "models.gpt2.modeling_gpt2")
    ),
)
KERAS = ("roundel._frameworks.keras.estimator",)
SPARK = (
    *TORCH,
    "pyspark.worker",
    "pyspark.ml",
    "pyspark.sql.pandas.serializers",
    "roundel._engines.spark.barrier_task",
)
RAY = (*TORCH, "ray.data", "roundel.ray")

_HERE = Path(__file__).parent
_running = contextlib.ExitStack()
atexit.register(_running.close)


def python(modules=TORCH, absent=""):
    """Return the path of a Python that has imported `modules`, and cannot import `absent`."""
    if not absent and os.environ.get("KERAS_BACKEND", "torch") != "torch":  # such a run has no torch
        modules, absent = (*KERAS, *(each for each in modules if "torch" not in each)), "torch"
    return _start(tuple(modules), absent)


def use(monkeypatch, modules=TORCH, absent=""):
    """Give this test's local jobs workers that have imported `modules`, and cannot import `absent`."""
    from roundel._engines.local.agent_handles import python_command

    def command(_, module):
        return python_command(python(modules, absent), module)

    monkeypatch.setenv(
        "ROUNDEL_FORK", "0"
    )  # Roundel's own server would be replaced for each test's variables
    monkeypatch.setattr("roundel._engines.local.crew.python_command", command)


def run_example(path, folder, modules=TORCH):
    """Return what a program prints. It and its workers have imported `modules`."""
    env = os.environ | {"PYSPARK_PYTHON": python(modules)}
    return subprocess.check_output([python(modules), path], cwd=folder, env=env, text=True)


def hide(module, folder):
    """Make `module` as good as absent for a process that looks in `folder` first."""
    with open(os.path.join(folder, f"{module}.py"), "w") as file:
        file.write(f"raise ModuleNotFoundError('No module named {module}', name='{module}')")


@functools.cache
def _start(modules, absent):
    folder = Path(_running.enter_context(tempfile.TemporaryDirectory()))
    (folder / "absent").mkdir()
    if absent != "torch":
        hide("tensorflow", folder / "absent")  # or TensorBoard and Keras would take seconds to import it
    if absent:
        hide(absent, folder / "absent")
    client = shlex.join([sys.executable, "-I", "-S", str(_HERE / "warm_client.py"), str(folder)])
    (program := folder / "python").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    program.chmod(0o700)

    # The other servers are forks of torch's, so that it is imported once.
    parent = sys.executable if absent == "torch" or (modules, absent) == (TORCH, "") else python()
    server = subprocess.Popen(
        [parent, "-P", _HERE / "warm_server.py", folder, *modules],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    _running.callback(server.wait)
    _running.callback(server.terminate)
    assert b"ready\n" in server.stdout, f"{modules} could not be imported"
    return str(program)

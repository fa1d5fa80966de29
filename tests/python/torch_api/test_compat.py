"""The `horovod` package of roundel-horovod."""

import importlib
import os
import subprocess
import sys

import horovod.torch as hvd
import pytest

import horovod
import roundel

PATHS = """
common.elastic common.exceptions common.process_sets runner torch torch.compression torch.elastic
torch.elastic.sampler torch.elastic.state torch.functions torch.mpi_ops torch.optimizer torch.sync_batch_norm
runner.elastic.discovery
"""


@pytest.mark.parametrize("path", PATHS.split())
def test_a_horovod_module_is_the_roundel_module(path):
    module = importlib.import_module(f"horovod.{path}")
    assert module is importlib.import_module(f"roundel.{path}")
    assert module.__name__ == module.__spec__.name == f"roundel.{path}"
    assert all(hasattr(module, name) for name in module.__all__)


def test_the_top_level_names():
    from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt

    assert horovod.run is roundel.run
    assert horovod.__version__ == "0.28.1"
    assert hvd.HorovodInternalError is HorovodInternalError is roundel.HorovodInternalError
    assert issubclass(HorovodInternalError, RuntimeError)
    assert HostsUpdatedInterrupt(True).skip_sync
    assert callable(hvd.mpi_ops.is_homogeneous)
    with pytest.raises(ModuleNotFoundError, match=r"horovod\.mxnet"):
        importlib.import_module("horovod.mxnet")


@pytest.mark.parametrize("horovods_files_won", [False, True])
def test_beside_real_horovod_the_import_says_what_to_do(tmp_path, horovods_files_won):
    (tmp_path / "horovod-0.28.1.dist-info").mkdir()
    if horovods_files_won:
        (tmp_path / "horovod").mkdir()
        (tmp_path / "horovod" / "__init__.py").touch()
    program = (
        "import importlib.util, roundel; print(bool(importlib.util.find_spec('horovod'))); import horovod"
    )
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "True\n"
    assert "and roundel-horovod are both installed" in ran.stderr
    assert "pip uninstall horovod roundel-horovod" in ran.stderr


def test_the_helpers_that_horovods_tests_import(monkeypatch):
    from horovod.common.util import env
    from horovod.runner.util.threads import in_thread

    monkeypatch.setenv("KEPT", "before")
    seen = []
    with env(KEPT="during", ADDED="1", IGNORED=None):
        in_thread(lambda *names: seen.extend(map(os.environ.get, names)), ("KEPT", "ADDED", "IGNORED")).join()
    assert seen == ["during", "1", None]
    assert (os.environ["KEPT"], "ADDED" in os.environ) == ("before", False)
    assert in_thread(lambda: 1 / 0, silent=True).daemon

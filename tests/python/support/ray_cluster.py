"""Real Ray clusters for tests.

Loading this plugin confines the whole test process to loopback, since Ray's driver runs in it. Where that is
not possible, importing Ray fails and the other tests go on.

A process can be the driver of one cluster, so the fixtures share one and replace it only when a test needs
another kind. Tests that take `own_ray` run last, which makes that happen seldom.
"""

import functools
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest

from support import forked_workers, loopback

CPUS = 3
GPUS = 2  # only Ray's bookkeeping: no test uses a device

_TESTS = Path(__file__).parents[1]
_STORE_BYTES = 300 << 20
_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(_TESTS), str(_TESTS.parents[1])]),  # workers import the tests' modules
    "RAY_memory_monitor_refresh_ms": "0",  # a full machine is no reason to kill a test's worker
    "RAY_worker_niceness": "0",  # nor a busy one to starve it
}

os.environ["RAY_DATA_DISABLE_PROGRESS_BARS"] = "1"


class _NoRay:
    """An import hook."""

    def __init__(self, cause):
        self._cause = cause

    def find_spec(self, name, path=None, target=None):
        if name == "ray":
            raise RuntimeError(f"the tests use Ray only where there is nothing but loopback: {self._cause}")


try:
    loopback.confine()
except (OSError, RuntimeError) as error:
    if "ray" in sys.modules:
        raise
    sys.meta_path.insert(0, _NoRay(error))


@functools.cache
def _python_of_nodes():
    """Workers start warm. A node's own processes do not, since they must be its children."""
    if sys.prefix.endswith("-oldest"):  # that Ray reads a worker's variables when it is imported
        return sys.executable
    warm = forked_workers.python(forked_workers.RAY)
    (program := Path(warm).with_name("node")).write_text(
        f"""#!/bin/sh
        case $1 in */default_worker.py) exec {shlex.quote(warm)} "$@" ;; esac
        exec {shlex.quote(sys.executable)} "$@"
        """
    )
    program.chmod(0o700)
    return str(program)


class Clusters:
    """Keeps the one running cluster, to which this process is connected."""

    def __init__(self):
        self._kind = None
        self._cluster = None

    def get(self, cpus=CPUS, gpus=GPUS, env=None):
        """Return a `ray.cluster_utils.Cluster` of one node, whose processes also get the variables `env`."""
        if self._kind != (cpus, gpus, env):
            self.stop()
            import ray
            from ray.cluster_utils import Cluster

            self._cluster = Cluster()
            self.add_node(cpus, gpus, env, include_dashboard=False)
            ray.init(address=self._cluster.address)
            self._kind = (cpus, gpus, env)
        return self._cluster

    def add_node(self, cpus, gpus=0, env=None, **options):
        """Return a further node, which the caller must give to the cluster's `remove_node`."""
        python = _python_of_nodes()
        with mock.patch.dict(os.environ, _ENVIRONMENT | (env or {})), mock.patch("sys.executable", python):
            return self._cluster.add_node(
                num_cpus=cpus, num_gpus=gpus, object_store_memory=_STORE_BYTES, **options
            )

    def stop(self):
        if self._cluster is not None:
            sys.modules["ray"].shutdown()
            self._cluster.shutdown()
        self._kind = self._cluster = None


@pytest.fixture(scope="session")
def ray_clusters():
    """For fixtures of a wider scope: `ray_clusters.get()`."""
    clusters = Clusters()
    yield clusters
    clusters.stop()


@pytest.fixture
def ray_cluster(ray_clusters):
    """One node with three CPUs."""
    return ray_clusters.get()


@pytest.fixture
def own_ray(ray_clusters):
    """Starts a cluster of another kind: `own_ray(cpus, gpus, env)`."""
    return ray_clusters.get


def pytest_configure(config):
    config.addinivalue_line("markers", "ray: starts a real Ray cluster")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_clusters" in item.fixturenames:
            item.add_marker(pytest.mark.ray)
    items.sort(key=lambda item: "own_ray" in item.fixturenames)

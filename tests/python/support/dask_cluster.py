"""A real Dask cluster for tests: two worker processes, each with a nanny, where there is only loopback."""

import os
from pathlib import Path

import pytest

from support import forked_workers, loopback

_TESTS = Path(__file__).parents[1]


def frame_of(partitions):
    """Return a lazy Dask DataFrame of these pandas frames, with their columns of objects as they are."""
    import dask
    import dask.dataframe as dd

    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(list(map(dask.delayed, partitions)), partitions[0][:0], verify_meta=False)


def _start_ranks_warm(python):
    from roundel._engines.dask import host

    plain = host.python_command
    host.python_command = lambda own, module: plain(python if module == host.PROGRAM else own, module)


@pytest.fixture(scope="session")
def dask_cluster():
    from distributed import LocalCluster

    assert loopback.is_confined()
    path = os.pathsep.join([str(_TESTS), str(_TESTS.parents[1])])  # workers import the tests' modules
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, env={"PYTHONPATH": path}
    ) as cluster:
        yield cluster


@pytest.fixture
def dask_client(dask_cluster):
    from distributed import Client

    with Client(dask_cluster) as client:
        client.wait_for_workers(2, 120)
        client.run(_start_ranks_warm, forked_workers.python())
        yield client

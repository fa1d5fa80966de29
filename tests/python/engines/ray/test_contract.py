"""Ray keeps the promises of every engine."""

import types

import pytest

import roundel
from support import torch_launch
from support.engine_contract import EdgeContract, EngineContract
from support.ray_jobs import dataset_of, executor


def run(fn, args=(), num_proc=1, start_timeout=60):
    running = executor(num_workers=num_proc, start_timeout=start_timeout)
    running.start()
    results = running.run(fn, args)
    running.shutdown()  # only after a success: a failure must clean up by itself
    return results


class TestRay(EngineContract, EdgeContract):
    slots = 2

    @pytest.fixture
    def engine(self, ray_cluster):
        return types.SimpleNamespace(run=run, frame=dataset_of)


def test_workers_can_use_torch_distributed(ray_cluster):
    assert run(torch_launch.look, num_proc=2) == torch_launch.ON_ONE_HOST
    on_rows = roundel.run_on_dataframe(torch_launch.look, dataset_of([[1, 2]]), num_proc=2)
    assert on_rows == torch_launch.ON_ONE_HOST

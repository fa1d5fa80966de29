"""Which GPU a worker takes, and fits on a real one."""

import numpy as np
import pytest
import torch

from roundel._fit.devices import choose_gpu
from roundel._job.resources import ASSIGNED, gpu_index, usable_cores
from support.estimators import make_rows
from support.frameworks import FRAMEWORKS
from support.ranks import on_ranks


@pytest.mark.parametrize(
    ("count", "environment", "index"),
    [
        (4, {}, 1),
        (1, {}, 0),
        (4, {ASSIGNED: "3"}, 3),
        (2, {ASSIGNED: "1", "CUDA_VISIBLE_DEVICES": "1,5"}, 0),
        (1, {ASSIGNED: "3", "CUDA_VISIBLE_DEVICES": "GPU-0a1b"}, 0),
        (4, {ASSIGNED: "3", "HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX": "1"}, 1),
    ],
)
def test_the_engines_gpu_comes_before_the_local_ranks(count, environment, index):
    assert gpu_index(count, 1, environment) == index


def test_ranks_that_see_the_same_gpus_read_their_addresses_alike():
    peers = [{ASSIGNED: address, "CUDA_VISIBLE_DEVICES": "1,2"} for address in "01"]
    assert [gpu_index(2, 0, each, peers) for each in peers] == [0, 1]


@pytest.mark.parametrize(("use_gpu", "workers"), [(None, 3), (False, usable_cores())])
def test_a_local_fit_has_a_worker_for_each_gpu(monkeypatch, use_gpu, workers):
    def note_size(task, placement, **_):
        raise LookupError(placement.size)

    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr("roundel._engines.local.engine.TaskCrew", note_size)
    with pytest.raises(LookupError, match=f"^{workers}$"):
        FRAMEWORKS["torch"]().estimator(feature_cols=["x"], label_cols=["y"], use_gpu=use_gpu).fit(
            make_rows(4)
        )


@on_ranks(2)
def test_all_ranks_take_a_gpu_or_none_does(rank, size):
    assert choose_gpu(None, 2) == choose_gpu(True, 2) == rank
    assert choose_gpu(False, 2) is choose_gpu(True, 0) is None
    with pytest.raises(RuntimeError, match=r"ranks \[0\] have no GPU, but the others do"):
        choose_gpu(None, rank)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", ["torch", "lightning"])
def test_a_fit_that_is_resumed_on_a_gpu_equals_one_on_the_cpu(name, tmp_path):
    framework, rows = FRAMEWORKS[name](), make_rows(40)
    shared = {"feature_cols": ["x"], "label_cols": ["y"], "num_proc": 2, "validation": 0.2, "random_seed": 1}
    on_cpu = framework.estimator(**shared, epochs=2, use_gpu=False).fit(rows)
    for _ in range(2):
        on_gpu = framework.estimator(**shared, store=tmp_path, run_id="run").fit(rows)
    np.testing.assert_allclose(framework.weights(on_gpu), framework.weights(on_cpu), rtol=1e-3)
    (checkpoint,) = (tmp_path / "runs" / "run").glob("checkpoint*")
    assert len(torch.load(checkpoint, weights_only=True)["gpu_random_states"]) == 2

"""Horovod's elastic executors on Ray."""

import time

import pytest
import ray

from roundel.ray import RayExecutor, ray_logger
from roundel.ray.elastic import ElasticRayExecutor, RayHostDiscovery
from roundel.runner.elastic.discovery import HostDiscovery
from support import noisy
from support.elastic_program import train
from support.watching import wait_until

pytestmark = pytest.mark.ray


class InFile(HostDiscovery):
    def __init__(self, path):
        self.path = path

    def find_available_hosts_and_slots(self):
        (node,) = RayHostDiscovery().find_available_hosts_and_slots()
        return {node: int(self.path.read_text())}


def test_slots_come_and_go_and_workers_log_to_the_driver(ray_cluster, tmp_path):
    def logged(program):
        ray_logger.log({"begun": True})
        return train(**program)

    (tmp_path / "hosts").write_text("1")
    settings, logs = RayExecutor.create_settings(), []
    settings.discovery = InFile(tmp_path / "hosts")
    executor = RayExecutor(settings, min_workers=1, max_workers=2, override_discovery=False)
    executor.start(dict, [], {"folder": str(tmp_path), "hosts": ["1", "2", "1"], "sizes": [1, 2, 1]})
    (result,) = executor.execute(logged, callbacks=[logs.append])
    assert (result["sizes"], result["entries"], logs) == ([1, 2, 1], 3, [{"begun": True}] * 2)
    with pytest.raises(NotImplementedError, match="only run and execute"):
        executor.run_remote(print)


@pytest.mark.exhaustive
def test_the_older_executor_takes_all_the_slots_up_to_its_most(ray_cluster, tmp_path):
    executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(max_np=2))
    executor.start()
    results = executor.run(lambda: train(str(tmp_path)))
    assert [each["sizes"] for each in results] == [[2, 2, 2]] * 2


@pytest.mark.exhaustive
def test_a_worker_leaves_a_node_that_drains(own_ray, capsys):
    def drain(batch):
        if ray.get_runtime_context().get_node_id() == spot:
            gcs = ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address)
            gcs.drain_node(spot, 2, "preempted", 2**62)  # 2 is DRAIN_NODE_REASON_PREEMPTION
            time.sleep(0.1)
        return batch

    rows, cluster = noisy.make_rows(), own_ray(cpus=1, gpus=0)
    spot = (node := cluster.add_node(1)).node_id
    try:
        frame = ray.data.from_pandas(rows).materialize()
        wait_until(lambda: ray.available_resources().get("CPU") == 2)  # a fit starts on what is free
        fitted = noisy.torch_estimator(num_proc=(1, 2), augment=drain).fit(frame)
    finally:
        cluster.remove_node(node)
    assert noisy.bits(fitted) == noisy.bits(noisy.torch_estimator(num_proc=1).fit(rows))
    assert " has left" in capsys.readouterr().err

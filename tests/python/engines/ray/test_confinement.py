"""The tests' Ray cannot reach a network."""

import os
from pathlib import Path

import ray

from support import loopback


def test_the_driver_and_the_workers_have_only_loopback(ray_cluster):
    def surroundings():
        settings = {name: os.environ[name] for name in loopback.RAY_SETTINGS}
        config = (Path.home() / "ray_bootstrap_config.yaml").read_text()
        return loopback.interfaces_up(), ray.util.get_node_ip_address(), settings, config

    expected = (["lo"], "127.0.0.1", loopback.RAY_SETTINGS, "{}\n")
    assert surroundings() == ray.get(ray.remote(surroundings).remote()) == expected

"""What a driver makes of its arguments and settings, before any engine starts."""

import threading

from roundel._engines.spark.options import Options
from roundel._job.checks import check_timeout
from roundel.ray import RayBackend


def test_a_huge_start_timeout_is_one_that_python_can_wait_for():
    assert 1e6 < check_timeout(1e18) < threading.TIMEOUT_MAX


def test_settings_go_to_the_workers_but_a_launchers_secret_does_not(monkeypatch):
    monkeypatch.setenv("ROUNDEL_SECRET", "of another job")
    monkeypatch.setenv("ROUNDEL_TIMEOUT", "7")
    for sent in (RayBackend()._environment(), Options().worker_environment()):
        assert sent["ROUNDEL_TIMEOUT"] == "7"
        assert "ROUNDEL_SECRET" not in sent

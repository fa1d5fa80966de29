import pytest

from support import forked_workers


@pytest.fixture(autouse=True)
def quick_workers(request, monkeypatch):
    if request.path.name != "test_gpus.py":  # CUDA does not survive a fork
        forked_workers.use(monkeypatch)

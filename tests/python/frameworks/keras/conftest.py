import pytest

from support import keras_workers


@pytest.fixture(autouse=True)
def quick_workers(monkeypatch):
    keras_workers.use(monkeypatch)

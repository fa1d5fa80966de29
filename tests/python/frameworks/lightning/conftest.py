import pytest

from support import forked_workers


@pytest.fixture
def diary(tmp_path):
    from support.lit import Diary

    return Diary(tmp_path)


@pytest.fixture
def forked(monkeypatch):
    """Let `fit` fork its workers from a process that has imported Lightning."""
    forked_workers.use(monkeypatch, forked_workers.LIGHTNING)

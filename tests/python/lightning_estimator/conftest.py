import pytest


@pytest.fixture
def diary(tmp_path):
    from support.lit import Diary

    return Diary(tmp_path)


@pytest.fixture
def forked(monkeypatch):
    """Let `fit` fork its workers. A failure then shows as it does in `run_ranks`."""
    from support.lit import run_job

    monkeypatch.setattr("roundel._estimator.estimator.run_job", run_job)

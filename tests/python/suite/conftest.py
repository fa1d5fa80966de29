"""Every test here runs for each estimator on each engine."""

import itertools

import pytest

from support import forked_workers, keras_workers
from support.engines import ENGINES
from support.frameworks import FRAMEWORKS

# `make test` runs each estimator and each engine once.
QUICK = {("torch", "ray"), ("lightning", "spark"), ("keras", "local"), ("torch", "dask")}


def pytest_generate_tests(metafunc):
    pairs = [
        pytest.param(*pair, id="-".join(pair), marks=_marks(*pair))
        for pair in itertools.product(FRAMEWORKS, ENGINES)
    ]
    metafunc.parametrize(("framework", "engine"), pairs, indirect=True)


def _marks(framework, engine):
    marks = [] if (framework, engine) in QUICK else [pytest.mark.exhaustive]
    if engine == "connect":
        return [*marks, pytest.mark.spark, pytest.mark.newest]
    if engine == "dask":
        return [*marks, pytest.mark.newest]
    return [*marks, getattr(pytest.mark, engine)] if engine in ("spark", "ray") else marks


@pytest.fixture
def framework(request, monkeypatch):
    if request.param == "keras":
        keras_workers.use(monkeypatch)
    else:
        forked_workers.use(monkeypatch, forked_workers.LIGHTNING)
    return FRAMEWORKS[request.param]()


@pytest.fixture
def engine(request):
    return ENGINES[request.param](request)

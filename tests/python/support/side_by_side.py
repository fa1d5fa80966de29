"""Which tests share a process under `pytest -n N`, so that what is slow to start is started once."""

import gc

import pytest

from support import loopback

# The tests of these folders share a warm server, or fixtures.
_WHOLE_FOLDERS = ("keras_api", "keras", "raydp", "vineyard")
# These groups are handed out first, so that none is left to run alone at the end.
_LONG = (
    "frameworks-test_other_backends",
    "spark",
    "other-spark",
    "connect",
    "ray",
    "dask",
    "keras",
    "lightning",
    "faults",
    "manual",
    "vineyard",
)


def pytest_configure(config):
    if hasattr(config, "workerinput") and loopback.is_confined():
        loopback.make_home()  # or one worker's `ray.init()` could find another's cluster


def _group_of(item):
    fixtures = set(item.fixturenames)
    engine = item.callspec.params.get("engine") if hasattr(item, "callspec") else None
    if "ray_clusters" in fixtures or engine == "ray":
        return "ray"
    if "dask_cluster" in fixtures or engine == "dask":
        return "dask"
    if "spark_connect" in fixtures or engine == "connect":
        return "connect"
    if "spark_sessions" in fixtures or engine == "spark":
        return "other-spark" if fixtures & {"own_spark", "spark_cluster"} else "spark"
    folder = item.path.parent.name
    return folder if folder in _WHOLE_FOLDERS else f"{folder}-{item.path.stem}"


@pytest.hookimpl(tryfirst=True)  # before xdist reads the markers
def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    items.sort(key=lambda item: not _group_of(item).startswith(_LONG))


def pytest_collection_finish():
    gc.freeze()  # each full collection would visit all of torch, Keras and the rest

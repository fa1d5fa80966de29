"""Which tests run in which of the two environments.

The main one has the newest packages (requirements-dev.txt). The oldest one (requirements-oldest.txt) has the
oldest that Roundel supports, with RayDP and Vineyard. Nothing here looks at what is installed, so that a
missing package fails its tests.
"""

import os
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]

# Folders and modules, below tests/python, that need packages which only one environment has.
OLDEST_ONLY = ["engines/raydp", "engines/vineyard"]
MAIN_ONLY = [
    "engines/connect",  # Spark 4
    "engines/dask",
    "frameworks/test_other_backends.py",  # TensorFlow, JAX and scikit-learn
    "fit/test_object_store.py",  # moto and s3fs
    "data/test_tables.py",  # deltalake, pyiceberg and datasets
    "fit/test_hugging_face.py",
    "fit/test_mlflow.py",
    *("fit/test_demo.py", "fit/test_examples.py", "data/test_steps.py"),  # scikit-learn
]
# These run in a process of their own, on that backend, which frameworks/test_other_backends.py starts.
BY_BACKEND = {"tensorflow_api": "tensorflow", "jax_api": "jax"}


def pytest_addoption(parser):
    parser.addoption(
        "--oldest",
        action="store_true",
        default=Path(sys.prefix).name.endswith("-oldest"),
        help="this is the oldest environment (the default if its folder's name ends in -oldest)",
    )


def _among(path, patterns):
    if not path.is_relative_to(_TESTS):
        return False
    name = path.relative_to(_TESTS).as_posix()
    return any(fnmatch(name, pattern) or fnmatch(name, f"{pattern}/*") for pattern in patterns)


def pytest_ignore_collect(collection_path, config):
    others = [folder for folder, backend in BY_BACKEND.items() if backend != os.environ.get("KERAS_BACKEND")]
    return (
        _among(collection_path, others + (MAIN_ONLY if config.getoption("oldest") else OLDEST_ONLY)) or None
    )


@pytest.hookimpl(tryfirst=True)  # before -m reads the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _among(item.path, OLDEST_ONLY):
            item.add_marker(pytest.mark.oldest)
    if config.getoption("oldest"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("newest")])
        items[:] = [item for item in items if not item.get_closest_marker("newest")]

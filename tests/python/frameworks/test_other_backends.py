"""A process has one Keras backend, and the other tests' is torch. These start processes for the rest."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.keras_workers import environment

TESTS = Path(__file__).parents[1]
ALL = "not suite or keras-"
QUICK = "keras_api or keras-local or text_vectorization or subclassed or own_step or format_1"
BACKENDS = pytest.mark.parametrize("backend", ["tensorflow", "jax"])


def run_tests(backend, folder, names, *options):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        *options,
        *(TESTS / n for n in names),
    ]
    ran = subprocess.run(command, env=environment(folder, backend), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert int(re.findall(r"(\d+) passed", ran.stdout)[-1]) >= 10


@pytest.mark.timeout(900)
@BACKENDS
def test_the_frameworks_own_api_without_torch(backend, tmp_path):
    run_tests(backend, tmp_path, [f"{backend}_api"])


@pytest.mark.timeout(3600)
@BACKENDS
@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(["-m", "not exhaustive and not spark", "-k", QUICK], id="quick"),
        pytest.param(["-k", ALL], id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_keras_without_torch(chosen, backend, tmp_path):
    run_tests(backend, tmp_path, ["keras_api", "frameworks/keras", "suite"], *chosen)


@pytest.mark.exhaustive  # the manual's samples run in `make test`
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(("keras", backend) for backend in ("torch", "tensorflow", "jax")),
        ("tensorflow", "tensorflow"),
        ("jax", "jax"),
    ],
)
def test_the_example_learns_the_digits_with_only_one_framework(name, backend, tmp_path):
    command = [sys.executable, TESTS.parents[1] / "examples" / f"{name}_digits.py"]
    said = subprocess.check_output(command, env=environment(tmp_path, backend), text=True)
    assert float(said.rpartition("Test accuracy: ")[2]) > 0.9

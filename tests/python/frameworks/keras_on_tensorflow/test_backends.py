"""A process has one Keras backend, and the other tests' is torch. These start processes for TensorFlow."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.keras_workers import environment

TESTS = Path(__file__).parents[2]
ALL = "not suite or keras-local or keras-spark"
QUICK = "keras_api or keras-local or text_vectorization or subclassed or own_step or format_1"


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(["-m", "not exhaustive and not spark", "-k", QUICK], id="quick"),
        pytest.param(["-k", ALL], id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_keras_on_tensorflow_without_torch(chosen, tmp_path):
    folders = [TESTS / name for name in ("keras_api", "frameworks/keras", "suite")]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *chosen, *folders]
    ran = subprocess.run(command, env=environment(tmp_path, "tensorflow"), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert int(re.findall(r"(\d+) passed", ran.stdout)[-1]) >= 10


@pytest.mark.exhaustive  # the manual's samples run in `make test`
@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
def test_the_example_learns_the_digits_with_only_one_framework(backend, tmp_path):
    command = [sys.executable, TESTS.parents[1] / "examples" / "keras_digits.py"]
    said = subprocess.check_output(command, env=environment(tmp_path, backend), text=True)
    assert float(said.rpartition("Test accuracy: ")[2]) > 0.9

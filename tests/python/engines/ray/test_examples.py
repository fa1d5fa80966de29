"""The examples, as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[4] / "examples"


def output_of(name, cluster):
    env = {**os.environ, "RAY_ADDRESS": cluster.address}
    return subprocess.check_output([sys.executable, EXAMPLES / name], env=env, text=True)


def test_the_executor_example_finds_the_weights(ray_cluster):
    assert "Weights: 1.00 -2.00 3.00" in output_of("ray_executor.py", ray_cluster)


@pytest.mark.exhaustive
def test_the_dataset_example_learns(ray_cluster):
    # The best constant has an error of 0.23.
    assert float(re.search(r"Mean error: (\S+)", output_of("ray_dataset.py", ray_cluster))[1]) < 0.05

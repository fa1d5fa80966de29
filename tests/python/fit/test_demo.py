"""The demo, as a user runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[3] / "examples" / "demo.py"

ON_SPARK = pytest.param("Spark workers", marks=pytest.mark.spark)


@pytest.mark.exhaustive  # CI runs `make demo`
@pytest.mark.parametrize("engine", [ON_SPARK, "local processes"])
def test_the_demo_says_where_it_trains_and_reaches_94_percent(tmp_path, engine):
    env = dict(os.environ)
    if engine == "local processes":
        env |= {"PATH": str(tmp_path), "JAVA_HOME": ""}
    output = subprocess.check_output([sys.executable, DEMO], env=env, cwd=tmp_path, text=True)
    assert f"Training on two {engine}" in output
    assert float(re.search(r"Test accuracy: (\S+) on 360 held-out rows", output)[1]) >= 0.94

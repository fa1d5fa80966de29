"""The taxi example, as a user runs it."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support import raydp

EXAMPLE = Path(__file__).parents[4] / "examples" / "raydp_taxi.py"


@pytest.mark.exhaustive  # the sample in docs/raydp.md covers the same ground
@pytest.mark.parametrize("given", [False, True])
def test_two_workers_learn_the_fares(tmp_path, given):
    arguments = []
    if given:
        arguments = [tmp_path / "trips.csv"]
        runpy.run_path(str(EXAMPLE))["make_up_trips"](3001).to_csv(arguments[0], index=False)
    env = os.environ | {"JAVA_TOOL_OPTIONS": raydp.ENVIRONMENT["JAVA_TOOL_OPTIONS"]}

    output = subprocess.check_output([sys.executable, EXAMPLE, *arguments], cwd=tmp_path, env=env, text=True)

    rows = [int(count) for count in re.findall(r"Worker \d trained on (\d+) trips", output)]
    assert rows == ([1501, 1500] if given else [5000, 5000])
    errors = [float(error) for error in re.findall(r"mean error \$(\S+)", output)]
    assert errors[-1] < 1.5 < errors[0]

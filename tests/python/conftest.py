"""Settings that every test shares."""

import os
import sys

import pytest

# Spark stays on loopback, and its workers run this interpreter.
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
# Test jobs are tiny. The JVM's optimising compiler, parallel collectors and threads that spin while they wait
# would cost more than they save.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"
# `make test` has fetched the models by now. Each test process gets a home of its own.
os.environ.setdefault(
    "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), "huggingface")
)
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}

pytest.register_assert_rewrite("support")
# The first confines this process to loopback, which must happen before any other starts a thread.
pytest_plugins = [
    "support.ray_cluster",
    "support.dask_cluster",
    "support.environments",
    "support.hosts",
    "support.spark",
    "support.side_by_side",
]

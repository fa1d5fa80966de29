"""Real Spark sessions for tests.

A process can hold one SparkContext, so the fixtures share one session and replace it only when a test needs
another kind. Tests that take other kinds run last, kind by kind, which makes that happen once.
"""

import os
import sys
import tempfile

import pytest

from support import connect, forked_workers

LOCAL = "local[3]"
CLUSTER = "local-cluster[2,1,1024]"

_SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.maxResultSize": "32m",
    "spark.sql.shuffle.partitions": "4",
}


class Sessions:
    """Keeps the one running session."""

    def __init__(self, scratch):
        self._scratch = scratch
        self._kind = None
        self._session = None
        self.server = None  # of a Spark Connect session

    def get(self, master=LOCAL, settings=None, remote=False):
        """Return a session on `master` with these extra settings, starting it if need be."""
        if self._kind != (master, settings, remote):
            self.stop()
            has_torch = os.environ.get("KERAS_BACKEND", "torch") == "torch"
            python = forked_workers.python(forked_workers.SPARK) if has_torch else sys.executable
            os.environ["PYSPARK_PYTHON"] = python
            try:
                self._session = (self._connect if remote else self._start)(master, settings or {})
            finally:
                os.environ["PYSPARK_PYTHON"] = sys.executable
            self._kind = (master, settings, remote)
        return self._session

    def stop(self):
        if self._session is not None:
            self._session.stop()
        if self.server is not None:
            self.server.stop()
            os.environ.pop("SPARK_CONNECT_MODE_ENABLED", None)  # or pyspark would start no classic session
        self._kind = self._session = self.server = None

    def _connect(self, master, settings):
        from pyspark.sql import SparkSession

        self.server = connect.Server(tempfile.mkdtemp(dir=self._scratch), master, _SETTINGS | settings)
        return SparkSession.builder.remote(self.server.url).getOrCreate()

    def _start(self, master, settings):
        import pyspark
        from pyspark.sql import SparkSession

        os.environ["SPARK_HOME"] = os.path.dirname(pyspark.__file__)  # local-cluster starts executors from it
        os.environ["SPARK_LOCAL_HOSTNAME"] = "localhost"
        builder = SparkSession.builder.master(master).appName("roundel-tests")
        warehouse = {"spark.sql.warehouse.dir": self._scratch}
        return builder.config(map=_SETTINGS | warehouse | settings).getOrCreate()


@pytest.fixture(scope="session")
def spark_sessions():
    """For fixtures of a wider scope: `spark_sessions.get()`."""
    with tempfile.TemporaryDirectory() as scratch:
        sessions = Sessions(scratch)
        yield sessions
        sessions.stop()


@pytest.fixture
def spark(spark_sessions):
    """Three slots in one JVM."""
    return spark_sessions.get(LOCAL)


@pytest.fixture
def spark_cluster(spark_sessions):
    """Two separate executors with one slot each."""
    return spark_sessions.get(CLUSTER)


@pytest.fixture
def spark_connect(spark_sessions):
    """A Spark Connect client of a server with three slots. `spark_sessions.server` is that server."""
    return spark_sessions.get(LOCAL, remote=True)


@pytest.fixture
def own_spark(spark_sessions):
    """Starts a session for this test alone: `own_spark(master, settings, remote)`."""
    return spark_sessions.get


def frame_of(session, partitions):
    """Return a DataFrame with these partitions of `id`, and a second column."""
    if "connect" in type(session).__module__:
        listed = ", ".join(f"CAST(array({', '.join(map(str, ids))}) AS array<long>)" for ids in partitions)
        numbers = session.range(0, len(partitions), 1, len(partitions))
        ids = numbers.selectExpr(f"explode(array({listed})[id]) AS id")
        return ids.selectExpr("id", "id AS other")
    rows = session.sparkContext.parallelize(partitions, len(partitions)).flatMap(
        lambda ids: zip(ids, ids, strict=True)
    )
    return session.createDataFrame(rows, "id long, other long")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "spark_sessions" in item.fixturenames:
            item.add_marker(pytest.mark.spark)
    kinds = ("own_spark", "spark_connect", "spark_cluster")
    items.sort(key=lambda item: [kind in _fixtures_of(item) for kind in kinds])


def _fixtures_of(item):
    """The estimators' suite asks for its session only when a test runs."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return [*item.fixturenames, *(["spark_connect"] if parameters.get("engine") == "connect" else [])]

"""A standalone Spark cluster, with a worker on each test host."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from faults.programs import fit_wide_model
from support.hosts import bridged_hosts, each_sending
from support.ranks import run_ranks
from support.watching import wait_until

PORTS = range(21000, 21010)
LIGHT_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def variables(host, folder):
    import pyspark

    return {
        "SPARK_HOME": os.path.dirname(pyspark.__file__),
        "SPARK_LOCAL_IP": host.address,
        "SPARK_LOCAL_HOSTNAME": host.address,
        "SPARK_LOCAL_DIRS": str(folder),
        "SPARK_DAEMON_JAVA_OPTS": LIGHT_JVM,
        "PYSPARK_PYTHON": sys.executable,
    }


def end_all_but(known, hosts):
    for pid in set().union(*(host.processes() for host in hosts)) - known:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def standalone_cluster(hosts, folder):
    master = f"spark://{hosts[0].address}:7077"
    with contextlib.ExitStack() as stack:

        def start(host, name, *arguments):
            env = os.environ | variables(host, folder)
            program = Path(env["SPARK_HOME"], "bin", "spark-class"), f"org.apache.spark.deploy.{name}"
            log = stack.enter_context((folder / f"{name}-{host.address}.log").open("w"))
            command = host.command(*program, "--host", host.address, *arguments)
            daemon = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.callback(daemon.kill)

        stack.callback(
            end_all_but, {host.pid for host in hosts}, hosts
        )  # the executors outlive their workers
        start(hosts[0], "master.Master", "--port", 7077)
        wait_until(lambda: 7077 in hosts[0].listeners(), timeout=200)
        for host in hosts:
            start(
                host,
                "worker.Worker",
                "--cores",
                1,
                "--memory",
                "1g",
                "--work-dir",
                folder / host.port,
                master,
            )
        yield master


def fit_on_cluster(rank, size, master, hosts, folder):
    import psutil
    from pyspark.sql import SparkSession

    import roundel.spark
    from roundel._comm import state

    def describe():
        state.init()
        listening = {c.laddr.port for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN"}
        return {state.transport(peer) for peer in range(3)}, len(listening), listening <= set(PORTS)

    state.set_launch(None)
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": hosts[0].address,
        "spark.driver.extraJavaOptions": LIGHT_JVM,
        "spark.executor.extraJavaOptions": LIGHT_JVM,
        "spark.sql.warehouse.dir": str(folder),
    }
    with SparkSession.builder.master(master).config(map=settings).getOrCreate() as session:
        assert roundel.spark.run(describe, num_proc=3) == [({"self", "tcp"}, 1, True)] * 3
        with each_sending(hosts, 2 << 20):
            fit_wide_model(
                3, folder / "witness", lambda rows: session.createDataFrame(rows.values.tolist(), [*rows])
            )


@pytest.mark.exhaustive
@pytest.mark.spark
@pytest.mark.timeout(900)
def test_a_fit_across_three_hosts_equals_one_process(tmp_path):
    with bridged_hosts(3) as hosts, standalone_cluster(hosts, tmp_path) as master:
        env = variables(hosts[0], tmp_path) | {"ROUNDEL_PORT_RANGE": f"{PORTS[0]}-{PORTS[-1]}"}
        run_ranks(fit_on_cluster, 1, master, hosts, tmp_path, hosts=hosts, env=env, init=False, timeout=800)

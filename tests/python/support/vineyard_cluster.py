"""Real vineyardd instances that share an etcd, started as examples/vineyard_cluster.py starts them."""

import contextlib
import os
import runpy
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import vineyard
from vineyard.data.dataframe import make_global_dataframe

# The client must not find a server that the tests did not start.
for _name in ("VINEYARD_IPC_SOCKET", "VINEYARD_RPC_ENDPOINT", "NODENAME"):
    os.environ.pop(_name, None)
os.environ["VINEYARD_CONFIG"] = os.devnull

EXAMPLES = Path(__file__).parents[3] / "examples"
_servers = runpy.run_path(str(EXAMPLES / "vineyard_cluster.py"))


class Cluster:
    def __init__(self, instances):
        self.instances = instances
        self.sockets = [instance.socket for instance in instances]
        self.clients = [vineyard.connect(socket) for socket in self.sockets]
        assert [client.instance_id for client in self.clients] == list(range(len(instances)))

    def put(self, instance, value):
        """Return the id of a persisted object, as text."""
        return repr(self.clients[instance].put(value, persist=True))

    def collect(self, ids, name=None):
        self.clients[0].sync_meta()
        made = make_global_dataframe(self.clients[0], ids).id
        if name is not None:
            self.clients[0].put_name(made, name)
        return repr(made)

    def spread(self, *placed, name=None):
        """A global dataframe of (instance, row count) chunks, whose `id` counts through them."""
        ends = np.cumsum([rows for _, rows in placed])
        chunks = [
            self.put(at, numbered(end - rows, end)) for (at, rows), end in zip(placed, ends, strict=True)
        ]
        return self.collect(chunks, name)

    def chunks(self, object_id):
        """Each chunk's instance and value, as Vineyard's own client gives them."""
        meta = self.clients[0].get_meta(vineyard.ObjectID(object_id))
        assert (meta.typename, meta.isglobal) == ("vineyard::GlobalDataFrame", True)
        members = [meta[f"partitions_-{index}"] for index in range(meta["partitions_-size"])]
        return [(member.instance_id, self.clients[member.instance_id].get(member.id)) for member in members]

    def stop(self, instance, how):
        """End or freeze an instance, which the others then still list for half a minute."""
        server = self.instances[instance].process
        server.send_signal(how)
        if how == signal.SIGSTOP:
            os.waitpid(server.pid, os.WUNTRACED)
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(3)
        server.kill()  # after SIGTERM it sometimes hangs for a minute, which outlasts that
        server.wait()

    def memory(self):
        return [client.status.memory_usage for client in self.clients]


def numbered(start, stop):
    ids = np.arange(start, stop)
    x = np.sin(ids).astype("float32")
    return pd.DataFrame({"id": ids, "x": x, "y": 2.0 * x + 1})


@pytest.fixture(scope="session")
def etcd():
    with _servers["running_etcd"]() as url:
        yield url


@pytest.fixture(scope="session")
def cluster(etcd):
    """Three instances, which no test may harm."""
    with _servers["running_instances"](etcd, 3) as instances:
        yield Cluster(instances)


@pytest.fixture
def own_cluster(etcd):
    """Starts instances for one test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args: Cluster(stack.enter_context(_servers["running_instances"](etcd, *args)))

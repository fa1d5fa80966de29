"""An elastic fit on three test hosts, struck at seeded moments. `make chaos` runs many seeds."""

import contextlib
import dataclasses
import functools
import itertools
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import forked_workers
from support.noisy import bits, make_rows, torch_estimator
from support.ranks import run_ranks

SEEDS = range(*map(int, os.environ.get("ELASTIC_SEEDS", "0:1").split(":")))
ROWS, EPOCHS = make_rows(), 12


def spread(cluster, python):
    """Put the first workers on the hosts in turn, and each later one on the next."""
    from roundel._engines.local import crew, engine, processes
    from roundel._engines.local.hosts import Ssh, place_ranks

    os.environ["PATH"] = cluster.sshd.path
    ssh, start, offer = (
        Ssh(cluster.sshd.port, cluster.sshd.folder / "user key"),
        crew.TaskCrew,
        crew.offer_here,
    )
    addresses = itertools.cycle(host.address for host in cluster.hosts)

    def on_hosts(task, placement, **parts):
        hosts = place_ranks(placement.size, ",".join(itertools.islice(addresses, placement.size)))
        return start(task, dataclasses.replace(placement, hosts=hosts, ssh=ssh), **parts)

    crew.python_command = lambda _, module: processes.python_command(python, module)
    crew.TaskCrew = engine.TaskCrew = on_hosts
    engine.offer_here = lambda workers: dataclasses.replace(offer(workers), loopback_only=False)


def thaw(process, seconds, over):
    """One that has been given up meanwhile must do no harm, and end."""
    over.wait(seconds)
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def strike(cluster, draw, begun, over, done, later):
    def workers():
        for pid in set().union(*(host.processes() for host in cluster.hosts)) - {os.getpid()}:
            with contextlib.suppress(psutil.Error):
                if any(word.endswith("warm_server.py") for word in psutil.Process(pid).cmdline()):
                    yield pid

    while not begun.exists() and draw.random() > 0.002 and not over.wait(0.02):  # a few strike at the start
        pass
    for _ in range(draw.randint(1, 4)):
        if over.wait(draw.choice([0.02, 0.3, 1.5 if done else 0.8]) * draw.random()):
            return
        fault = draw.choice(["SIGKILL", "SIGKILL", "SIGKILL", "SIGTERM", "SIGSTOP", "cut"])
        done.append(fault)
        if fault == "cut":
            host = draw.choice(cluster.hosts[1:])
            subprocess.run(host.cut_command(), check=True)
            over.wait(draw.uniform(0.5, 8))
            host.reconnect()
        elif alive := sorted(workers()):
            with contextlib.suppress(psutil.NoSuchProcess):
                (victim := psutil.Process(draw.choice(alive))).send_signal(getattr(signal, fault))
                if fault == "SIGSTOP":
                    later.submit(thaw, victim, draw.uniform(2, 12), over)


def fit_under_fire(rank, size, seed, cluster, python, folder):
    def paced(batch):
        (folder / "begun").touch()
        time.sleep(0.01)
        return batch

    spread(cluster, python)
    draw, over, done = random.Random(seed), threading.Event(), []
    least = draw.randint(1, 3)
    estimator = torch_estimator(
        num_proc=(least, draw.randint(3, 4)), epochs=EPOCHS, augment=paced, max_restarts=4
    )
    with ThreadPoolExecutor(5) as pool:
        striking = pool.submit(strike, cluster, draw, folder / "begun", over, done, pool)
        try:
            return bits(estimator.fit(ROWS.sample(frac=1, random_state=seed))), done
        finally:
            over.set()
            striking.result()


@functools.cache
def expected():
    return bits(torch_estimator(num_proc=1, epochs=EPOCHS).fit(ROWS))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.xdist_group(f"seed-{n}")) for n in SEEDS])
def test_the_bits_are_those_of_one_calm_process_and_nothing_is_left(seed, cluster, tmp_path, monkeypatch):
    forked_workers.use(monkeypatch)
    (files := tmp_path / "files").mkdir()
    env = {"ROUNDEL_TIMEOUT": "3", "ROUNDEL_SPILL_DIR": str(files), "TMPDIR": str(files)}
    with cluster.left_clean():
        arguments = seed, cluster, forked_workers.python(), tmp_path
        ((found, faults),) = run_ranks(
            fit_under_fire, 1, *arguments, hosts=cluster.hosts, env=env, init=False
        )
    assert faults
    assert found == expected(), faults
    assert [path for path in files.iterdir() if not path.name.startswith("torchinductor")] == []

"""Shards that pass their memory limit."""

import contextlib
import errno
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from roundel import Shard
from roundel._data.memory import default_limit, resolve_limit
from support.shards import ids_of, numbered


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUNDEL_SPILL_DIR", str(tmp_path))
    return tmp_path


def open_in(folder, pid="self"):
    """The descriptors that a process has open on files in the folder."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{folder}/"):
                found.append(link)
    return found


def test_rows_go_to_disk_while_they_arrive(folder):
    held = []

    def arriving():
        for start in range(0, 1_000_000, 10_000):
            held.append(pa.total_allocated_bytes())
            yield pa.table({"id": pa.compute.add(np.arange(10_000), start)})

    shard = Shard(arriving(), memory_limit="800kB")
    assert max(held) - held[0] < 1_000_000
    assert np.array_equal(shard.to_arrow()["id"], np.arange(1_000_000))


def test_a_shard_that_fits_touches_no_disk(folder):
    loader = Shard(numbered(0, 1000), memory_limit="1MB").loader(10)
    assert len(ids_of(loader)) == 1000
    assert open_in(folder) == []


def test_files_are_private_nameless_and_closed_with_their_shard(folder):
    shard = Shard(numbered(0, 1000), memory_limit=1000)
    loader = shard.loader(10, shuffle=True)
    batches = iter(loader)
    next(batches)
    assert [stat.S_IMODE(link.stat().st_mode) for link in open_in(folder)] == [0o600] * 2
    assert list(folder.iterdir()) == []
    del shard, loader, batches
    assert open_in(folder) == []


def test_nothing_is_left_after_kill_9(folder):
    program = """if True:
        import roundel
        shard = roundel.Shard({"a": list(range(10_000))}, memory_limit=1000)
        loader = shard.loader(8, format="numpy")
        print(flush=True)
        input()
    """
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        spilled = len(open_in(folder, child.pid))
        child.send_signal(signal.SIGKILL)
    assert spilled == 2
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("stage", ["arriving", "packing"])
def test_a_full_disk_is_named_and_nothing_is_lost(folder, monkeypatch, stage):
    shard = Shard(numbered(0, 1000), memory_limit=1000)
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
        with pytest.raises(OSError, match=re.escape(f"cannot write a spill file in {folder}")) as caught:
            Shard(numbered(0, 1000), memory_limit=1000) if stage == "arriving" else shard.loader(10)
    assert caught.value.errno == errno.ENOSPC
    assert ids_of(shard.loader(10)) == list(range(1000))


def test_a_missing_folder_is_named(folder):
    folder.rmdir()
    with pytest.raises(FileNotFoundError, match="ROUNDEL_SPILL_DIR"):
        Shard(numbered(0, 1000), memory_limit=1000)


def test_a_spilled_shuffle_mixes_the_whole_shard():
    loader = Shard(numbered(0, 200_000), memory_limit="400kB").loader(
        1000, shuffle=True, seed=0, format="numpy"
    )
    batches = [batch["id"] for batch in loader]
    assert abs(np.corrcoef(np.concatenate(batches), np.arange(200_000))[0, 1]) < 0.1
    assert np.median([len(np.unique(batch // 20_000)) for batch in batches]) >= 7


@pytest.mark.parametrize(
    ("given", "size"), [(123, 123), (1e6, 10**6), ("2GB", 2 * 10**9), ("1.5 MiB", 3 << 19), ("4g", 4 << 30)]
)
def test_sizes(given, size):
    assert resolve_limit(given) == size


@pytest.mark.parametrize("given", [0, -1, True, "lots", "2 GB!", float("nan")])
def test_bad_sizes(given):
    with pytest.raises(ValueError, match="memory_limit"):
        resolve_limit(given)


def test_the_environment_sets_the_limit_that_is_not_given(monkeypatch):
    monkeypatch.setenv("ROUNDEL_MEMORY_LIMIT", "2kB")
    assert (resolve_limit(None), resolve_limit(5)) == (2000, 5)
    monkeypatch.setenv("ROUNDEL_MEMORY_LIMIT", "plenty")
    with pytest.raises(ValueError, match=r"ROUNDEL_MEMORY_LIMIT .* 'plenty'"):
        resolve_limit(None)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/pod/app", {"pod/memory.max": str(1 << 30), "pod/app/memory.max": "max"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": str(1 << 30)}),
    ],
    ids=["cgroups 2", "cgroups 1"],
)
def test_the_default_follows_the_container_and_the_executor(tmp_path, monkeypatch, group, files):
    for name, text in {"../../../proc/self/cgroup": group, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert default_limit(tmp_path) == 512 << 20
    for heap in ("768m", "256m"):  # First what the heap leaves is the less, and then the heap itself.
        monkeypatch.setenv("SPARK_EXECUTOR_MEMORY", heap)
        assert default_limit(tmp_path) == 128 << 20
    monkeypatch.setenv("PYSPARK_EXECUTOR_MEMORY_MB", "100")
    assert default_limit(tmp_path) == 50 << 20

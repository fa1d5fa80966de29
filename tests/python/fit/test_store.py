"""Stores. Nothing here writes under /dbfs."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import fsspec.implementations.arrow
import pyarrow.fs
import pytest

from roundel.spark.common.store import DBFSLocalStore, FilesystemStore, HDFSStore, LocalStore, Store

pytestmark = pytest.mark.oldest


def test_stores_need_neither_pyspark_nor_torch():
    code = "import sys, roundel.spark.common.store; print({'pyspark', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_paths_are_absolute_urls_and_nothing_is_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = pickle.loads(pickle.dumps(LocalStore("work/")))
    prefix = f"file://{tmp_path}/work"
    assert store.prefix_path == prefix
    assert store.get_runs_path() == f"{prefix}/runs"
    assert store.get_run_path("a") == store.get_checkpoint_path("a") == f"{prefix}/runs/a"
    assert store.get_logs_path("a") == f"{prefix}/runs/a/logs"
    assert store.get_train_data_path() == f"{prefix}/intermediate_train_data"
    assert store.get_val_data_path(0) == f"{prefix}/intermediate_val_data.0"
    assert store.get_test_data_path(2) == f"{prefix}/intermediate_test_data.2"
    assert store.get_localized_path(store.get_runs_path()) == f"{tmp_path}/work/runs"
    assert store.get_checkpoint_filename() == "checkpoint"
    assert not os.listdir(tmp_path)


def test_options(tmp_path):
    store = Store.create(tmp_path, runs_path=tmp_path / "r", save_runs=False, checkpoint_filename="last.pt")
    assert store.get_runs_path() == f"file://{tmp_path}/r"
    assert (store.saving_runs(), store.get_checkpoint_path("a"), store.get_logs_path("a")) == (
        False,
        None,
        None,
    )
    assert store.get_checkpoint_filename() == "last.pt"


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_reading_and_writing_take_names_literally(tmp_path, scheme):
    store = FilesystemStore(f"{scheme}{tmp_path}/a b")
    run = store.get_run_path("lr=[1]*%s")
    assert not store.exists(run)
    assert store.get_checkpoints("lr=[1]*%s") == []
    for name, text in [("b.ckpt", "old"), ("b.ckpt", "né"), ("a.ckpt", ""), ("notes", "")]:
        store.write_text(f"{run}/{name}", text)
    assert store.read(f"{run}/b.ckpt") == "né".encode()
    folder = store.get_localized_path(run)
    assert store.get_checkpoints("lr=[1]*%s") == [f"{folder}/a.ckpt", f"{folder}/b.ckpt"]
    assert len(store.fs.ls(folder)) == 3


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    store = LocalStore(tmp_path)
    store.write_text(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.write_text(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


@pytest.mark.parametrize("run_id", ["", ".", "..", "a/../../b", "/elsewhere", "a\0", 3])
def test_a_run_id_stays_inside_the_store(tmp_path, run_id):
    with pytest.raises(ValueError, match="run_id"):
        LocalStore(tmp_path).get_run_path(run_id)


@pytest.mark.parametrize("path", ["/dbfs/x", "dbfs:/x", "file:/dbfs/x", "file:///dbfs/x"])
def test_dbfs_spellings(path, monkeypatch):
    store = DBFSLocalStore(path)
    assert store.normalize_path(path) == store.get_localized_path(path) == "/dbfs/x"
    assert store.get_run_path("a") == "file:///dbfs/x/runs/a"
    assert store.get_checkpoint_filename() == "checkpoint.tf"
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    assert type(Store.create(path)) is DBFSLocalStore


@pytest.mark.parametrize("path", ["dbfs://x", "/dbfs", "/dbfsx/y", "/tmp/x"])
def test_other_paths_are_not_dbfs(path):
    assert not DBFSLocalStore.matches_dbfs(path)
    with pytest.raises(ValueError, match="must be a DBFS path"):
        DBFSLocalStore(path)


def test_dbfs_is_not_assumed_outside_databricks(monkeypatch):
    monkeypatch.delenv("DATABRICKS_RUNTIME_VERSION", raising=False)
    assert type(Store.create("/dbfs/x")) is FilesystemStore


@pytest.mark.parametrize("make", [Store.create, LocalStore, FilesystemStore])
def test_a_url_does_not_become_a_local_folder(make, monkeypatch):
    monkeypatch.delenv("DATABRICKS_RUNTIME_VERSION", raising=False)
    with pytest.raises(ValueError, match="DBFS, which only Databricks has"):
        make("dbfs:/x")
    with pytest.raises(ValueError, match="write s3://"):
        make(Path("s3://bucket/x"))
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    assert make("dbfs:/x").prefix_path == "file:///dbfs/x"


def test_dbfs_is_not_written_where_it_is_not_mounted(monkeypatch):
    monkeypatch.setattr(os.path, "isdir", lambda path: False)
    monkeypatch.setattr(os, "makedirs", lambda *args, **keywords: pytest.fail("it made a folder"))
    with pytest.raises(OSError, match="DBFS is not mounted"):
        DBFSLocalStore("dbfs:/x").write_text("dbfs:/x/file", "text")


def test_a_password_stays_out_of_messages(monkeypatch):
    monkeypatch.setattr(FilesystemStore, "get_full_path", lambda self, path: path)
    assert repr(FilesystemStore("ftp://me:secret@host/x")) == "FilesystemStore('ftp://me:***@host/x')"


@pytest.mark.parametrize("refusal", ["silent", "loud"])
def test_a_file_is_replaced_where_a_rename_does_not_overwrite(tmp_path, refusal):
    """Whichever step its writer dies at, a reader gets the old contents or the new."""
    seen = []

    class Stubborn(fsspec.implementations.arrow.ArrowFSWrapper):
        protocol, cachable = "stubborn", False

        def __init__(self, **options):
            super().__init__(pyarrow.fs.LocalFileSystem())

        def mv(self, source, target):
            if not self.exists(target):
                os.rename(source, target)
                seen.append(store.read(path))
            elif refusal == "loud":
                raise FileExistsError(target)

    fsspec.register_implementation("stubborn", Stubborn, clobber=True)
    store, path = FilesystemStore(f"stubborn://{tmp_path}"), f"{tmp_path}/file"
    for text in "abc":
        store.write_text(path, text)
    assert seen == [b"a", b"a", b"b", b"b", b"c"]
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"file": "c"}


def test_a_cache_does_not_hide_a_newer_file(tmp_path):
    store, path = FilesystemStore(f"simplecache::file://{tmp_path}"), tmp_path / "file"
    for text in "ab":
        path.write_text(text)
        assert store.read(path) == text.encode()


def test_a_remote_store_copies_a_folder_into_the_run(tmp_path):
    store = FilesystemStore(f"memory://{tmp_path}")
    remote = pickle.loads(pickle.dumps(store.to_remote("a", 3)))
    assert (remote.train_data_path, remote.logs_path) == (
        store.get_train_data_path(3),
        store.get_logs_path("a"),
    )
    with remote.get_local_output_dir() as folder:
        LocalStore(folder).write_text(f"{folder}/logs/[x]", "text")
        remote.sync(folder)
    assert store.read(f"{store.get_logs_path('a')}/[x]") == b"text"
    with pytest.raises(NotADirectoryError, match=folder):
        remote.sync(folder)


@pytest.mark.parametrize(
    ("make", "origin", "address"),
    [
        (
            lambda path: Store.create(f"hdfs://localhost:8020{path}", user="u"),
            "localhost:8020",
            ("localhost", 8020),
        ),
        (lambda path: HDFSStore(f"hdfs://localhost:1{path}", None, 2, "u"), "localhost:2", ("localhost", 2)),
        (lambda path: HDFSStore(path, user="u"), "", ("default", 0)),
    ],
)
def test_hdfs_paths_and_options_reach_pyarrow(tmp_path, monkeypatch, make, origin, address):
    opened = []

    def local_files(host, port, user, **others):
        opened.append((host, port, user))
        return pyarrow.fs.LocalFileSystem()

    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", local_files)
    monkeypatch.setattr(fsspec.implementations.arrow.HadoopFileSystem, "cachable", False)
    store = make(tmp_path)
    assert (
        store.get_run_path("a")
        == store.get_full_path(f"{tmp_path}/runs/a")
        == f"hdfs://{origin}{tmp_path}/runs/a"
    )
    assert not opened
    store.write_text(f"{store.get_run_path('a')}/file", "text")
    assert (tmp_path / "runs" / "a" / "file").read_text() == "text"
    assert set(opened) == {(*address, "u")}
    with pytest.raises(ValueError, match="prefix_path must be hdfs"):
        HDFSStore("s3://bucket/x")

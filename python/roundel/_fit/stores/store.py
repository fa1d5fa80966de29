"""Where checkpoints are kept. `roundel.spark.common.store` is the public name of this module."""

import contextlib
import functools
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import fsspec
import pyarrow as pa
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetDataset

_PUBLIC_MODULE = "roundel.spark.common.store"
_DBFS_PREFIXES = ("/dbfs/", "dbfs:/", "file:/dbfs/", "file:///dbfs/")

_HIDDEN = r"\1:***@"  # a URL's password

PathLike = str | os.PathLike[str]

_PARTIAL, _PREVIOUS = ".partial-", ".previous-"


class Store:
    """The base of all stores, which hold an estimator's checkpoints. `fit` writes no training data there."""

    __module__ = _PUBLIC_MODULE

    @staticmethod
    def create(prefix_path: PathLike, *args: Any, **kwargs: Any) -> "FilesystemStore":
        """Return the store that suits `prefix_path`. The other arguments go to its class."""
        if os.fspath(prefix_path).startswith("hdfs://"):
            return HDFSStore(prefix_path, *args, **kwargs)
        if _is_on_databricks() and DBFSLocalStore.matches_dbfs(prefix_path):
            return DBFSLocalStore(prefix_path, *args, **kwargs)
        return FilesystemStore(prefix_path, *args, **kwargs)


class FilesystemStore(Store):
    """A store under a local path or any URL that fsspec opens. Building one creates nothing.

    Runs are kept under `runs_path`, by default `<prefix_path>/runs`, unless `save_runs` is false.
    `storage_options` go to the fsspec file system. The attribute `prefix_path` is that path as a URL.
    """

    __module__ = _PUBLIC_MODULE
    _checkpoint_filename = "checkpoint"

    def __init__(
        self,
        prefix_path: PathLike,
        train_path: PathLike | None = None,
        val_path: PathLike | None = None,
        test_path: PathLike | None = None,
        runs_path: PathLike | None = None,
        save_runs: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        checkpoint_filename: str | None = None,
    ) -> None:
        self._protocol = fsspec.core.split_protocol(os.fspath(prefix_path))[0] or "file"
        self._storage_options = dict(storage_options or {})
        self._save_runs = save_runs
        if checkpoint_filename is not None:
            self._checkpoint_filename = _inside("checkpoint_filename", checkpoint_filename)
        self.prefix_path = self.get_full_path(prefix_path)

        def under_prefix(given: PathLike | None, name: str) -> str:
            return posixpath.join(self.prefix_path, name) if given is None else self.get_full_path(given)

        self._train_path = under_prefix(train_path, "intermediate_train_data")
        self._val_path = under_prefix(val_path, "intermediate_val_data")
        self._test_path = under_prefix(test_path, "intermediate_test_data")
        self._runs_path = under_prefix(runs_path, "runs")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({re.sub(r'(://[^/:]*):[^/]*@', _HIDDEN, self.prefix_path)!r})"

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        """The fsspec file system. It is opened on use, so a store can be sent to workers."""
        url = "file://" if self._protocol == "file" else self.prefix_path
        fs = fsspec.core.url_to_fs(url, **self._storage_options)[0]
        fs.invalidate_cache()  # other processes write here too
        return fs

    def get_full_path(self, path: PathLike) -> str:
        """Return `path` as a URL; a plain local path is made absolute."""
        path = os.fspath(path)
        if self._protocol == "file":
            return "file://" + self.get_localized_path(path)
        return path if fsspec.core.split_protocol(path)[0] else f"{self._protocol}://{path}"

    def get_localized_path(self, path: PathLike) -> str:
        """Return `path` as the file system names it, without the scheme."""
        path = os.fspath(path)
        if _is_on_databricks() and self._protocol == "file":
            path = DBFSLocalStore.normalize_path(path)
        # fsspec would take these for local folders with a colon in their names.
        if (odd := re.match(r"(?!file:)([a-z][a-z0-9]+):/(?!/)", path)) and odd[1] == "dbfs":
            raise ValueError(f"{path!r} is on DBFS, which only Databricks has: give another path")
        if odd:
            raise ValueError(
                f"{path!r} has one slash after its scheme: write {odd[1]}://, or ./ for a folder"
            )
        return str(self.fs._strip_protocol(path))

    def get_train_data_path(self, idx: int | None = None) -> str:
        """Return where `fit_on_parquet` reads training data. `fit` does not write there."""
        return _indexed(self._train_path, idx)

    def get_val_data_path(self, idx: int | None = None) -> str:
        """Return where `fit_on_parquet` reads validation data. `fit` does not write there."""
        return _indexed(self._val_path, idx)

    def get_test_data_path(self, idx: int | None = None) -> str:
        """Return the path that Horovod gives to test data. `fit` does not write there."""
        return _indexed(self._test_path, idx)

    def saving_runs(self) -> bool:
        """Return whether checkpoints are kept here."""
        return self._save_runs

    def get_runs_path(self) -> str:
        """Return the folder that holds all runs."""
        return self._runs_path

    def get_run_path(self, run_id: str) -> str:
        """Return the folder of one run. A `run_id` that leads out of the store is a `ValueError`."""
        return posixpath.join(self._runs_path, _inside("run_id", run_id))

    def get_checkpoint_path(self, run_id: str) -> str | None:
        """Return the folder that holds a run's checkpoint, or None if runs are not saved."""
        return self.get_run_path(run_id) if self._save_runs else None

    def get_checkpoint_filename(self) -> str:
        """Return the name of the checkpoint within its folder."""
        return self._checkpoint_filename

    def get_checkpoints(self, run_id: str, suffix: str = ".ckpt") -> list[str]:
        """Return the files of a run whose names end in `suffix`, sorted."""
        files = self.fs.find(self.get_localized_path(self.get_run_path(run_id)), maxdepth=1)
        return sorted(name for name in files if name.endswith(suffix))

    def get_logs_subdir(self) -> str:
        """Return the name of the folder for logs within a run."""
        return "logs"

    def get_logs_path(self, run_id: str) -> str | None:
        """Return the folder for a run's logs, or None if runs are not saved."""
        return posixpath.join(self.get_run_path(run_id), self.get_logs_subdir()) if self._save_runs else None

    def exists(self, path: PathLike) -> bool:
        """Return whether there is a file or folder at `path`."""
        return bool(self.fs.exists(self.get_localized_path(path)))

    def read(self, path: PathLike) -> bytes:
        """Return the contents of a file."""
        fs, path = self.fs, self.get_localized_path(path)
        while isinstance(fs, CachingFileSystem):  # its copy may be older than what another process wrote
            fs = fs.fs
        try:
            return bytes(fs.cat_file(path))
        except FileNotFoundError:
            if not fs.exists(_aside(path)):
                raise
            return bytes(fs.cat_file(_aside(path)))  # its writer died in `_move_over`

    def write_text(self, path: PathLike, text: str) -> None:
        """Write `text` to a file as UTF-8, atomically, making its folder if need be."""
        self._write(path, text.encode())

    def is_parquet_dataset(self, path: PathLike) -> bool:
        """Return whether `path` is a Parquet file, or a folder of one or more."""
        try:
            return bool(self._open_parquet(path).files)
        except (FileNotFoundError, pa.ArrowInvalid):
            return False

    def get_parquet_dataset(self, path: PathLike) -> "ParquetDataset":
        """Return pyarrow's view of the committed Parquet files at `path`."""
        from roundel._data.files.parquet import parquet_dataset

        return parquet_dataset(self.fs, self.get_localized_path(path))

    def sync_fn(self, run_id: str) -> Callable[[PathLike], None]:
        """Return a function that copies the contents of a local folder into a run's."""
        return functools.partial(self._copy_in, self.get_run_path(run_id))

    def to_remote(self, run_id: str, dataset_idx: int | None) -> SimpleNamespace:
        """Return a run's paths and its `sync` function, as an object that can be sent to workers."""
        return SimpleNamespace(
            train_data_path=self.get_train_data_path(dataset_idx),
            val_data_path=self.get_val_data_path(dataset_idx),
            test_data_path=self.get_test_data_path(dataset_idx),
            saving_runs=self.saving_runs(),
            runs_path=self.get_runs_path(),
            run_path=self.get_run_path(run_id),
            checkpoint_path=self.get_checkpoint_path(run_id),
            logs_path=self.get_logs_path(run_id),
            checkpoint_filename=self.get_checkpoint_filename(),
            logs_subdir=self.get_logs_subdir(),
            get_local_output_dir=tempfile.TemporaryDirectory,
            sync=self.sync_fn(run_id),
        )

    def _open_parquet(self, path: PathLike) -> Any:
        from pyarrow.dataset import dataset

        return dataset(self.get_localized_path(path), filesystem=self.fs, partitioning="hive")

    def _copy_in(self, target: str, folder: PathLike) -> None:
        if not os.path.isdir(folder):
            raise NotADirectoryError(f"{os.fspath(folder)} is not a folder")
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self._write(posixpath.join(target, file.relative_to(folder).as_posix()), file.read_bytes())

    def _write(self, path: PathLike, data: bytes) -> None:
        """Replace a file, so that a reader sees all of the old contents or all of the new."""
        fs, target = self.fs, self.get_localized_path(path)
        folder = posixpath.dirname(target)
        self._make_folder(folder)
        is_local = isinstance(fs, LocalFileSystem)  # older fsspec moves even local files by copying them
        if not is_local and type(fs).mv is fsspec.AbstractFileSystem.mv:
            # Object stores cannot rename, and need not: an object appears only when it is complete.
            fs.pipe_file(target, data)
            return
        partial = posixpath.join(folder, _PARTIAL + uuid.uuid4().hex)
        try:
            with fs.open(partial, "wb") as file:
                file.write(data)
                if is_local:
                    file.flush()
                    os.fsync(file.fileno())
            if is_local:
                os.replace(partial, target)
            else:
                _move_over(fs, partial, target)
        except BaseException:
            self._remove(partial)
            raise

    def _make_folder(self, folder: str) -> None:
        self.fs.makedirs(folder, exist_ok=True)

    def _remove_leftovers(self, folder: str) -> None:
        """Remove what killed writers have left in `folder`."""
        with contextlib.suppress(Exception):
            for path in self.fs.ls(self.get_localized_path(folder), detail=False):
                if posixpath.basename(path).startswith(_PARTIAL):
                    self.fs.rm_file(path)

    def _remove(self, path: str) -> None:
        """Remove a temporary file if that can be done, never hiding the error being handled."""
        with contextlib.suppress(Exception):
            self.fs.rm_file(self.get_localized_path(path))


class LocalStore(FilesystemStore):
    """A store on the driver's file system. The workers need not see it."""

    __module__ = _PUBLIC_MODULE


class HDFSStore(FilesystemStore):
    """A store on HDFS, at `hdfs://host:port/path`, or at `hdfs:///path` or `/path` on the default name node.

    `host` and `port` replace those in the path. `driver` has no effect: pyarrow has only libhdfs.
    """

    __module__ = _PUBLIC_MODULE

    def __init__(
        self,
        prefix_path: PathLike,
        host: str | None = None,
        port: int | None = None,
        user: str | None = None,
        kerb_ticket: str | None = None,
        driver: str = "libhdfs",
        extra_conf: Mapping[str, str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        parts = re.fullmatch(r"(?:hdfs://([^/:]*)(?::(\d+))?)?(/.*)", os.fspath(prefix_path))
        if parts is None:
            raise ValueError(
                f"prefix_path must be hdfs://host:port/path, hdfs:///path or /path, not {prefix_path!r}"
            )
        host, number = host or parts[1] or "", port or parts[2]
        self._origin = f"hdfs://{host or 'default'}:{number}" if number else f"hdfs://{host}"
        super().__init__(self._origin + parts[3], *args, **kwargs)
        given = {"user": user, "kerb_ticket": kerb_ticket, "extra_conf": extra_conf}
        self._storage_options |= {name: value for name, value in given.items() if value is not None}

    def get_full_path(self, path: PathLike) -> str:
        """Return `path` as a URL; a plain path is on this store's name node."""
        path = os.fspath(path)
        return self._origin + path if path.startswith("/") else super().get_full_path(path)


class DBFSLocalStore(FilesystemStore):
    """A store on the Databricks file system, reached through its mount at `/dbfs`."""

    __module__ = _PUBLIC_MODULE
    _checkpoint_filename = "checkpoint.tf"

    def __init__(self, prefix_path: PathLike, *args: Any, **kwargs: Any) -> None:
        if not self.matches_dbfs(prefix_path):
            forms = ", ".join(f"{prefix}x" for prefix in _DBFS_PREFIXES)
            raise ValueError(f"prefix_path must be a DBFS path ({forms}), not {os.fspath(prefix_path)!r}")
        super().__init__(self.normalize_path(prefix_path), *args, **kwargs)

    @staticmethod
    def matches_dbfs(path: PathLike) -> bool:
        """Return whether `path` is one of the spellings of a DBFS path."""
        path = os.fspath(path)
        return path.startswith(_DBFS_PREFIXES) and not path.startswith("dbfs://")

    @staticmethod
    def normalize_path(path: PathLike) -> str:
        """Return a DBFS path as `/dbfs/...`, and any other path as it is."""
        path = os.fspath(path)
        if not DBFSLocalStore.matches_dbfs(path):
            return path
        return "/dbfs/" + path.removeprefix(next(filter(path.startswith, _DBFS_PREFIXES)))

    def get_localized_path(self, path: PathLike) -> str:
        """Return `path` as a local path under `/dbfs`."""
        return super().get_localized_path(self.normalize_path(path))

    def _make_folder(self, folder: str) -> None:
        if not os.path.isdir("/dbfs"):
            raise FileNotFoundError(
                "DBFS is not mounted at /dbfs here, so its files would go to the local disk"
            )
        super()._make_folder(folder)


def _is_on_databricks() -> bool:
    return "DATABRICKS_RUNTIME_VERSION" in os.environ


def _move_over(fs: fsspec.AbstractFileSystem, source: str, target: str) -> None:
    """Rename onto a file that may exist. Some file systems raise at that, and some do nothing in silence."""

    def move(source: str, target: str) -> None:
        fs.mv(source, target)
        fs.invalidate_cache()
        if fs.exists(source):
            raise OSError(f"the file system did not rename {source} to {target}")

    aside = _aside(target)
    try:
        move(source, target)
    except Exception:
        if not fs.exists(target):
            raise
        if fs.exists(aside):
            fs.rm_file(aside)
        move(target, aside)
        try:
            move(source, target)
        except Exception:
            move(aside, target)
            raise
    if fs.exists(aside):
        fs.rm_file(aside)


def _aside(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, _PREVIOUS + name)


def _indexed(path: str, index: int | None) -> str:
    return path if index is None else f"{path}.{index}"


def _inside(name: str, path: str) -> str:
    """Check that a relative path stays inside the folder that it is joined to."""
    if not isinstance(path, str) or "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f"{name} must be a name or a relative path inside the store, not {path!r}")
    return path

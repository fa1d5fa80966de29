"""Folders that hold more than their table's rows: deleted or overwritten ones, or those of failed tasks."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_ICEBERG_LOG, _STREAM_LOG = "metadata", "_spark_metadata"
_ICEBERG_FILE = re.compile(r"v?[0-9]+([-.].*)?\.metadata\.json(\.gz)?|version-hint\.text")
_STAGING = re.compile(r"_temporary|\.spark-staging-.*|\.hive-staging.*|__magic.*")
_SCHEME = re.compile(r"\w+:")
_MARKERS = (*_LOGS, _ICEBERG_LOG, _STREAM_LOG)


def _name_of(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))


class Commits:
    """Tells which files of one file system hold current rows. It asks about each folder only once."""

    def __init__(self, filesystem: Any) -> None:
        from fsspec.archive import AbstractArchiveFileSystem
        from fsspec.implementations.local import LocalFileSystem

        self._filesystem = filesystem
        self._is_local = isinstance(filesystem, LocalFileSystem)
        self._has_root = isinstance(filesystem, AbstractArchiveFileSystem)  # whose name is empty
        self._logs: dict[str, frozenset[str] | None] = {}  # By folder, the files of the stream that it is in.
        self._real_folders: dict[str, str] = {}

    @property
    def met_a_stream(self) -> bool:
        return any(log is not None for log in self._logs.values())

    def has(self, path: str, is_link: bool = False) -> bool:
        """Whether a file is part of its table. Raises ValueError if only that table's library can tell."""
        places = {path}
        if self._is_local:
            folder, name = posixpath.split(path)
            if folder not in self._real_folders:
                self._real_folders[folder] = os.path.realpath(folder)
            real = os.path.realpath(path) if is_link else posixpath.join(self._real_folders[folder], name)
            places = {path if "/../" not in path else real, real}
        logs = [(self.enter(posixpath.dirname(place)), _name_of(place)) for place in sorted(places)]
        return all(log is None or name in log for log, name in logs)

    def enter(self, folder: str, names: Collection[str] | None = None) -> frozenset[str] | None:
        """Check a folder and those above it. Its entries' `names` save asking for each marker."""
        folder = folder.rstrip("/") or folder
        if folder not in self._logs:
            parent = posixpath.dirname(folder)
            # Above a URL's host or a bucket there is nothing of the same store.
            is_top = parent == folder or _SCHEME.fullmatch(parent) or not (parent or self._has_root)
            inherited = None if is_top else self.enter(parent)
            own = self._inspect(folder, names)
            self._logs[folder] = inherited if own is None else own
        return self._logs[folder]

    def _inspect(self, folder: str, names: Collection[str] | None) -> frozenset[str] | None:
        if _STAGING.fullmatch(_name_of(folder)):
            raise ValueError(
                f"{self._shown(folder)} holds output that its job has not committed: leave it out, as a "
                "path to the table's folder does"
            )
        found = [m for m in _MARKERS if (self._is_folder(folder, m) if names is None else m in names)]
        table = next((_LOGS[marker] for marker in found if marker in _LOGS), None)
        if table is None and _ICEBERG_LOG in found and self._is_iceberg(folder):
            table = "an Iceberg"
        if table:
            raise ValueError(
                f"{self._shown(folder)} is {table} table, whose files can hold deleted rows: "
                f"{'open it with Spark' if 'Hudi' in table else 'give that folder alone'}, and not its files"
            )
        return self._streamed_files(folder) if _STREAM_LOG in found else None

    def _is_folder(self, folder: str, name: str) -> bool:
        """A reader need not have the right to look above its files, and each store has its own error."""
        with contextlib.suppress(Exception):
            return bool(self._filesystem.isdir(posixpath.join(folder, name)))
        return False

    def _is_iceberg(self, folder: str) -> bool:
        with contextlib.suppress(OSError):
            paths = self._filesystem.ls(posixpath.join(folder, _ICEBERG_LOG), detail=False)
            return any(_ICEBERG_FILE.fullmatch(_name_of(path)) for path in paths)
        return False

    def _streamed_files(self, folder: str) -> frozenset[str]:
        """The names that a file sink's log lists. They are unique, and hold if the folder has moved."""
        log = posixpath.join(folder, _STREAM_LOG)
        try:
            names = map(_name_of, self._filesystem.ls(log, detail=False))
            batches = {int(name.partition(".")[0]): name for name in sorted(names) if _is_batch(name)}
            # A compacted batch repeats all before it.
            first = max((number for number, name in batches.items() if "." in name), default=0)
            files = set()
            for number in range(first, max(batches, default=-1) + 1):
                text = self._filesystem.cat_file(posixpath.join(log, batches.get(number, str(number))))
                version, *lines = text.decode().splitlines()
                if version != "v1":
                    raise ValueError(f"batch {number} has the version {version[:20]!r}")
                for entry in map(json.loads, lines):
                    name = unquote(_name_of(entry["path"]))
                    files.add(name) if entry["action"] == "add" else files.discard(name)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self._shown(folder)} was written by a Spark streaming query, and its {_STREAM_LOG}, "
                f"which says what has been committed, cannot be read: {error!r}"
            ) from error
        return frozenset(files)

    def _shown(self, path: str) -> str:
        return path if self._is_local else without_secrets(self._filesystem.unstrip_protocol(path))


def check_dataset(dataset: Any) -> None:
    """pyarrow lists a folder without its log. A table's own library gives a file system of its own."""
    from fsspec.implementations.arrow import ArrowFSWrapper
    from fsspec.implementations.local import LocalFileSystem

    for child in getattr(dataset, "children", ()):
        check_dataset(child)
    arrow, root = getattr(dataset, "filesystem", None), ""
    while arrow is not None and arrow.type_name == "subtree":
        arrow, root = arrow.base_fs, arrow.base_path + root
    if arrow is None or (hasattr(arrow, "handler") and not hasattr(arrow.handler, "fs")):
        return
    if hasattr(arrow, "handler"):
        filesystem = arrow.handler.fs
    else:
        filesystem = LocalFileSystem() if arrow.type_name == "local" else ArrowFSWrapper(arrow)
    commits, is_local = Commits(filesystem), isinstance(filesystem, LocalFileSystem)
    for name in dataset.files:
        path = os.path.abspath(root + name) if is_local else root + name
        if not commits.has(path, is_local and os.path.islink(path)):
            raise ValueError(
                f"the dataset has {path}, which its Spark streaming query has not committed: pass the "
                f"folder's path, which is read by its {_STREAM_LOG}"
            )


def _is_batch(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+(\.compact)?", name))


def without_secrets(url: str) -> str:
    return re.sub(r"(?<=://)[^/@]*@", "", url).partition("?")[0] if "://" in url else url

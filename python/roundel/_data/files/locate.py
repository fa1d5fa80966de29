"""From paths, folders, globs and URLs to a list of files of one format."""

import contextlib
import errno
import glob
import hashlib
import os
import posixpath
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from roundel._data.files.commits import Commits, without_secrets


class Format(Enum):
    PARQUET = "Parquet"
    IPC = "Arrow IPC"
    CSV = "CSV"


_SUFFIXES = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), Format.PARQUET),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), Format.IPC),
    **dict.fromkeys((".csv", ".tsv"), Format.CSV),
}
_MAGIC = {b"PAR1": Format.PARQUET, b"ARROW1": Format.IPC, b"\xff\xff\xff\xff": Format.IPC}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_TEXT_SUFFIXES = ("", ".txt", ".dat", ".data", ".tab", ".psv")
_NOTES = re.compile(r"(readme|licen[cs]e|notice|changelog)(\.\w+)?|.*\.(md|rst|pdf|crc)", re.IGNORECASE)
_FINGERPRINT_BYTES = 4096


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    size: int
    partition: dict[str, str]  # From folders named key=value, as Spark and Hive write them.
    is_chosen: bool = False  # By a glob, which may have left out some such folders.

    @property
    def protocol(self) -> str:
        protocol = self.filesystem.protocol
        return str(protocol if isinstance(protocol, str) else protocol[0])

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    @property
    def name(self) -> str:
        """For messages."""
        return self.path if self.is_local else without_secrets(self.filesystem.unstrip_protocol(self.path))

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(posixpath.splitext(self.name.lower())[1])

    @property
    def suffix(self) -> str:
        stem, suffix = posixpath.splitext(self.name.lower())
        return posixpath.splitext(stem)[1] if self.compression else suffix

    def open(self) -> pa.NativeFile:
        if self.is_local:
            return pa.OSFile(os.fsencode(self.path))
        # fsspec's read-ahead would fetch the columns that nobody chose.
        return pa.PythonFile(self.filesystem.open(self.path, "rb", cache_type="none"), "r")

    def identity(self) -> str:
        """Equal on ranks that mean the same file. One local path can be another file on each host."""
        if not self.is_local:
            return str(self.filesystem.unstrip_protocol(self.path))
        with self.named_in_errors(), self.open() as stream:
            places = (0, self.size // 2, max(self.size - _FINGERPRINT_BYTES, 0))
            sample = b"".join(stream.read_at(_FINGERPRINT_BYTES, place) for place in places)
        return f"{self.path} {self.size} {zlib.crc32(sample)}"

    def stamp(self) -> tuple[int, int] | None:
        """Equal on ranks that see one and the same local file. Copies may have any."""
        return ((found := os.stat(self.path)).st_ino, found.st_mtime_ns) if self.is_local else None

    def digest(self) -> str:
        digest = hashlib.sha256()
        with self.named_in_errors(), self.open() as stream:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
        return digest.hexdigest()

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (OSError, ValueError, pa.ArrowException) as error:
            if isinstance(error, OSError) and error.errno:
                raise OSError(error.errno, f"cannot read {self.name}: {os.strerror(error.errno)}") from error
            # Arrow reports damaged contents as an OSError too, but without a number.
            raise ValueError(f"cannot read {self.name}: {error}") from error


def _is_hidden(relative: str) -> bool:
    """Such as _SUCCESS, _temporary/, checksums, and a file that Hadoop is still copying."""
    parts = relative.split("/")
    is_copy = relative.endswith("._COPYING_")
    return is_copy or any(
        part.startswith(".") or (part.startswith("_") and "=" not in part) for part in parts
    )


def _file(filesystem: Any, info: dict[str, Any], root: str, is_chosen: bool) -> File:
    folders = posixpath.relpath(info["name"], root or ".").split("/")[:-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    size = filesystem.size(info["name"]) if info.get("islink") else info["size"]
    partition = {unquote(key): unquote(value) for key, value in pairs}
    return File(filesystem, info["name"], size or 0, partition, is_chosen)


def _walk(filesystem: Any, folder: str, commits: Commits) -> Iterator[dict[str, Any]]:
    """The visible, committed files below a folder. Unlike fsspec's find(), this follows links."""
    listing = (i for i in filesystem.ls(folder, detail=True) if i["name"].rstrip("/") != folder.rstrip("/"))
    entries = {posixpath.basename(info["name"].rstrip("/")): info for info in listing}
    commits.enter(folder, entries)
    for name, info in sorted(entries.items()):
        if _is_hidden(name):
            continue
        if info["type"] == "directory" or (info.get("islink") and filesystem.isdir(info["name"])):
            yield from _walk(filesystem, info["name"], commits)
        elif commits.has(info["name"], bool(info.get("islink"))):
            yield info


def _below(filesystem: Any, folder: str, root: str, commits: Commits) -> list[File]:
    """A folder may have notes beside its data. Any other file may hold rows, or be a backup of some."""
    files = [_file(filesystem, info, root, folder != root) for info in _walk(filesystem, folder, commits)]
    data, others = [], []
    for file in sorted(files, key=lambda file: file.path):
        if file.suffix in _SUFFIXES or (not file.suffix and _format_by_content(file)):
            data.append(file)
        elif not _NOTES.fullmatch(posixpath.basename(file.path)):
            others.append(file)
    if data and others:
        warnings.warn(
            f"skipped {len(others)} file(s) whose suffix is not a table's, such as {others[0].name}; "
            "give a glob or a list to say which files hold the rows",
            stacklevel=1,
        )
    return data or others


def expand(filesystem: Any, path: str, commits: Commits) -> list[File]:
    """The files that a file's name, a folder or a glob stands for."""
    files = []
    if filesystem.isfile(path):  # Before any glob, since real names have brackets too.
        info = filesystem.info(path)
        if commits.has(path, bool(info.get("islink"))):
            files = [_file(filesystem, {**info, "name": path}, posixpath.dirname(path), False)]
    elif filesystem.isdir(path):
        files = _below(filesystem, path, path, commits)
    elif glob.has_magic(path):
        root = posixpath.dirname(re.split(r"[*?\[]", path)[0])
        for match, info in sorted(filesystem.glob(path, detail=True).items()):
            if _is_hidden(posixpath.relpath(match, root or ".")):
                continue
            is_link = bool(info.get("islink"))
            if info["type"] != "directory" and not (is_link and filesystem.isdir(match)):
                files += [_file(filesystem, info, root, True)] if commits.has(match, is_link) else []
            elif is_link or "**" not in path:  # That pattern matches a real folder's files too.
                files += _below(filesystem, match, root, commits)
    return files


def _files_at(urls: Iterable[str], options: Mapping[str, Any]) -> Iterator[File]:
    from fsspec.core import url_to_fs  # Slow to import, and most shards come from no file.

    known: dict[Any, Commits] = {}
    uncommitted = None
    is_empty = True
    for url in urls:
        filesystem, path = url_to_fs(url, **options)
        if filesystem not in known:
            filesystem.invalidate_cache()
            known[filesystem] = Commits(filesystem)
        files = expand(filesystem, path, known[filesystem])
        if not files and known[filesystem].met_a_stream and filesystem.exists(path):
            uncommitted = url  # A list of a stream's files, or of its folders, may have a failed task's.
        elif not files:
            raise FileNotFoundError(
                errno.ENOENT, "there are no data files at this path", without_secrets(url)
            )
        is_empty &= not files
        yield from files
    if is_empty:
        raise ValueError(
            f"{without_secrets(uncommitted or '')} has nothing that its Spark streaming query has committed, "
            "which _spark_metadata lists"
        )


def _format_by_content(file: File) -> Format | None:
    with file.named_in_errors(), file.open() as stream:
        start = stream.read(8)
    return next((format for magic, format in _MAGIC.items() if start.startswith(magic)), None)


def format_of(file: File, as_text: bool = False) -> Format:
    format = _SUFFIXES.get(file.suffix) or _format_by_content(file)
    if format is None and not as_text and file.suffix not in _TEXT_SUFFIXES:
        raise ValueError(f"cannot read {file.name}: it is not Parquet, Arrow IPC or CSV")
    return format or Format.CSV


def locate(paths: Any, as_text: bool, options: Mapping[str, Any]) -> tuple[list[File], Format]:
    """The files in order, each once."""
    urls = map(os.fspath, paths if isinstance(paths, list | tuple) else [paths])
    files = list({(file.protocol, file.path): file for file in _files_at(urls, options)}.values())
    by_format = {format_of(file, as_text): file for file in reversed(files)}
    if len(by_format) > 1:
        kinds = " and ".join(f"{file.name} is {format.value}" for format, file in by_format.items())
        raise ValueError(f"the files must have one format, but {kinds}")
    return files, next(iter(by_format))

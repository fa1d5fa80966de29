"""From paths, folders, globs and URLs to a list of files of one format."""

import contextlib
import errno
import glob
import os
import posixpath
import re
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any
from urllib.parse import unquote

import pyarrow as pa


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
        return self.path if self.is_local else _without_secrets(self.filesystem.unstrip_protocol(self.path))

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


def _without_secrets(url: str) -> str:
    return re.sub(r"(?<=://)[^/@]*@", "", url).partition("?")[0] if "://" in url else url


def is_path(data: object) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike)


def _is_hidden(relative: str) -> bool:
    """Such as _SUCCESS, _temporary/ and checksums."""
    return any(part.startswith((".", "_")) and "=" not in part for part in relative.split("/"))


def _file(filesystem: Any, info: dict[str, Any], root: str) -> File:
    folders = posixpath.relpath(info["name"], root or ".").split("/")[:-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    size = filesystem.size(info["name"]) if info.get("islink") else info["size"]
    return File(filesystem, info["name"], size or 0, {unquote(key): unquote(value) for key, value in pairs})


def _walk(filesystem: Any, folder: str) -> Iterator[dict[str, Any]]:
    """The visible files below a folder. Unlike fsspec's find(), this follows links."""
    for info in sorted(filesystem.ls(folder, detail=True), key=lambda info: info["name"]):
        name = posixpath.basename(info["name"].rstrip("/"))
        if name in ("_delta_log", ".hoodie") or name.endswith(".metadata.json"):
            raise ValueError(
                f"{folder} belongs to a Delta, Hudi or Iceberg table, whose files can hold deleted rows: "
                "open the table with Spark or with its own library, and pass that"
            )
        if _is_hidden(name) or info["name"].rstrip("/") == folder.rstrip("/"):
            continue
        if info["type"] == "directory" or (info.get("islink") and filesystem.isdir(info["name"])):
            yield from _walk(filesystem, info["name"])
        else:
            yield info


def _below(filesystem: Any, folder: str, root: str) -> list[File]:
    """A folder may have notes beside its data. Any other file may hold rows, or be a backup of some."""
    files = [_file(filesystem, info, root) for info in _walk(filesystem, folder)]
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


def _expand(url: str) -> list[File]:
    from fsspec.core import url_to_fs  # Slow to import, and most shards come from no file.

    filesystem, path = url_to_fs(url)
    filesystem.invalidate_cache()
    files = []
    if filesystem.isfile(path):  # Before any glob, since real names have brackets too.
        files = [File(filesystem, path, filesystem.size(path) or 0, {})]
    elif filesystem.isdir(path):
        files = _below(filesystem, path, path)
    elif glob.has_magic(path):
        root = posixpath.dirname(re.split(r"[*?\[]", path)[0])
        for match, info in sorted(filesystem.glob(path, detail=True).items()):
            if _is_hidden(posixpath.relpath(match, root or ".")):
                continue
            if info["type"] != "directory":
                files.append(_file(filesystem, info, root))
            elif "**" not in path:  # That pattern matches the folder's files too.
                files += _below(filesystem, match, root)
    if not files:
        raise FileNotFoundError(errno.ENOENT, "there are no data files at this path", _without_secrets(url))
    return files


def _format_by_content(file: File) -> Format | None:
    with file.named_in_errors(), file.open() as stream:
        start = stream.read(8)
    return next((format for magic, format in _MAGIC.items() if start.startswith(magic)), None)


def _format_of(file: File) -> Format:
    format = _SUFFIXES.get(file.suffix) or _format_by_content(file)
    if format is None and file.suffix not in _TEXT_SUFFIXES:
        raise ValueError(f"cannot read {file.name}: it is not Parquet, Arrow IPC or CSV")
    return format or Format.CSV


def locate(paths: Any) -> tuple[list[File], Format]:
    """The files in order, each once."""
    urls = map(os.fspath, paths if isinstance(paths, list | tuple) else [paths])
    files = list({(file.protocol, file.path): file for url in urls for file in _expand(url)}.values())
    by_format = {_format_of(file): file for file in reversed(files)}
    if len(by_format) > 1:
        kinds = " and ".join(f"{file.name} is {format.value}" for format, file in by_format.items())
        raise ValueError(f"the files must have one format, but {kinds}")
    return files, next(iter(by_format))

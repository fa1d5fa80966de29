"""Delta and Iceberg tables. Their own libraries say which files and rows are current."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from typing import Any

from roundel._data.files.commits import without_secrets
from roundel._data.files.stated import Located
from roundel._data.tables import delta, iceberg, options
from roundel._data.tables.snapshot import Snapshot


def snapshot_of(data: Any) -> Snapshot | None:
    """The version that a table's object has, or the latest at a table's path. None for anything else."""
    packages = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    if ("deltalake", "DeltaTable") in packages:
        with _named(data.table_uri, "deltalake"):
            return delta.snapshot(data)
    if ("pyiceberg", "Table") in packages:
        with _named(data.location(), "pyiceberg"):
            return iceberg.snapshot(data)
    path, given = (data.path, data.options) if isinstance(data, Located) else (data, {})
    return _at(os.fspath(path), dict(given)) if isinstance(path, str | os.PathLike) else None


def _at(url: str, given: dict[str, Any]) -> Snapshot | None:
    from fsspec.core import url_to_fs

    filesystem, path = url_to_fs(url, **options.for_fsspec(given))
    filesystem.invalidate_cache()
    url = path if "file" in filesystem.protocol else url.rstrip("/")
    if _is_folder(filesystem, posixpath.join(path, "_delta_log")):
        with _named(url, "deltalake"):
            return delta.snapshot(delta.open_table(url, options.for_delta(given)))
    log = posixpath.join(path, "metadata")
    names = (
        [*map(posixpath.basename, filesystem.ls(log, detail=False))] if _is_folder(filesystem, log) else []
    )
    if url.endswith(iceberg.SUFFIX) or any(map(iceberg.VERSION.fullmatch, names)):
        with _named(url, "pyiceberg"):
            return iceberg.snapshot(iceberg.open_table(url, names, options.for_iceberg(given)))
    return None


def _is_folder(filesystem: Any, path: str) -> bool:
    """Whatever fails here fails again, with its cause, when the files are listed."""
    with contextlib.suppress(Exception):
        return bool(filesystem.isdir(path))
    return False


@contextlib.contextmanager
def _named(url: str, library: str) -> Iterator[None]:
    table = f"{without_secrets(url)} is {'a Delta' if library == 'deltalake' else 'an Iceberg'} table"
    try:
        yield
    except ImportError as error:
        raise ValueError(f"{table}, which is read with {library}: install that ({error})") from error
    except Exception as error:  # each library has its own classes
        raise ValueError(f"{table} that cannot be read: {error}") from error

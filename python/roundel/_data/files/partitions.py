"""The columns that folders named key=value make."""

import contextlib
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from roundel._data.files.locate import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_NULL_AMONG_VALUES = "NULL"  # As DuckDB has written it.
_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9:]+"
_ZONE = r"(Z|[+-][0-9]{2}:?[0-9]{2})"
# How Spark and pyarrow spell values in folders' names. The first pattern that fits them all decides.
_TYPES = {
    r"-?[0-9]+": pa.int64(),
    r"-?([0-9]+(\.[0-9]*)?(e[+-]?[0-9]+)?|inf(inity)?|nan)": pa.float64(),
    r"true|false": pa.bool_(),
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}": pa.date32(),
    _TIME + r"(\.[0-9]{1,6})?": pa.timestamp("us"),
    _TIME + r"(\.[0-9]{1,9})?": pa.timestamp("ns"),
    _TIME + r"(\.[0-9]{1,6})?" + _ZONE: pa.timestamp("us", "UTC"),
    _TIME + r"(\.[0-9]{1,9})?" + _ZONE: pa.timestamp("ns", "UTC"),
}


def _typed(names: list[str], was_text: Callable[[], bool]) -> pa.Array:
    text = pa.array(names, pa.string())
    spelt = [name for name in names if name != _NULL_AMONG_VALUES]
    type = next((t for form, t in _TYPES.items() if all(re.fullmatch(form, n, re.I) for n in spelt)), None)
    if spelt and type is not None:
        with contextlib.suppress(pa.ArrowInvalid):  # Integers past 64 bits would be rounded as floats.
            values = pa.array([name if name != _NULL_AMONG_VALUES else None for name in names]).cast(type)
            is_padded = pa.types.is_integer(type) and any(str(int(name)) != name for name in spelt)
            # Folders such as 7 and 007 must stay apart.
            if not is_padded or (len(values.unique()) == len(values) and not was_text()):
                return values
    return text.dictionary_encode() if names else pa.nulls(0)


class Partition:
    def __init__(self, names: Collection[str], was_text: Callable[[], bool]) -> None:
        self._places = {name: place for place, name in enumerate(sorted(set(names) - {_NULL}))}
        self._values = _typed(list(self._places), was_text)

    def column(self, name: str, rows: int) -> pa.Array:
        value = self._values.take(pa.array([self._places.get(name)], pa.int32()))
        return value.take(np.zeros(rows, np.int8))


def _names_beside(files: Iterable[File]) -> dict[str, set[str]]:
    """By key, the values of the files' folders and of those beside them, which a glob may leave out."""
    names: dict[str, set[str]] = {}
    listed = set()
    for file in files:
        folder = posixpath.dirname(file.path)
        keys = set(file.partition)
        for key, value in file.partition.items():
            names.setdefault(key, set()).add(value)
        while keys and file.is_chosen:
            folder, name = posixpath.split(folder)
            if (key := unquote(name.partition("=")[0])) in keys and "=" in name:
                keys.remove(key)
                if folder not in listed:
                    listed.add(folder)
                    names[key].update(_values_in(file, folder, key))
    return names


def _values_in(file: File, folder: str, key: str) -> list[str]:
    with contextlib.suppress(OSError):
        entries = file.filesystem.ls(folder, detail=True)
        folders = (e["name"].rstrip("/") for e in entries if e["type"] == "directory" or e.get("islink"))
        pairs = (posixpath.basename(name).partition("=") for name in folders)
        return [unquote(value) for name, sign, value in pairs if sign and unquote(name) == key]
    return []


def partitions_of(
    files: Sequence[File], alike: Sequence[File], was_text: Callable[[str], bool]
) -> dict[str, Partition]:
    """The files that are `alike` help to decide the types, and `was_text` tells what the writer had."""
    first = files[0]
    for file in files:
        if file.partition.keys() != first.partition.keys():
            raise ValueError(
                f"the columns differ: the folders of {first.name} give {list(first.partition)} "
                f"and those of {file.name} give {list(file.partition)}"
            )
    names = _names_beside([*files, *alike])
    return {key: Partition(names[key], lambda key=key: was_text(key)) for key in first.partition}  # type: ignore[misc]

"""Saved estimators and models: a zip file with plain parameters as JSON, and the framework's own files."""

import glob
import io
import json
import posixpath
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeVar

from roundel._fit.parameters.fields import Parameterized, parameters_of
from roundel._fit.stores.store import PathLike, Store

FORMAT = 2
_INDEX = "parameters.json"

T = TypeVar("T", bound="Saveable")


class Saveable(Parameterized, ABC):
    """Gives a dataclass of parameters `save` and `load`."""

    _saved_as: str  # the kind of object, which a subclass keeps

    @staticmethod
    @abstractmethod
    def _freeze(values: Mapping[str, Any], include_optimizer: bool) -> dict[str, bytes]:
        """Return files that hold the parameters which JSON cannot."""

    @staticmethod
    @abstractmethod
    def _thaw(files: Mapping[str, bytes]) -> dict[str, Any]:
        """Undo `_freeze`."""

    def save(self, path: PathLike, overwrite: bool = False, include_optimizer: bool = True) -> None:
        """Write one file, atomically, to a path or an fsspec URL. `store` and `backend` are left out.

        A model without its optimizer's state predicts the same, from a file that may be a third of the size.
        """
        store = Store.create(path)
        if not overwrite and store.exists(path):
            raise FileExistsError(f"{path} exists; give overwrite=True to replace it")
        values = {name: getattr(self, name) for name in parameters_of(type(self))}
        store._write(path, self._pack(values, include_optimizer))

    @classmethod
    def load(cls: type[T], path: PathLike) -> T:
        """Read what `save` or a Spark ML stage wrote. This runs pickled code, so load only what you trust."""
        store = Store.create(path)
        folder = store.get_localized_path(path)
        packed = _read_stage(store.fs, folder) if store.fs.isdir(folder) else store.read(path)
        return cls(**cls._unpack(packed, path))

    @classmethod
    def _pack(cls, values: Mapping[str, Any], include_optimizer: bool = True) -> bytes:
        declared = parameters_of(cls)
        if not include_optimizer and "history" not in declared:
            raise ValueError(
                "an estimator needs its optimizer: include_optimizer=False is for a fitted model"
            )
        values = {name: value for name, value in values.items() if declared[name].saved and value is not None}
        plain = {name: value for name, value in values.items() if _is_json(value)}
        index = {"format": FORMAT, "class": cls._saved_as, "parameters": plain}
        files = cls._freeze(
            {name: value for name, value in values.items() if name not in plain}, include_optimizer
        )
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, contents in {_INDEX: json.dumps(index, indent=1).encode(), **files}.items():
                archive.writestr(name, contents)
        return packed.getvalue()

    @classmethod
    def _unpack(cls, packed: bytes, path: PathLike) -> dict[str, Any]:
        try:
            with zipfile.ZipFile(io.BytesIO(packed)) as archive:
                files = {name: archive.read(name) for name in archive.namelist()}
            index = json.loads(files.pop(_INDEX))
            version = int(index["format"])
        except Exception as error:  # a damaged zip file can fail in many ways
            raise ValueError(f"cannot load {path}: it is damaged, or was not saved by Roundel") from error
        if version > FORMAT:
            raise ValueError(
                f"cannot load {path}: it has format {version}, and this release reads up to format {FORMAT}"
            )
        if index["class"] != cls._saved_as:
            raise ValueError(f"cannot load {path}: it holds a {index['class']}, not a {cls._saved_as}")
        if unknown := sorted(index["parameters"].keys() - parameters_of(cls).keys()):
            raise ValueError(f"cannot load {path}: this release of Roundel lacks its parameters {unknown}")
        try:
            return {**index["parameters"], **cls._thaw(files)}
        except (ImportError, AttributeError) as error:
            raise ValueError(f"cannot load {path}: it needs code that is not here: {error}") from error


def _read_stage(filesystem: Any, folder: str) -> bytes:
    """A stage keeps this same file in pieces, as the rows of a Parquet table."""
    import pyarrow.parquet as pq

    pieces: list[tuple[int, bytes]] = []
    for name in filesystem.glob(posixpath.join(glob.escape(folder), "data", "part-*.parquet")):
        with filesystem.open(name) as file:
            table = pq.ParquetFile(file).read(["start", "piece"])
        pieces += zip(*table.to_pydict().values(), strict=True)
    return b"".join(piece for _, piece in sorted(pieces))


def _is_json(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return value is None or type(value) in (bool, int, float, str)

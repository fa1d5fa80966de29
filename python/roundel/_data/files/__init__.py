"""Parquet, Arrow IPC and CSV files, of which each rank reads its own part."""

from roundel._data.files.columnar import IpcPart
from roundel._data.files.locate import Format, locate
from roundel._data.files.parquet import ParquetPart
from roundel._data.files.part import FilesPart
from roundel._data.files.stated import Csv, Located, is_path
from roundel._data.files.text import CsvPart
from roundel._data.schema import Columns

__all__ = ["FilesPart", "is_path", "open_files"]


def open_files(paths: object, columns: Columns) -> FilesPart:
    """Lists the files and reads none of their rows."""
    paths, options = (paths.path, paths.options) if isinstance(paths, Located) else (paths, {})
    stated = paths if isinstance(paths, Csv) else None
    files, format = locate(stated.path if stated else paths, bool(stated), options)
    if format is Format.CSV:
        return CsvPart(files, columns, stated or Csv(paths))
    return ParquetPart(files, columns) if format is Format.PARQUET else IpcPart(files, columns)

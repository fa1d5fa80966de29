"""Parquet, Arrow IPC and CSV files, of which each rank reads its own part."""

from roundel._data.files.columnar import IpcPart
from roundel._data.files.locate import Format, is_path, locate
from roundel._data.files.parquet import ParquetPart
from roundel._data.files.part import FilesPart
from roundel._data.files.text import CsvPart
from roundel._data.schema import Columns

__all__ = ["FilesPart", "is_path", "open_files"]


def open_files(paths: object, columns: Columns) -> FilesPart:
    """Lists the files and reads none of their rows."""
    files, format = locate(paths)
    if format is Format.CSV:
        return CsvPart(files, columns)
    return ParquetPart(files, columns) if format is Format.PARQUET else IpcPart(files, columns)

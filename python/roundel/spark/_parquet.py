"""The frame that a stage's `fit_on_parquet` trains on."""

from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from roundel._fit.stores.parquet import HELD_OUT, Folder
from roundel._fit.stores.store import FilesystemStore


def read_on_spark(store: FilesystemStore, folders: list[Folder], columns: list[str]) -> Any:
    """Return a DataFrame of the rows. Spark reads only the columns that are used."""

    def read(folder: Folder) -> Any:
        reader, urls = SparkSession.active().read, [folder.url]
        root = store.get_localized_path(folder.url)
        # Spark looks for a stream's log only in the very folder that it is given.
        if folder.is_streamed and folder.files[0].path != root:
            urls = [folder.url + file.path.removeprefix(root) for file in folder.files]
            reader = reader.option("basePath", _for_spark(folder.url))
        escapes = {ord(c): f"\\{c}" for c in "\\*?[]{}"}  # Spark takes a path as a pattern.
        return reader.parquet(*(_for_spark(url).translate(escapes) for url in urls))

    first, *rest = (read(folder).withColumn(HELD_OUT, sql.lit(i > 0)) for i, folder in enumerate(folders))
    return first.unionByName(rest[0], allowMissingColumns=True) if rest else first


def _for_spark(url: str) -> str:
    """Spark has its own name for S3."""
    return "s3a" + url.removeprefix("s3") if url.startswith("s3://") else url

"""The frames that `fit_on_parquet` trains on: a store's training files, and perhaps its validation files."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from roundel._data.admit import problem_of
from roundel._data.files.commits import Commits
from roundel._data.files.locate import File, Format, expand, format_of
from roundel._data.files.parquet import ParquetPart
from roundel._data.held_out import HELD_OUT, marked
from roundel._data.memory import default_limit, piece_bytes
from roundel._data.peers import Peers
from roundel._data.schema import conform, unify
from roundel._fit.stores.store import FilesystemStore


class Folder(NamedTuple):
    """One of a store's data paths."""

    url: str
    files: list[File]  # those that hold its current rows
    is_streamed: bool  # whether a Spark streaming query's log has chosen them


def locate(store: FilesystemStore, dataset_idx: int | None, validation: bool) -> list[Folder]:
    """Return the training files, and then the validation files if there are to be any."""
    urls = [store.get_train_data_path(dataset_idx), store.get_val_data_path(dataset_idx)][: 1 + validation]
    filesystem, folders = store.fs, []
    for url in urls:
        path, commits = store.get_localized_path(url), Commits(filesystem)
        files = expand(filesystem, path, commits) if filesystem.exists(path) else []
        if not files or any(format_of(file) is not Format.PARQUET for file in files):
            raise ValueError(f"fit_on_parquet found no Parquet files at {url}, or not only those")
        folders.append(Folder(url, files, commits.met_a_stream))
    return folders


def read_here(store: FilesystemStore, folders: list[Folder], columns: list[str]) -> pa.RecordBatchReader:
    """Return a stream of the rows, for local processes."""
    everything = [file for folder in folders for file in folder.files]
    parts = [ParquetPart(folder.files, columns, alike=everything) for folder in folders]
    for part in parts:
        Peers().run(part.agree(Peers()))
    common = unify((folder.url, part.whole_schema()) for folder, part in zip(folders, parts, strict=True))
    schema = common.append(pa.field(HELD_OUT, pa.bool_()))

    def batches() -> Iterator[pa.RecordBatch]:
        for held_out, part in enumerate(parts):
            for batch in part.batches(limit := default_limit(), piece_bytes(limit)):
                for field in filter(problem_of, batch.schema):
                    raise ValueError(f"column {field.name!r} {problem_of(field)}")
                yield marked(
                    pa.RecordBatch.from_arrays(conform(batch, common).columns, schema=common), bool(held_out)
                )

    return pa.RecordBatchReader.from_batches(schema, batches())

"""Parquet and Arrow IPC files, and the ways to name files."""

import io
import re

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import roundel
from roundel import Shard
from roundel._data import sources
from support.shards import as_lists, flat, numbered, whole

pytestmark = pytest.mark.oldest


def write(table, path, rows=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table.select(["id"]), path)
    elif path.suffix in (".arrow", ".arrows"):
        new = pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(table, rows)
    else:
        pq.write_table(table, path, row_group_size=rows)
    return path


def ids(data, **options):
    return Shard(data, **options).to_arrow()["id"].to_pylist()


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows", ".csv", ""])
def test_a_file_a_folder_a_glob_a_list_and_a_url(tmp_path, suffix):
    folder = tmp_path / "dätä [1] (copy)"
    paths = [write(numbered(10 * i, 10 * i + 10), folder / f"part-{i}{suffix}") for i in range(3)]
    for extra in ("_SUCCESS", f".part-0{suffix}.crc", "README.md", "LICENSE"):
        (folder / extra).write_text("not data")
    write(numbered(0, 5), folder / "_temporary" / f"part-9{suffix}")
    assert ids(paths[1]) == ids(f"file://{paths[1]}") == list(range(10, 20))
    assert ids(folder) == ids(str(tmp_path / "*" / "part-*")) == ids(paths) == list(range(30))


def test_links_are_followed(tmp_path):
    real = write(numbered(0, 3), tmp_path / "real" / "a.csv")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.csv").symlink_to(real)
    (tmp_path / "links" / "b").symlink_to(write(numbered(3, 5), tmp_path / "more" / "b.csv").parent)
    assert ids(tmp_path / "links") == list(range(5))


def test_partition_folders_are_columns(tmp_path):
    table = pa.table({"id": [0, 1, 2], "year": [2023, 2024, 2024], "city": ["New York", "Oslo", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "city"])
    assert Shard(tmp_path).to_arrow().to_pydict() == table.to_pydict()
    assert as_lists(whole(Shard(tmp_path, columns=["year"]))) == {"year": [2023, 2024, 2024]}
    assert sources.schema_of(tmp_path).names == ["id", "year", "city"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["-1.0", "0.5", "1.0E10", "2.0"], [-1, 0.5, 1e10, 2]),
        (["true"], [True]),
        (["1970-01-03", "1970-02-01"], [2, 31]),
        (["1970-01-01 00%3A00%3A02"], [2_000_000]),
        ([str(2**63 - 1)], [2**63 - 1]),
        ([str(2**70), str(2**70 + 1)], [0, 1]),  # As categories, which keep them apart.
    ],
)
def test_partition_folders_give_values_and_not_codes(tmp_path, names, expected):
    for name in names:
        write(numbered(0, 1), tmp_path / f"label={name}" / "part.parquet")
    assert whole(tmp_path)["label"].tolist() == expected


@pytest.mark.parametrize("name", ["b.txt", "b.csv.xz", "b.parquet.gzip", "part-00001"])
def test_a_file_that_may_hold_rows_is_not_skipped_in_silence(tmp_path, name):
    write(numbered(0, 3), tmp_path / "a.csv")
    (tmp_path / name).write_text("id\n3\n")
    with pytest.warns(UserWarning, match=f"skipped 1 file.*{name}"):
        assert ids(tmp_path) == [0, 1, 2]


def test_notes_are_skipped_beside_files_of_any_suffix(tmp_path):
    (tmp_path / "a.txt").write_text("id\n3\n")
    (tmp_path / "README.txt").write_text("not data")
    assert ids(tmp_path) == [3]


def test_what_pandas_wrote_comes_back(tmp_path):
    frame = pd.DataFrame({"kind": pd.Categorical(["b", "a"], ["b", "c", "a"]), "a.b": [1, 2]}, index=[7, 3])
    frame.to_parquet(tmp_path / "f.parquet")
    shard = Shard(tmp_path / "f.parquet")
    assert shard.to_arrow().to_pydict() == {"kind": ["b", "a"], "a.b": [1, 2]}
    assert [shard.categories("kind")[code] for code in whole(shard)["kind"]] == ["b", "a"]


class CountingFileSystem(MemoryFileSystem):
    protocol = "counting"
    bytes_read = 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("counting://"))

    def _open(self, path, mode="rb", **options):
        class Counted(io.BytesIO):
            def read(self, size=-1):
                data = super().read(size)
                CountingFileSystem.bytes_read += len(data)
                return data

        return Counted(self.store[self._strip_protocol(path)].getvalue())


@pytest.mark.parametrize("name", ["f.parquet", "f.arrow"])
def test_only_the_chosen_columns_are_fetched(tmp_path, name):
    random = np.random.default_rng(0)
    table = pa.table({"id": np.arange(50_000), **{f"c{i}": random.random(50_000) for i in range(10)}})
    data = write(table, tmp_path / name, rows=25_000).read_bytes()
    fsspec.register_implementation("counting", CountingFileSystem, clobber=True)
    MemoryFileSystem().pipe(f"{tmp_path}/{name}", data)
    CountingFileSystem.bytes_read = 0
    assert ids(f"counting://{tmp_path}/{name}", columns=["id"]) == list(range(50_000))
    assert CountingFileSystem.bytes_read < len(data) / 5

    CountingFileSystem.bytes_read = 0
    sources.split(f"counting://{tmp_path}/{name}", 2)
    assert CountingFileSystem.bytes_read < len(data) / 20, "the driver reads no rows"


def test_files_that_exist_only_in_the_driver_reach_the_workers(tmp_path):
    MemoryFileSystem().pipe(
        f"{tmp_path}/f.parquet", write(numbered(0, 5), tmp_path / "f.parquet").read_bytes()
    )
    assert [ids(part) for part in sources.split(f"memory://{tmp_path}", 2)] == [[0, 1, 2], [3, 4]]


def test_files_with_different_numbers_of_row_groups_lose_no_rows(tmp_path):
    # https://github.com/uber/petastorm/pull/477
    one, three = write(numbered(0, 4), tmp_path / "1.parquet"), write(numbered(4, 15), tmp_path / "3.parquet")
    for paths in ([one, three], [three, one]):
        results = roundel.run_on_dataframe(
            lambda shard: shard.to_arrow()["id"].to_pylist(), paths, num_proc=2, balance=False
        )
        assert [len(part) for part in results] == [8, 7]
        assert sorted(flat(results)) == list(range(15))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_files_whose_schemas_differ_are_named(tmp_path, suffix):
    first = write(pa.table({"id": [1], "b": [1]}), tmp_path / f"a{suffix}")
    second = write(pa.table({"b": ["x"], "id": [2]}), tmp_path / f"b{suffix}")
    with pytest.raises(ValueError, match=re.escape(f"'b' is int64 in {first} but string in {second}")):
        Shard(tmp_path)
    assert ids(tmp_path, columns=["id"]) == [1, 2]
    write(pa.table({"id": [2]}), second)
    with pytest.raises(ValueError, match=re.escape(f"{first} has 'b' and {second} does not")):
        Shard(tmp_path)
    with pytest.raises(ValueError, match=re.escape(f"{second}: there is no column 'b'")):
        Shard(tmp_path, columns=["b"])


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arrows"])
def test_a_file_cut_anywhere_is_named(tmp_path, suffix):
    path = write(numbered(0, 12), tmp_path / f"cut{suffix}")
    data = path.read_bytes()
    for size in range(0, len(data), 8):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=re.escape(f"cannot read {path}")):
            Shard(path)


def test_paths_that_hold_no_table_are_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent.csv", tmp_path / "*.csv"):
        with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
            Shard(path)
    (tmp_path / "book.xlsx").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"book\.xlsx: it is not Parquet, Arrow IPC or CSV"):
        Shard(tmp_path / "book.xlsx")
    (tmp_path / "book.xlsx").unlink()
    write(numbered(0, 1), tmp_path / "a.csv")
    write(numbered(0, 1), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"b\.parquet is Parquet and .*a\.csv is CSV"):
        Shard(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="is a Delta table"):
        Shard(tmp_path)


def test_a_misspelt_column_fails_on_the_driver(tmp_path):
    with pytest.raises(ValueError, match="did you mean 'id'"):
        sources.split(write(numbered(0, 1), tmp_path / "a.parquet"), 2, ["idd"])

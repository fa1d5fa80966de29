"""Only a table's current rows are read, and all of them."""

import json

import fsspec
import pyarrow as pa
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import roundel
from roundel._fit.stores.store import LocalStore

LOGS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-9c12d441.metadata.json",
}


def write(path, ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"id": ids}), path)


def note(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def commit(folder, batch, *names):
    entries = [json.dumps({"path": f"file:///elsewhere/{name}", "action": "add"}) for name in names]
    note(folder / "_spark_metadata" / batch, "\n".join(["v1", *entries]))


def ids(source):
    return sorted(roundel.Shard(source).to_arrow()["id"].to_pylist())


@pytest.mark.parametrize("kind", LOGS)
def test_no_route_leads_into_a_table_with_deleted_rows(tmp_path, monkeypatch, kind):
    table = tmp_path / "lake" / "table"
    file = table / "data" / "day=1" / "a.parquet"
    write(file, [1])
    note(table / LOGS[kind])
    (tmp_path / "folder").symlink_to(file.parent)
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.parquet").symlink_to(file)
    monkeypatch.chdir(file.parent)
    paths = [table, table.parent, file.parent, file, [file], f"file://{file}", ".", "a.parquet"]
    globs = [table / "*", table / "**" / "*.parquet", tmp_path / "lake" / "*" / "data"]
    links = [tmp_path / "folder", tmp_path / "links", tmp_path / "links" / "*"]
    local, within = (
        pyarrow.dataset.dataset(table / "data"),
        pyarrow.fs.SubTreeFileSystem(str(table), pyarrow.fs.LocalFileSystem()),
    )
    datasets = [local, pyarrow.dataset.dataset([local]), pyarrow.dataset.dataset("data", filesystem=within)]
    for source in [*paths, *globs, *links, *datasets]:
        with pytest.raises(ValueError, match=f"table is an? {kind} table"):
            ids(source)
    with pytest.raises(ValueError, match=kind):
        LocalStore(tmp_path).get_parquet_dataset(file.parent)


def test_a_table_in_a_remote_store_is_known_too(tmp_path):
    write(tmp_path / "a.parquet", [1])
    memory, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    memory.pipe(f"{root}/day=1/a.parquet", (tmp_path / "a.parquet").read_bytes())
    sources = [f"memory:/{root}/day=1", pyarrow.dataset.dataset(root, filesystem=memory)]
    assert list(map(ids, sources)) == [[1], [1]]
    memory.pipe(f"{root}/{LOGS['Delta']}", b"")
    for source in sources:
        with pytest.raises(ValueError, match="Delta"):
            ids(source)
    memory.rm(root, recursive=True)


def test_a_folder_named_metadata_makes_no_table(tmp_path):
    write(tmp_path / "data" / "a.parquet", [1])
    note(tmp_path / "metadata" / "model.metadata.json")
    assert ids(tmp_path / "data") == [1]


def test_a_stream_is_read_by_its_log(tmp_path):
    for number, name in enumerate(["k=1/a", "k=1/failed", "k=2/b b", "k=2/running", "k=3/failed too"]):
        write(tmp_path / f"{name}.parquet", [number])
    commit(tmp_path, "9.compact", "k=1/a.parquet")
    commit(tmp_path, "10", "k=2/b%20b.parquet")
    commit(tmp_path, ".11.tmp", "k=2/running.parquet")

    for source in (tmp_path, tmp_path / "*", tmp_path / "*" / "*.parquet", [*tmp_path.glob("*/*.parquet")]):
        assert ids(source) == [0, 2]
    assert ids(tmp_path / "k=2") == [2]
    assert LocalStore(tmp_path).get_parquet_dataset(tmp_path).read()["id"].to_pylist() == [0, 2]
    for source in (tmp_path / "k=3", tmp_path / "k=1" / "failed.parquet", pyarrow.dataset.dataset(tmp_path)):
        with pytest.raises(ValueError, match="_spark_metadata"):
            ids(source)
    commit(tmp_path, "12")
    with pytest.raises(ValueError, match=r"_spark_metadata.* cannot be read"):
        ids(tmp_path)


def test_the_output_of_a_running_job_is_not_read(tmp_path):
    write(tmp_path / "a.parquet", [1])
    write(tmp_path / "_temporary" / "0" / "b.parquet", [2])
    assert ids(tmp_path) == ids(tmp_path / "**" / "*.parquet") == [1]
    with pytest.raises(ValueError, match="has not committed"):
        ids(list(tmp_path.rglob("*.parquet")))


@pytest.mark.parametrize("stated", [0, 20, 60])
def test_a_wrong_count_in_a_footer_loses_no_row(tmp_path, stated):
    write(path := tmp_path / "a.parquet", range(41))
    good, right, wrong = path.read_bytes(), bytes([0x16, 2 * 41]), bytes([0x16, 2 * stated])  # Thrift's i64

    path.write_bytes(good.replace(right + b"\x19\x1c", wrong + b"\x19\x1c"))
    assert pq.read_metadata(path).num_rows == stated
    assert ids(path) == list(range(41))

    path.write_bytes(wrong.join(good.rsplit(right, 1)))
    assert pq.read_metadata(path).row_group(0).num_rows == stated
    with pytest.raises(ValueError, match=rf"a\.parquet: its footer gives row group 0 {stated} rows"):
        ids(path)

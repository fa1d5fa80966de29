"""Delta and Iceberg tables, Hugging Face's datasets, and `storage_options`."""

import json
import shutil
import struct
import zlib

import datasets
import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pyroaring
import pytest
from moto.server import ThreadedMotoServer
from pyiceberg.catalog.sql import SqlCatalog

import roundel
from support import forked_workers
from support.ranks import run_ranks

CURRENT = [i for i in range(30) if i % 3]


def table(ids):
    return pa.table({"id": pa.array(ids, pa.int64()), "part": [f"a b/{i % 2}%" for i in ids]})


def ids(shard):
    return sorted(shard.to_arrow()["id"].to_pylist())


def write_delta(path, **options):
    for start in (0, 10, 20):
        rows = table(range(start, start + 10))
        deltalake.write_deltalake(path, rows, mode="append", partition_by=["part"], **options)
    (delta := deltalake.DeltaTable(path, **options)).delete("id % 3 = 0")
    return delta


@pytest.fixture
def delta(tmp_path):
    return write_delta(tmp_path / "my table"), tmp_path / "my table"


@pytest.fixture
def iceberg(tmp_path):
    catalog = SqlCatalog("test", uri=f"sqlite:///{tmp_path}/catalog", warehouse=tmp_path.as_uri())
    catalog.create_namespace("db")
    made = catalog.create_table("db.rows", table([0]).rename_columns(["old", "part"]).schema)
    for start in (0, 10, 20):
        made.append(table(range(start, start + 10)).rename_columns(["old", "part"]))
    with made.update_schema() as update:
        update.rename_column("old", "id")
    made.delete(f"id in {tuple(range(0, 30, 3))}")
    return made, tmp_path / "db" / "rows"


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_table_gives_its_current_rows_and_the_workers_divide_its_files(kind, request, monkeypatch):
    forked_workers.use(monkeypatch)
    own, path = request.getfixturevalue(kind)
    for given in (own, path):
        assert roundel.Shard(given).to_arrow().sort_by("id").to_pydict() == table(CURRENT).to_pydict()
    monkeypatch.setattr("roundel._data.tables.snapshot.SnapshotPart.batches", None)  # on the driver
    first, second = roundel.run_on_dataframe(ids, own, num_proc=2, columns=["id"], balance=False)
    assert first and second and sorted(first + second) == CURRENT
    with pytest.raises(ValueError, match="give that folder alone"):
        roundel.Shard(f"{path}/**/*.parquet")


def test_ranks_that_opened_two_versions_read_the_first_ones(delta):
    def work(rank, size):
        return ids(roundel.Shard(deltalake.DeltaTable(path, version=0 if rank == 0 else None)))

    path = delta[1]
    first, second = run_ranks(work, 2)
    assert sorted(first + second) == list(range(10))


def write_log(path, rows, features, mode="none", **add):
    """A table of one file as Spark writes it, with features that deltalake does not write."""
    (path / "_delta_log").mkdir()
    pq.write_table(rows, path / "rows.parquet", row_group_size=3)
    physical = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": rows.column_names[0]}
    field = {"name": "id", "type": "long", "nullable": True, "metadata": {} if mode == "none" else physical}
    metadata = {
        "id": "1",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": [field]}),
        "partitionColumns": [],
        "configuration": {"delta.columnMapping.mode": mode},
    }
    protocol = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": features,
        "writerFeatures": features,
    }
    add |= {"path": "rows.parquet", "partitionValues": {}, "modificationTime": 0, "dataChange": True}
    add |= {"size": (path / "rows.parquet").stat().st_size, "stats": json.dumps({"numRecords": len(rows)})}
    actions = [{"protocol": protocol}, {"metaData": metadata}, {"add": add}]
    (path / "_delta_log" / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_deletion_vector_and_column_mapping_are_honoured(tmp_path):
    bits = struct.pack("<IQI", 1681511377, 1, 0) + pyroaring.BitMap([1, 4]).serialize()
    (tmp_path / "deleted.bin").write_bytes(
        struct.pack(">BI", 1, len(bits)) + bits + struct.pack(">I", zlib.crc32(bits))
    )
    place = (tmp_path / "deleted.bin").as_uri()
    vector = {
        "storageType": "p",
        "pathOrInlineDv": place,
        "offset": 1,
        "sizeInBytes": len(bits),
        "cardinality": 2,
    }
    rows = pa.table({"col-7": range(8), "id": [99] * 8})
    write_log(tmp_path, rows, ["deletionVectors", "columnMapping"], "name", deletionVector=vector)
    assert ids(roundel.Shard(tmp_path)) == [0, 2, 3, 5, 6, 7]


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    write_log(tmp_path, pa.table({"col-7": [1]}), ["columnMapping"], "id")
    with pytest.raises(ValueError, match="column mapping by id"):
        roundel.Shard(tmp_path)


def test_a_column_that_was_added_later_is_null_before(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [1]}))
    deltalake.write_deltalake(tmp_path, pa.table({"id": [2], "x": [0.5]}), mode="append", schema_mode="merge")
    assert sorted(roundel.Shard(tmp_path, columns=["x"]).to_arrow()["x"].to_pylist(), key=str) == [0.5, None]


def test_a_commit_that_lost_a_race_is_not_guessed_at(iceberg):
    latest = max((iceberg[1] / "metadata").glob("*.metadata.json"))
    shutil.copy(latest, latest.with_name(latest.name[:6] + "lost.metadata.json"))
    with pytest.raises(ValueError, match="only its catalog knows"):
        roundel.Shard(iceberg[1])
    assert ids(roundel.Shard(latest)) == CURRENT


def test_a_dataset_is_a_frame_with_what_has_been_done_to_it():
    import torch

    rows = (
        datasets.Dataset(table(range(30))).filter(lambda row: row["id"] % 3).shuffle(0).with_format("torch")
    )
    assert ids(roundel.Shard(rows)) == CURRENT
    same = roundel.TorchModel(model=torch.nn.Identity(), feature_columns=["id"], label_columns=["y"])
    predicted = same.transform(rows)
    assert predicted.to_dict()["y__output"] == predicted.to_dict()["id"] == rows.to_dict()["id"]
    with pytest.raises(TypeError, match=r"choose one of \['train'\]"):
        roundel.Shard(datasets.DatasetDict(train=rows))


def test_paths_take_storage_options_in_either_spelling(monkeypatch, request):
    import fsspec

    forked_workers.use(monkeypatch)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    request.addfinalizer(server.stop)
    url = "http://{}:{}".format(*server.get_host_and_port())
    options = {
        "endpoint_url": url,
        "key": "test",
        "secret": "test",
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    own = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    own |= {"AWS_REGION": "eu-west-1", "AWS_ALLOW_HTTP": "true"}
    (filesystem := fsspec.filesystem("s3", **options)).mkdir("tables")
    pq.write_table(table(CURRENT), "tables/rows.parquet", filesystem=filesystem)
    write_delta("s3://tables/delta", storage_options=own)
    assert ids(roundel.Shard("s3://tables/rows.parquet", storage_options=options)) == CURRENT
    assert ids(roundel.Shard("s3://tables/delta", storage_options=own)) == CURRENT
    assert roundel.run_on_dataframe(ids, "s3://tables/delta", num_proc=1, storage_options=options) == [
        CURRENT
    ]

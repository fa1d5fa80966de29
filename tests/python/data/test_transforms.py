"""Functions on batches and on rows."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from roundel import Shard
from roundel._data.shard import make_loader
from support.shards import as_lists, numbered, whole

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize("limit", [None, 10])
def test_strings_reach_a_tokeniser(limit):
    # https://github.com/uber/petastorm/issues/795
    texts = ["a b", "", "héllo wörld !", "c"]
    shard = Shard(pa.table({"text": texts, "other": [b"x"] * 4}), memory_limit=limit)

    def tokenise(batch):
        return {"words": torch.tensor([len(text.split()) for text in batch["text"]]), "text": batch["text"]}

    (batch,) = shard.loader(4, ["text"], transform=tokenise)
    assert as_lists(batch) == {"words": [2, 0, 3, 1], "text": texts}


@pytest.mark.newest  # for string_view
def test_every_kind_of_string_arrives_as_python_values():
    values = {"view": ["a", "b"], "fixed": [b"ab", b"cd"], "words": [["x"], ["y", "z"]], "gap": ["a", None]}
    types = [pa.string_view(), pa.binary(2), pa.list_(pa.large_string()), pa.string()]
    table = pa.table(values, pa.schema(zip(values, types, strict=True)))
    assert whole(table, transform=dict, fill_null={"gap": "?"}) == values | {"gap": ["a", "?"]}


def test_shapes_and_dtypes_are_taken_after_decoding():
    # https://github.com/horovod/horovod/issues/3256
    images = np.arange(48, dtype=np.uint8).reshape(4, 12)
    shard = Shard(pa.table({"image": [image.tobytes() for image in images], "label": [0, 1, 2, 2**53 + 1]}))

    def decode(row):
        return {"image": np.frombuffer(row["image"], np.uint8) / 2, "label": row["label"]}

    (batch,) = make_loader(
        shard, 4, row_transform=decode, dtypes={"image": "float32"}, shapes={"image": [-1, 2, 2, 3]}
    )
    assert torch.equal(batch["image"], torch.tensor(images / 2, dtype=torch.float32).reshape(4, 2, 2, 3))
    assert batch["label"].tolist() == [0, 1, 2, 2**53 + 1]


def test_a_batch_transform_may_return_anything():
    (batch,) = Shard(numbered(0, 2)).loader(2, transform=lambda batch: (batch["x"].sum(1), batch["id"]))
    assert [part.tolist() for part in batch] == [[0, 3], [0, 1]]


def test_rows_come_unpadded_and_are_padded_again():
    table = pa.table({"tokens": [[1], [2, 3, 4]]})
    batch = whole(table, row_transform=lambda row: {"tokens": np.append(row["tokens"], 9)})
    assert as_lists(batch) == {"tokens": [[1, 9, 0, 0], [2, 3, 4, 9]], "tokens_lengths": [2, 4]}


def test_a_new_ragged_output_is_padded_if_it_is_named():
    def split(row):
        return {"ids": [len(word) for word in row["text"].split()]}

    table = pa.table({"text": ["a bb", "ccc"]})
    assert as_lists(whole(table, row_transform=split, pad={"ids": -1})) == {
        "ids": [[1, 2], [3, -1]],
        "ids_lengths": [2, 1],
    }
    with pytest.raises(ValueError, match="'ids' in different shapes, of lengths 1 and 2"):
        whole(table, row_transform=split)


def test_the_row_transform_comes_first_and_dtypes_last():
    batch = whole(
        numbered(0, 2),
        row_transform=lambda row: {"n": row["id"] + 1},
        transform=lambda batch: {"twice": batch["n"] * 2},
        dtypes={"twice": "float32"},
    )
    np.testing.assert_array_equal(batch["twice"], np.array([2, 4], "f"), strict=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"row_transform": lambda row: 1}, TypeError, "must return a dict"),
        ({"row_transform": lambda row: {str(row["id"]): 1}}, ValueError, "returned the keys"),
        ({"transform": lambda batch: {}, "dtypes": {"id": "int8"}}, ValueError, "no output 'id'"),
        (
            {"transform": lambda b: {"id": b["id"] + 2**24}, "dtypes": {"id": "float32"}},
            ValueError,
            "16777217",
        ),
        ({"transform": lambda batch: 1 / 0}, ZeroDivisionError, "division"),
        ({"transform": lambda batch: next(iter(()))}, RuntimeError, "StopIteration"),
    ],
)
def test_a_faulty_transform_is_an_error(options, error, message):
    with pytest.raises(error, match=message):
        whole(numbered(0, 2), **options)

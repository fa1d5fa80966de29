"""Random schemas, slices and chunkings against pyarrow's own values, in memory and spilled."""

import random

import numpy as np
import pyarrow as pa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from roundel import Shard

FILL, PAD = 1, 0
NUMBERS = [
    pa.bool_(),
    pa.int8(),
    pa.uint16(),
    pa.int32(),
    pa.int64(),
    pa.uint64(),
    pa.float32(),
    pa.float64(),
]
TIMES = [pa.date32(), pa.timestamp("us"), pa.duration("ms")]
CATEGORY = pa.dictionary(pa.int8(), pa.string())


def containers(inner):
    fixed = st.builds(pa.list_, inner, st.integers(1, 3))
    return inner.map(pa.list_) | inner.map(pa.large_list) | fixed | inner.map(lambda t: pa.struct([("f", t)]))


TYPES = st.recursive(st.sampled_from([*NUMBERS, *TIMES, CATEGORY]), containers, max_leaves=4)


def draw(type, rng, nulls):
    if rng.random() < nulls:
        return None
    if pa.types.is_struct(type):
        return {"f": draw(type[0].type, rng, nulls)}
    if type.num_fields:
        return [
            draw(type.value_type, rng, nulls) for _ in range(getattr(type, "list_size", rng.randrange(4)))
        ]
    if type == CATEGORY:
        return rng.choice("abcdef")
    if pa.types.is_integer(type):
        limits = np.iinfo(str(type))
        return rng.randint(limits.min, limits.max)
    return (
        rng.random() < 0.5 if type == pa.bool_() else rng.randrange(10**5) if type in TIMES else rng.random()
    )


def plain(scalar, shard, name):
    """pyarrow's value as nested lists of numbers, in which None is a null."""
    if not scalar.is_valid:
        return None
    if pa.types.is_struct(scalar.type):
        return plain(scalar[0], shard, name)
    if scalar.type.num_fields:
        return [plain(item, shard, name) for item in scalar.values]
    if scalar.type == CATEGORY:
        return shard.categories(name).index(scalar.as_py())
    return scalar.value if scalar.type in TIMES else scalar.as_py()


def check(expected, got, lengths):
    """`lengths` are this value's part of each array of lengths. Their rank tells which level they are for."""
    if got.ndim == 0:
        assert got.item() == (FILL if expected is None else expected)
        return
    if lengths and lengths[0].ndim == 0:
        length, *lengths = lengths
        expected = expected or []
        assert length == len(expected)
        assert (got[length:] == PAD).all()
        got = got[:length]
    expected = [None] * len(got) if expected is None else expected
    assert len(expected) == len(got)
    for i, item in enumerate(expected):
        check(item, got[i], [inner[i] for inner in lengths])


@settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    types=st.lists(TYPES, min_size=1, max_size=4),
    chunks=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20)), min_size=1, max_size=4),
    nulls=st.sampled_from([0, 0.2]),
    limit=st.sampled_from([None, 1, 600]),
    batch_size=st.integers(1, 30),
    seed=st.integers(0, 2**32),
)
def test_batches_hold_pyarrow_s_values(types, chunks, nulls, limit, batch_size, seed):
    rng = random.Random(seed)
    parts, rows = [], 0
    for skipped, size in [*chunks, (1, 1)]:
        total = skipped + size + 2
        columns = {
            f"c{i}": pa.array([draw(t, rng, nulls) for _ in range(total)], t) for i, t in enumerate(types)
        }
        parts.append(pa.table({"id": np.arange(total) + rows - skipped, **columns}).slice(skipped, size))
        rows += size
    table = pa.concat_tables(parts)
    shard = Shard(table, memory_limit=limit)
    assert shard.to_arrow().to_pylist() == table.to_pylist()

    seen = []
    for batch in shard.loader(batch_size, shuffle=True, seed=seed, fill_null=FILL, format="numpy"):
        seen += batch["id"].tolist()
        for name in table.column_names[1:]:
            lengths = [batch[key] for key in batch if key.startswith(f"{name}_lengths")]
            check(
                [plain(table[name][row], shard, name) for row in batch["id"].tolist()], batch[name], lengths
            )
    assert sorted(seen) == list(range(rows))

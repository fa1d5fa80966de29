"""Dividing a shard into training and validation rows."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from roundel._data.contents import Builder, Contents
from roundel._data.identity import leaves_to_hash, values_of
from roundel._data.leaves import Leaf, is_simple
from roundel._data.lottery import Lottery
from roundel._data.peers import Steps
from roundel._data.shard import Shard, shard_of


def _flag_leaf(contents: Contents, column: str) -> Leaf:
    leaf, *others = leaves_to_hash(contents, [column])
    type = leaf.type.value_type if pa.types.is_dictionary(leaf.type) else leaf.type
    if others or leaf.dims or not (is_simple(type) or pa.types.is_decimal(type) or pa.types.is_null(type)):
        held = "a struct" if others else "lists" if leaf.dims else type
        raise ValueError(f"the validation column {column!r} must hold booleans or numbers, not {held}")
    return leaf


def _flagged(batch: pa.RecordBatch, leaf: Leaf) -> npt.NDArray[np.bool_]:
    values = values_of(batch, leaf)
    odd = "a null"  # pandas has NaN for it.
    if not values.null_count:
        flags: npt.NDArray[np.float64] = values.to_numpy(zero_copy_only=False)
        if (lowest := flags.min()) >= 0:
            return flags > 0
        odd = "a NaN" if np.isnan(lowest) else f"the negative value {lowest}"
    raise ValueError(
        f"the validation column {leaf.name!r} has {odd}, but each row needs 0 or False for training, or a "
        "positive number or True for validation: fill in or drop the other rows"
    )


def split(
    contents: Contents,
    column: str | None,
    fraction: float | None,
    seed: int,
    columns: Sequence[str] | None = None,
    group: str | None = None,
) -> Steps[list[Contents]]:
    if (column is None) == (fraction is None):
        raise ValueError("a validation split takes either a column or a fraction")
    if fraction is not None and not 0 < fraction < 1:
        raise ValueError(f"the validation fraction must be between 0 and 1, not {fraction}")
    total = sum(contents.counts)

    # The two sides divide the memory, and the shard that they come from gives its own up if it must.
    contents.reservoir.make_room(contents.reservoir.resident)
    share = 0.25 if fraction is None else min(max(fraction, 0.1), 0.9)
    sides = [Builder(max(1, int(contents.limit * part)), contents.profiles) for part in (1 - share, share)]
    if column is not None:
        leaf = _flag_leaf(contents, column)
    else:
        lottery = Lottery(contents)
        wanted = max(min(round(total * (fraction or 0)), total - 1), 1)
        draw = lottery.draw if group is None else lottery.draw_groups
        yield from draw(leaves_to_hash(contents, columns if group is None else [group]), seed, wanted)
    first = 0
    for batch in contents.batches():
        held = lottery.winners(first, first + len(batch)) if column is None else _flagged(batch, leaf)
        for side, mask in zip(sides, (~held, held), strict=True):
            side.add([batch.filter(mask)])
        first += len(batch)

    rows = np.sum((yield [side.rows for side in sides]), axis=0)
    for name, count in zip(("training", "validation"), rows, strict=True):
        if count == 0:
            how = f"the column {column!r}" if fraction is None else f"a fraction of {fraction}"
            how += "" if group is None else f", in whole groups of {group!r},"
            raise ValueError(f"splitting {total} rows for validation by {how} leaves zero {name} rows")
    training = yield from sides[0].finish(contents.peers, True)
    validation = yield from sides[1].finish(contents.peers, True)
    return [training, validation]


def split_shard(
    shard: Shard,
    *,
    column: str | None = None,
    fraction: float | None = None,
    seed: int = 0,
    columns: Sequence[str] | None = None,
    group: str | None = None,
) -> tuple[Shard, Shard]:
    """Balanced training and validation shards. Collective.

    A `fraction` holds out rows by the seed and by their values in `columns`, which by default are all.
    With a `group` column, rows of one value in that stay together.
    """
    steps = split(shard._contents, column, fraction, seed, columns, group)
    training, validation = map(shard_of, shard._contents.peers.run(steps))
    return training, validation

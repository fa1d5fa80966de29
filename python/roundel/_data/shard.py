"""One rank's share of a table."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pyarrow as pa

from roundel._data.admit import batch_of, problem_of
from roundel._data.contents import Builder, Contents, mapped, recoded
from roundel._data.encoding import Encoding
from roundel._data.files.stated import located
from roundel._data.leaves import Kind, Recoder
from roundel._data.loader import Loader
from roundel._data.memory import piece_bytes, resolve_limit
from roundel._data.peers import Peers, Steps
from roundel._data.profile import Profiles
from roundel._data.schema import Columns, find
from roundel._data.sources import open_part
from roundel._data.steps.step import Step, apply_steps, fit_step

if TYPE_CHECKING:
    import pandas as pd


def _build(
    data: object, columns: Columns, balance: bool, memory_limit: int | str | None, peers: Peers
) -> Steps[Contents]:
    limit = resolve_limit(memory_limit)
    part = open_part(data, columns)
    part.limit = limit
    # Only some kinds of part have anything to agree on, and ranks may have different kinds.
    talk = part.agree(peers)
    said = next(talk, None)
    while True:
        answers = yield said
        if all(answer is None for answer in answers):
            break
        try:
            said = talk.send(answers)
        except StopIteration:
            said = None
    builder = Builder(limit)
    builder.add(part.batches(limit, piece_bytes(limit)), part.expected_rows)
    contents = yield from builder.finish(peers, balance)
    contents.check = part.guard()
    return contents


class Shard:
    """This rank's rows of a table.

    Without `init()` a shard is local and holds all of `data`. After it, building one is collective: every
    rank must do so, and an error on one is raised on all. Nothing else about a shard or a loader is.

    Args:
        data: This rank's rows: a pandas or Polars frame, a DuckDB result, Arrow data or anything else with
            `__arrow_c_stream__`, or an iterable of these. Or Parquet, Arrow IPC or CSV files, as a path,
            folder, glob, fsspec URL or a list of them; ranks that name the same file divide it. Or a Delta
            or Iceberg table, a `datasets.Dataset`, a `roundel.Csv` or a `roundel.vineyard.Frame`.
            None is no rows.
        balance: Move surplus rows until the ranks differ by at most one.
        memory_limit: Bytes, or a size such as "2GB", past which the rows go to local disk. By default, half
            of this rank's share of the container's memory.
        columns: The columns to read and keep. By default, all.
        storage_options: For the file system of a path, such as its credentials.
    """

    def __init__(
        self,
        data: object,
        balance: bool = True,
        memory_limit: int | str | None = None,
        *,
        columns: Columns = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        peers, data = Peers.current(), located(data, storage_options)
        self._contents = peers.run(_build(data, columns, balance, memory_limit, peers))

    def __repr__(self) -> str:
        return f"<roundel.Shard: {self.num_rows:,} of {self.total_rows:,} rows, {len(self.schema)} columns>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Shard cannot be pickled or copied: to_arrow() gives its rows")

    @property
    def num_rows(self) -> int:
        """The rows on this rank."""
        return self._contents.counts[self._contents.peers.rank]

    @property
    def total_rows(self) -> int:
        """The rows on all ranks."""
        return sum(self._contents.counts)

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema, which is the same on every rank, with or without rows."""
        return self._contents.schema

    def categories(self, column: str) -> list[Any]:
        """The values of a dictionary column on all ranks. A value's place in this list is its code."""
        leaf, *others = find(column, self.schema)
        if others or leaf.kind is not Kind.CATEGORY:
            raise ValueError(f"column {column!r} has type {leaf.type}, which is not a dictionary")
        return list(self._contents.profiles[leaf.path].categories().to_pylist())

    def to_arrow(self) -> pa.Table:
        """This rank's rows as one table, in memory whatever the limit."""
        batches = list(self._batches())
        return pa.Table.from_batches(batches) if batches else self._usable_schema().empty_table()

    def iter_pandas(self) -> Iterator["pd.DataFrame"]:
        """This rank's rows as a series of pandas frames, in order."""
        for batch in self._batches():
            yield batch.to_pandas(integer_object_nulls=True)

    def _usable_schema(self) -> pa.Schema:
        return pa.schema(field for field in self.schema if not problem_of(field))

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for field in self.schema:
            if problem := problem_of(field):
                warnings.warn(f"column {field.name!r} is left out: it {problem}", stacklevel=3)
        schema = self._usable_schema()
        recoders: dict[str, Recoder] = defaultdict(Recoder)
        for batch in self._contents.batches(schema):
            columns = [self._with_shared_codes(n, batch.column(n), recoders[n]) for n in schema.names]
            yield batch_of([(f.with_type(c.type), c) for f, c in zip(schema, columns, strict=True)])

    def _with_shared_codes(self, name: str, column: pa.Array, codes_of: Recoder) -> pa.Array:
        profile = self._contents.profiles.get((name,))
        if not pa.types.is_dictionary(column.type) or not profile or not profile.dictionaries:
            return column
        categories = profile.categories().cast(column.type.value_type)
        index_type = column.type.index_type
        index_type = index_type if len(categories) <= 2 ** (index_type.bit_width - 1) else pa.int32()
        codes = codes_of(column, categories).cast(index_type)
        return pa.DictionaryArray.from_arrays(codes, categories, ordered=column.type.ordered)

    def loader(
        self,
        batch_size: int,
        columns: Columns = None,
        dtypes: Mapping[str, Any] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        fill_null: Any = None,
        format: str = "torch",
        *,
        pad: Mapping[str, float] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        row_transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        device: Any = None,
    ) -> Loader:
        """Batches of this rank's rows, each a dict of tensors that belongs to the caller.

        An epoch has every row exactly once, and the same number of steps on every rank.

        Args:
            batch_size: The most rows in a batch on one rank.
            columns: A list of names, or a dict from an output's name to a column or to a list of columns laid
                side by side. A struct's field is named "column.field". By default, every column.
            dtypes: A dtype for some or all outputs. A conversion that would change an integer is an error.
                A category of numbers gives its codes for an integer dtype, and otherwise its values.
            shuffle: Use a new order in each epoch.
            seed: With the epoch, decides that order. By default one is drawn.
            drop_last: Take only full batches, as many as the smallest shard has.
            fill_null: What stands in for nulls: one value, or a dict by column. Without it they are an error.
            format: "torch", "numpy", "jax" or "tensorflow". With the last two, `transform` gets NumPy arrays.
            pad: The value that pads each ragged output, in place of 0. An output named here comes with its
                lengths even if they are all equal.
            transform: Called with each batch, in which strings are lists; the loader yields what it returns.
            row_transform: Called with each row as a dict of NumPy values, and returns a dict. It comes before
                `transform`, and `dtypes` applies after both.
            device: A torch device to deliver batches on. For a GPU they are pinned and copied ahead.
        """
        return make_loader(
            self,
            batch_size,
            columns=columns,
            dtypes=dtypes,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            fill_null=fill_null,
            format=format,
            pad=pad,
            transform=transform,
            row_transform=row_transform,
            device=device,
        )


def make_loader(shard: Shard, batch_size: int, **options: Any) -> Loader:
    """As `Shard.loader`, with the estimators' `shapes`, `cast_hint` and `strings` too."""
    return Loader(shard._contents, batch_size, **options)


def recode_shard(shard: Shard, encoding: Encoding) -> Shard:
    """The same rows in the types that `encoding` gives them. Collective."""
    return _made(shard, recoded(shard._contents, encoding))


def fit_on_shard(step: Step, shard: Shard, read: Callable[[Iterator[pa.RecordBatch]], Iterable[Any]]) -> Step:
    """A fitted copy of `step`, given how to `read` what it takes from the shard's batches. Collective."""
    contents = shard._contents
    contents.reservoir.make_room(contents.limit // 2)
    return contents.peers.run(fit_step(step, read(contents.batches()), contents.peers, contents.limit // 2))


def apply_to_shard(steps: Sequence[Step], shard: Shard) -> Shard:
    """The same rows after these fitted steps. Collective."""
    changed = {(name,) for step in steps for name in step.columns}
    return _made(shard, mapped(shard._contents, functools.partial(apply_steps, steps), changed))


def _made(like: Shard, steps: Steps[Contents]) -> Shard:
    return shard_of(like._contents.peers.run(steps))


def shard_of(contents: Contents) -> Shard:
    shard = Shard.__new__(Shard)
    shard._contents = contents
    return shard


def take_rows(shard: Shard, numbers: Sequence[int]) -> pa.Table:
    """These of this rank's rows, in this order."""
    wanted, taken, first = np.sort(np.array(numbers, np.int64)), [], 0
    for batch in shard._batches():
        start, stop = wanted.searchsorted([first, first + len(batch)])
        taken.append(batch.take(wanted[start:stop] - first))
        first += len(batch)
    return pa.Table.from_batches(taken).take(wanted.searchsorted(numbers)) if numbers else pa.table({})


def profiles_of(shard: Shard) -> Profiles:
    """What the columns hold on all ranks. The shard's loaders go by these."""
    return shard._contents.profiles

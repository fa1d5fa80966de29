"""Training rows and validation rows from two frames, as one table with a column that marks the second's."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from roundel._data.part import Part
from roundel._data.peers import Peers, Steps

HELD_OUT = "_roundel_validation"


def marked(data: pa.RecordBatch | pa.Table, is_held_out: bool) -> pa.RecordBatch | pa.Table:
    schema = data.schema.append(pa.field(HELD_OUT, pa.bool_()))
    return type(data).from_arrays([*data.columns, pa.repeat(is_held_out, len(data))], schema=schema)


class BothParts(Part):
    def __init__(self, training: Part, validation: Part) -> None:
        self._parts = training, validation

    def agree(self, peers: Peers) -> Steps[None]:
        for part in self._parts:
            part.limit = self.limit // 2
            yield from part.agree(peers)
        self.expected_rows = sum(part.expected_rows for part in self._parts)

    def guard(self) -> Callable[[], None]:
        guards = [part.guard() for part in self._parts]

        def check() -> None:
            for guard in guards:
                guard()

        return check

    def batches(self, limit: int, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        for part, is_held_out in zip(self._parts, (False, True), strict=True):
            yield from (marked(batch, is_held_out) for batch in part.batches(limit // 2, batch_bytes))

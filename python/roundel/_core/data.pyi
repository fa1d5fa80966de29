from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np
import numpy.typing as npt

MAX_NESTING: int
MAX_ROW_BYTES: int
RAGGED: int
DTYPES: list[str]

def profile(array: object) -> dict[str, Any]: ...
def nests_deeper(value: object, levels: int) -> bool: ...
def trim_heap() -> None: ...
def plan_balance(counts: Sequence[int]) -> list[tuple[int, int, int]]: ...
def derive_seed(seed: int, stream: int) -> int: ...
def hash_rows(
    arrays: list[Any], tensors: Sequence[Sequence[int]], rows: npt.NDArray[np.uint64]
) -> tuple[int, int]: ...
def draw_lots(copies: npt.NDArray[np.uint64], seed: int, lots: npt.NDArray[np.uint64]) -> None: ...
def tally(
    rows: npt.NDArray[np.uint64],
    parts: int,
    by: By,
    totals: npt.NDArray[np.uint64],
    places: npt.NDArray[np.uint32],
) -> list[int]: ...

class By(Enum):
    HIGH = 0
    LOW = 1

class Field:
    def __init__(self, dims: Sequence[int], sparse: bool, fill: float) -> None: ...

class Output:
    def __init__(self, dtype: int, shape: Sequence[int], fields: Sequence[Field], pad: float) -> None: ...

class PackedRows:
    def __init__(
        self,
        outputs: Sequence[Output],
        expected_rows: int,
        memory_limit: int,
        open_file: Callable[[], tuple[int, str]],
    ) -> None: ...
    def append(self, arrays: list[Any]) -> None: ...
    def finish(self) -> None: ...
    @property
    def cost(self) -> int: ...
    @property
    def window_cost(self) -> int: ...
    @property
    def is_spilled(self) -> bool: ...

class BatchPlan:
    def __init__(
        self, counts: Sequence[int], rank: int, batch_size: int, balanced: bool, drop_last: bool
    ) -> None: ...
    @property
    def steps(self) -> int: ...
    def add_rows_to(self, sums: npt.NDArray[np.int64]) -> None: ...

class Holds(Enum):
    NUMBERS = 0
    TEXT = 1
    BYTES = 2

class Entry:
    def __init__(self, names: Sequence[str], holds: Holds) -> None: ...

class Progress:
    step: int
    def __init__(self, step: int) -> None: ...

class ArrayMaker:
    def __init__(self, empties: Sequence[Callable[[list[int]], object]], exchange: object) -> None: ...

class Batches:
    def __init__(
        self,
        rows: PackedRows,
        entries: Sequence[Entry],
        maker: ArrayMaker,
        plan: BatchPlan,
        seed: int | None,
        progress: Progress,
    ) -> None: ...
    def __iter__(self) -> Batches: ...
    def __next__(self) -> dict[str, Any]: ...

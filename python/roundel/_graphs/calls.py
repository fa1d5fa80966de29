"""A call as the text that a graph keeps, and the errors that come back out of one."""

import contextlib
import enum
from collections.abc import Iterator

from roundel import _core
from roundel._comm import process_sets
from roundel._comm.calls import Call
from roundel._comm.process_sets import ProcessSet
from roundel._errors import from_graph


class Place(enum.IntEnum):
    """What a graph can ask while it runs."""

    RANK = 0
    LOCAL_RANK = 1
    LOCAL_SIZE = 2
    SIZE = 3
    INCLUDED = 4
    INDEX = 5  # among a set's members
    WEIGHT = 6  # of this rank's step, as the bits of a float32


def connect() -> None:
    """Keep the core informed of the job from now on."""
    process_sets.start_publishing()
    _core.watch_graph_interrupts()


def text_of(call: Call, is_ordered: bool, is_weighted: bool = False) -> str:
    """`bindings/graph_calls.h` reads it. The set goes by its id, so a graph outlives an elastic reset."""
    if (set_id := call.process_set.process_set_id) is None:
        raise ValueError(f"{call.process_set} is not registered: it was removed, or never given to init()")
    if not isinstance(call.name, str | None):
        raise TypeError("name must be a string or None")
    numbers = [call.kind, int(call.op), float(call.prescale), float(call.postscale), call.root, set_id]
    return " ".join(map(str, [*numbers, int(is_weighted), int(is_ordered), call.name or ""]))


def call_in(text: str) -> Call:
    """Undo `text_of`."""
    kind, op, prescale, postscale, root, set_id, _, _, name = text.split(" ", 8)
    (members := ProcessSet([])).process_set_id = int(set_id)
    scales = float(prescale), float(postscale)
    return Call(int(kind), (), name or None, members, False, int(op), *scales, root=int(root))


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise a collective's error as it would be outside a graph, and not as the framework wraps it."""
    try:
        yield
    except Exception as error:
        if (own := from_graph(error)) is None:
            raise
        raise own from None

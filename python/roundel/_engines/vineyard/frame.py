"""The user's handle on data in Vineyard."""

import os
import re
from collections.abc import Iterable
from typing import Any

from roundel._engines.local.hosts import count_slots

# An object's id as a number, or its name.
Reference = int | str

_ID = re.compile(r"o[0-9a-f]{16}")
_NODE_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")  # as Kubernetes allows them


def id_text(object_id: int) -> str:
    return f"o{object_id:016x}"


def describe(reference: Reference) -> str:
    return f"named {reference!r}" if isinstance(reference, str) else id_text(reference)


def parse_ids(text: str) -> list[int] | None:
    """The ids of a list with commas, or None if `text` is something else."""
    entries = [entry.strip() for entry in text.split(",") if entry.strip()]
    return [int(entry[1:], 16) for entry in entries] if all(map(_ID.fullmatch, entries)) else None


def _references(source: Any) -> list[Reference]:
    if isinstance(source, str):
        return [*ids] if (ids := parse_ids(source)) else [source]
    if isinstance(source, list | tuple):
        return [reference for item in source for reference in _references(item)]
    if type(source).__module__ == "vineyard._C":
        if type(source).__name__ == "ObjectName":
            return [str(source)]
        if type(object_id := getattr(source, "id", source)).__name__ == "ObjectID":
            return [int(object_id)]
    raise TypeError(
        f"a Frame takes the name or id of a Vineyard object, or a list of them, not {type(source).__name__}"
    )


class Frame:
    """A dataframe in Vineyard, for `Shard`, `run_on_dataframe`, `fit` and `transform`.

    It only refers to the data: making one connects to nothing, and it can be pickled.

    Args:
        source: A name, an id (an `ObjectID`, or text such as "o0012ab34cd56ef78") or a list of them. Each is
            a global dataframe, a dataframe, an Arrow table, a record batch or a collection of these.
        socket: The IPC socket of this node's vineyardd. By default, `VINEYARD_IPC_SOCKET`.
        hosts: Where `run_on_dataframe`, `fit` and `transform` start ranks, over ssh: `"a:2,b:2"`. By default
            they work on this machine.
    """

    __module__ = "roundel.vineyard"

    def __init__(
        self, source: Any, *, socket: str | os.PathLike[str] | None = None, hosts: str | None = None
    ) -> None:
        if hosts is not None:
            count_slots(hosts)  # a bad list is refused here, where it was written
        self._references: list[Reference] | None = _references(source)  # None: those of the node variables
        self._socket = None if socket is None else os.fspath(socket)
        self._hosts = hosts

    @classmethod
    def from_environment(
        cls, *, socket: str | os.PathLike[str] | None = None, hosts: str | None = None
    ) -> "Frame":
        """The chunks that Vineyard's scheduler lists in environment variables, one named after each node.

        This node's name is in `NODENAME`, and the others are those of the Vineyard instances.
        """
        frame = cls([], socket=socket, hosts=hosts)
        frame._references = None
        return frame

    @property
    def id(self) -> str | None:
        """The object's id, if the frame was made from one id, by `transform` or by `write`."""
        match self._references:
            case [int(object_id)]:
                return id_text(object_id)
        return None

    def __repr__(self) -> str:
        if self._references is None:
            return "<roundel.vineyard.Frame of the node variables>"
        return f"<roundel.vineyard.Frame {', '.join(map(describe, self._references)) or 'of nothing'}>"


def listed_ids(nodes: Iterable[str]) -> list[Reference]:
    """The ids in the variables of this node and of `nodes`. A node without chunks has no variable."""
    own = os.environ.get("NODENAME", "")
    listed: list[Reference] = []
    for node in sorted({own, *nodes} - {""}):
        ids = parse_ids(os.environ.get(node, ""))
        if ids is None:
            raise ValueError(
                f"the variable {node!r} must list that node's chunks as ids with commas between them, "
                f"such as o0012ab34cd56ef78, but it is {os.environ[node]!r}"
            )
        listed += ids
    return listed


def possible_listings() -> dict[str, list[int]]:
    """The variables that could be some node's, going by their names and values alone."""
    return {
        name: ids
        for name, text in os.environ.items()
        if _NODE_NAME.fullmatch(name) and (ids := parse_ids(text))
    }

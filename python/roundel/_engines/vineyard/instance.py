"""Connections to vineyardd. Every call has a time limit, and a failure says which server failed."""

import contextlib
import functools
import json
import math
import os
import socket
import struct
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from roundel._comm import settings
from roundel._engines.vineyard.frame import Reference, describe
from roundel._errors import WorkerError

# Gives the bytes of the blob whose metadata it is passed.
Blobs = Callable[[Any], pa.Buffer]

_EMPTY_BLOB = 1 << 63


@functools.cache
def library() -> Any:
    try:
        with warnings.catch_warnings():  # every rank would print it, and users can do nothing about it
            warnings.filterwarnings("ignore", "pkg_resources is deprecated")
            import vineyard
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: pip install 'roundel[vineyard]'", name=error.name) from error
    return vineyard


def _seconds() -> int:
    return math.ceil(min(settings.timeout(), settings.LONGEST_WAIT))


def _lost(where: str, cause: object) -> WorkerError:
    return WorkerError(f"vineyardd at {where} is dead or does not answer: {cause}")


@contextlib.contextmanager
def _talking_to(where: str) -> Iterator[None]:
    vineyard = library()
    try:
        yield
    except (
        vineyard.ConnectionErrorException,
        vineyard.ConnectionFailedException,
        vineyard.EndOfFileException,
        vineyard.EtcdErrorException,
        vineyard.IOErrorException,
        vineyard.VineyardServerNotReadyException,
    ) as error:
        raise _lost(where, error) from error
    except vineyard.NotEnoughMemoryException as error:
        raise MemoryError(f"vineyardd at {where} is full: {error}") from error


def _greet(connection: socket.socket) -> None:
    """Vineyard's client retries a dead server, and waits minutes for a frozen one while it holds the GIL."""
    request = json.dumps({"type": "register_request", "version": library().__version__}).encode()
    connection.sendall(struct.pack("N", len(request)) + request)
    connection.recv(1 << 16)


def socket_path(given: str | None) -> str:
    if not (path := given or os.environ.get("VINEYARD_IPC_SOCKET")):
        raise ValueError("Vineyard's socket is not known: give socket=, or set VINEYARD_IPC_SOCKET")
    return path


class Instance:
    """A vineyardd whose memory this process can map.

    The connection is private, so that the user cannot close it. It lasts as long as any buffer from it.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._owner = os.getpid()
        if not os.path.exists(path):
            raise FileNotFoundError(f"there is no Vineyard socket at {path!r}: is vineyardd running here?")
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_seconds())
                connection.connect(path)
                _greet(connection)
        except PermissionError as error:
            raise PermissionError(error.errno, f"the Vineyard socket {path!r} cannot be used") from None
        except OSError as error:
            raise _lost(path, error) from None
        with self.talking():
            # Given a socket, connect() starts no server.
            self.client = library().connect(path).fork()
            self.client.timeout_seconds = _seconds()
        self.id: int = self.client.instance_id

    def talking(self) -> contextlib.AbstractContextManager[None]:
        return _talking_to(self.path)

    def check(self, object_id: int) -> None:
        """Raise unless the object is still held. Vineyard reuses a deleted one's memory, mapped or not."""
        if os.getpid() == self._owner and self.find(object_id) is None:  # a forked child must not talk here
            raise ValueError(f"the chunk {describe(object_id)} was deleted from Vineyard while it was in use")

    @functools.cached_property
    def cluster(self) -> dict[int, dict[str, Any]]:
        """What each instance says of itself. One that has died stays here for a while."""
        with self.talking():
            return dict(self.client.meta)

    def find(self, reference: Reference) -> int | None:
        """The object's id, if this instance knows of it."""
        vineyard = library()
        with self.talking(), contextlib.suppress(vineyard.ObjectNotExistsException):
            if isinstance(reference, str):
                reference = int(self.client.get_name(reference))
            if self.client.exists(vineyard.ObjectID(reference)):
                return reference
        return None

    def meta(self, object_id: int) -> Any:
        """Also maps those of the object's blobs that are here. It never fetches any."""
        vineyard = library()
        try:
            with self.talking():
                return self.client.get_meta(vineyard.ObjectID(object_id))
        except (vineyard.ObjectNotExistsException, vineyard.MetaTreeSubtreeNotExistsException) as error:
            raise ValueError(f"the object {describe(object_id)} or a part of it is gone: {error}") from None

    def blobs(self, meta: Any) -> Blobs:
        def blob(member: Any) -> pa.Buffer:
            if int(member.id) == _EMPTY_BLOB:
                return pa.py_buffer(b"")
            view = pa.py_buffer(meta.get_buffer(member.id) or b"")
            return pa.foreign_buffer(view.address, view.size, base=(view, self.client))

        return blob

    def migrate(self, object_id: int) -> int:
        """Have this instance copy another's object, over RPC. Return the copy's id."""
        with self.talking():
            return int(self.client.migrate(library().ObjectID(object_id)))


def _connect_rpc(endpoint: str) -> Any:
    host, _, port = endpoint.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), _seconds()) as connection:
            _greet(connection)
    except OSError as error:
        raise _lost(endpoint, error) from None
    return library().connect(host=host, port=int(port)).rpc_client


def remote_blobs(endpoint: str) -> Blobs:
    """Downloads from an instance that no rank can map."""
    with _talking_to(endpoint):
        client = _connect_rpc(endpoint).fork()
        client.timeout_seconds = _seconds()

    def blob(member: Any) -> pa.Buffer:
        if int(member.id) == _EMPTY_BLOB:
            return pa.py_buffer(b"")
        with _talking_to(endpoint):
            fetched = client.get_remote_blob(member.id)
        return pa.py_buffer(b"" if fetched.is_empty else fetched)

    return blob

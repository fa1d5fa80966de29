"""A run's checkpoint in its store."""

import contextlib
import dataclasses
import importlib
import os
import posixpath
import warnings
from collections.abc import Iterator
from typing import Any

from roundel._fit.stores.claim import Claim, Taken
from roundel._fit.stores.store import FilesystemStore, Store


def as_store(store: Any) -> FilesystemStore:
    """Check the `store` parameter."""
    if isinstance(store, str | os.PathLike):
        importlib.import_module(Store.__module__)  # or cloudpickle would send the workers a copy of the class
        return Store.create(store)
    if not isinstance(store, FilesystemStore):
        raise ValueError(f"store must be a path or a store such as LocalStore(path), not {store!r}")
    return store


@dataclasses.dataclass(frozen=True)
class CheckpointFile:
    """The checkpoint of one run in a store."""

    store: FilesystemStore
    run_id: str
    path: str
    claim: Claim

    @classmethod
    def of(cls, store: Any, run_id: str) -> "CheckpointFile | None":
        """Locate the checkpoint, given the `store` parameter. Return None if none is to be kept."""
        if store is None:
            return None
        store = as_store(store)
        folder = store.get_checkpoint_path(run_id)
        if folder is None:
            return None
        path = posixpath.join(folder, store.get_checkpoint_filename())
        return cls(store, run_id, path, Claim(store, folder, run_id))

    def read(self) -> bytes | None:
        """Return the checkpoint, or None if there is none. One that cannot be read is an error."""
        with self._explaining("give its checkpoint"), contextlib.suppress(FileNotFoundError):
            return self.store.read(self.path)
        return None

    def write(self, checkpoint: bytes, good_epochs: int | None) -> None:
        """Replace the checkpoint, which had finished `good_epochs` if there was one."""
        with self.writing(good_epochs):
            self.claim.check()
            self.store._write(self.path, checkpoint)

    def write_beside(self, name: str, contents: bytes | None, good_epochs: int | None) -> None:
        """Replace another file in the run's folder, or remove it given None."""
        path = posixpath.join(self.store.get_run_path(self.run_id), name)
        with self.writing(good_epochs):
            self.claim.check()
            if contents is None:
                self.store._remove(path)
            else:
                self.store._write(path, contents)

    def writing(self, good_epochs: int | None) -> contextlib.AbstractContextManager[None]:
        """Name the store in any error, and say how much of the run is safe."""
        safe = "it has no checkpoint of this run yet"
        if good_epochs is not None:
            when = f"of epoch {good_epochs}" if good_epochs else "from within the first epoch"
            safe = f"the last good checkpoint is that {when}"
        return self._explaining(f"write; {safe}")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other fits out, on the driver. A store that cannot be written fails here, early."""
        with contextlib.ExitStack() as stack:
            with self._explaining("take the run"):
                stack.enter_context(self.claim.held())
            stack.callback(self.store._remove_leftovers, posixpath.dirname(self.path))
            yield

    def is_shared(self) -> bool:
        """Return whether this process sees the store that the driver sees."""
        try:
            return self.claim.stands()
        except Exception:  # it may lack a package or a key that the driver has
            return False

    def warn_out_of_reach(self) -> None:
        """Say so before training, since afterwards it is too late for the user to choose another store."""
        warnings.warn(
            f"The executors do not share the store of {self.path}, and under Spark Connect they cannot send "
            "checkpoints here. Only the last one will be kept, once the fit has ended, so a fit that fails "
            "cannot be resumed. Use a store that both sides reach, such as s3:// or a shared mount.",
            RuntimeWarning,
            stacklevel=3,
        )

    @contextlib.contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except Taken as error:
            raise ValueError(str(error)) from None
        except Exception as error:  # each file system has exceptions of its own
            raise OSError(
                f"for run_id {self.run_id!r}, the store {self.store!r} failed to {action}. "
                f"The cause: {type(error).__name__}: {error}"
            ) from error

"""Files that only this user can read and that have no name, so they vanish however the process ends."""

import errno
import os
import tempfile
import weakref

import pyarrow as pa

_ON_DISK = "/var/tmp"


def _spill_folder() -> str:
    for setting in ("ROUNDEL_SPILL_DIR", "SPARK_LOCAL_DIRS"):
        if folders := os.environ.get(setting):
            return folders if setting == "ROUNDEL_SPILL_DIR" else folders.split(",")[0]
    usual = tempfile.gettempdir()
    is_better = _is_memory(usual) and os.access(_ON_DISK, os.W_OK) and not _is_memory(_ON_DISK)
    return _ON_DISK if is_better else usual


def _is_memory(folder: str) -> bool:
    """Rows that spill to tmpfs free nothing."""
    number = os.stat(folder).st_dev
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        own = (line for line in mounts if line.split()[2] == f"{os.major(number)}:{os.minor(number)}")
        return any(line.partition(" - ")[2].startswith(("tmpfs", "ramfs")) for line in own)


def open_spill_file(folder: str | None = None) -> tuple[int, str]:
    """A descriptor that the caller owns, and what messages call the file."""
    folder = folder or _spill_folder()
    name = f"a spill file in {folder} (ROUNDEL_SPILL_DIR chooses the folder)"
    try:
        with tempfile.TemporaryFile(prefix="roundel-", dir=folder) as file:
            return os.dup(file.fileno()), name
    except OSError as error:
        raise OSError(error.errno, f"cannot create {name}: {error.strerror}") from None


def serialize(batch: pa.RecordBatch) -> pa.Buffer:
    def write_to(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)

    counter = pa.MockOutputStream()
    write_to(counter)
    buffer = pa.allocate_buffer(counter.size())
    write_to(pa.FixedSizeBufferWriter(buffer))
    return buffer


def deserialize(source: pa.Buffer | pa.NativeFile) -> pa.RecordBatch:
    """Reads what one serialize() wrote, without copying it."""
    (batch,) = pa.ipc.open_stream(source)
    return batch


class BatchFile:
    """Record batches, each of which can be read alone."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.size = 0
        self._name = name
        weakref.finalize(self, os.close, descriptor)

    def append(self, batch: pa.RecordBatch) -> tuple[int, int]:
        """Returns the offset and the size of what was written."""
        data = memoryview(serialize(batch))
        offset, done = self.size, 0
        try:
            while done < len(data):
                done += os.pwrite(self.descriptor, data[done:], offset + done)
        except OSError as error:
            raise OSError(error.errno, f"cannot write {self._name}: {error.strerror}") from None
        self.size += done
        return offset, done

    def read(self, offset: int, size: int) -> pa.RecordBatch:
        buffer = pa.allocate_buffer(size)
        done = 0
        while done < size:
            read = os.preadv(self.descriptor, [memoryview(buffer)[done:]], offset + done)
            if read == 0:
                raise OSError(errno.EIO, f"cannot read {self._name}: it has been cut short")
            done += read
        return deserialize(buffer)

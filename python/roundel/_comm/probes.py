"""Horovod's questions about the build and the job. Roundel answers as a Gloo build would."""

from typing import NoReturn


def mpi_built() -> bool:
    """Return False, as a Gloo build of Horovod does."""
    return False


def mpi_enabled() -> bool:
    """Return False, as a Gloo build of Horovod does."""
    return False


def mpi_threads_supported() -> NoReturn:
    """Raise `ValueError`, since MPI is not in use."""
    raise ValueError("MPI is not in use: Roundel has its own transports")


def gloo_built() -> bool:
    """Return True, as a Gloo build of Horovod does."""
    return True


def gloo_enabled() -> bool:
    """Return True, as a Gloo build of Horovod does."""
    return True


def ddl_built() -> bool:
    """Return False, as a Gloo build of Horovod does."""
    return False


def ccl_built() -> bool:
    """Return False, as a Gloo build of Horovod does."""
    return False

"""Running a test's body in a `torch.distributed` job on the "roundel" backend."""

import datetime
import functools
import inspect
import os
import tempfile

import pytest
import torch.distributed as dist

from support.ranks import run_ranks

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def run_on_backend(fn, size, *args, backend="roundel", seconds=100, **options):
    """Return `fn(rank, size, *args)` from each rank, called between init and destroy."""

    @functools.wraps(fn)
    def in_group(rank, size, path):
        timeout = datetime.timedelta(seconds=seconds)
        dist.init_process_group(backend, f"file://{path}", timeout, size, rank)
        result = fn(rank, size, *args)
        dist.destroy_process_group()
        return result

    with tempfile.TemporaryDirectory() as folder:
        return run_ranks(
            in_group, size, os.path.join(folder, "store"), **{"init": False, "env": LOOPBACK, **options}
        )


def on_backend(*sizes, **options):
    """Like `support.ranks.on_ranks`."""

    def decorate(body):
        def test(size, **others):
            run_on_backend(functools.update_wrapper(functools.partial(body, **others), body), size, **options)

        functools.update_wrapper(test, body)
        test.__signature__ = inspect.Signature(list(inspect.signature(body).parameters.values())[1:])
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate

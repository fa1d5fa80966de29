"""Whether a fit trains on GPUs, and on which."""

import sys

from roundel._comm.objects import allgather_object
from roundel._comm.state import local_rank, rank
from roundel._job.resources import gpu_index, reservation


def choose_gpu(use_gpu: bool | None, count: int) -> int | None:
    """Return this rank's place among the `count` GPUs that it sees, or None for the CPU. Collective."""
    if use_gpu is False:
        return None
    counts, peers = zip(*allgather_object((count, reservation()), "estimator.gpus"), strict=True)
    if not any(counts):
        if use_gpu and rank() == 0:  # a warning would be shown only in the first fit of a reused worker
            print(
                "roundel: use_gpu=True, but no worker has a GPU, so the fit runs on the CPU", file=sys.stderr
            )
        return None
    if without := [number for number, found in enumerate(counts) if not found]:
        raise RuntimeError(
            f"ranks {without} have no GPU, but the others do; give use_gpu=False to train all on the CPU"
        )
    return gpu_index(count, local_rank(), peers=peers)

"""What a rank finds of the variables that `torch.distributed` reads, under any of Roundel's launchers."""

import os
import socket
import subprocess
import sys

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
# What a job inherits when it is started under torchrun.
STALE = dict.fromkeys((*NAMES, "NODE_RANK"), "7") | {
    "MASTER_ADDR": "127.0.0.9",
    "MASTER_PORT": "1",
    "TORCHELASTIC_RUN_ID": "outer",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
}
ALONE = "from roundel._comm import state; state.init(); print(state.size())"


def look(*shard):
    """Return the rank's place, the sums through both backends, and the size of a child process's job."""
    import torch
    import torch.distributed as dist

    assert not {"NODE_RANK", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"} & os.environ.keys()
    assert os.environ["MASTER_ADDR"] == "127.0.0.1"
    if os.environ["RANK"] == "0":
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    sums = []
    dist.init_process_group("roundel" if shard else "gloo")  # and it is left for the engine to end
    for group in (None, dist.new_group(backend="gloo" if shard else "roundel")):
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1.0), group=group)
        sums.append(total.item())
    child = subprocess.check_output(
        [sys.executable, "-c", ALONE], env=os.environ | {"HOROVOD_START_TIMEOUT": "9"}
    )
    return [int(os.environ[name]) for name in NAMES], sums, int(child)


ON_ONE_HOST = [([rank, 2, rank, 2, 0], [3, 3], 1) for rank in range(2)]

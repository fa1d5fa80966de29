"""A program for Horovod's elastic API: three epochs of ten batches, with a commit after each.

As a command it takes a folder, and a JSON object with the keywords of `train`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import cloudpickle

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests


def train(folder, hosts=(), fail=(), how="raise", sizes=(), last=None, sets=()):
    """As epoch e begins, `hosts[e]` is listed, the ranks `fail[e]` fail once, and `sizes[e]` is awaited."""
    import horovod.torch as hvd
    import torch

    hvd.init(process_sets=[hvd.ProcessSet(each) for each in sets])
    folder, torch_seed = Path(folder), torch.manual_seed(os.getpid())
    model = torch.nn.Linear(2, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01, momentum=0.5))
    scaler = torch.amp.GradScaler("cpu")
    state = hvd.elastic.TorchState(
        model, optimizer, scaler=scaler, epoch=0, batch=0, entries=0, sizes=[], struck=[], resets=[]
    )
    state.register_reset_callbacks([lambda: state.resets.append(hvd.size())])

    def begin_epoch():
        epoch = state.epoch
        if epoch not in state.struck:
            state.struck.append(epoch)
            state.commit()
            hvd.barrier()
            if hosts and hvd.rank() == 0:
                (folder / "next").write_text(hosts[epoch])
                (folder / "next").replace(folder / "hosts")
            if fail and hvd.rank() in fail[epoch]:
                time.sleep(2.5 * bool(hosts))  # for the launcher to see them
                os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else 1 / 0
        while sizes and hvd.size() != sizes[epoch]:
            time.sleep(0.05)
            state.check_host_updates()

    @hvd.elastic.run
    def epochs(state):
        state.entries += 1
        while state.epoch < 3:
            begin_epoch()
            while state.batch < 10:
                optimizer.zero_grad()
                scaler.scale(model(torch.randn(4, 2, generator=torch_seed)).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                state.batch += 1
                state.commit()
            state.epoch, state.batch, state.sizes = state.epoch + 1, 0, [*state.sizes, hvd.size()]
            state.commit()

    epochs(state)
    if last is not None:  # is listed after the last commit
        (folder / "hosts").write_text(last)
        time.sleep(2.5)
    assert len(set(map(str, hvd.allgather_object(model.weight.tolist())))) == 1
    started = [os.environ["HOROVOD_HOSTNAME"], int(os.environ["HOROVOD_RANK"])]
    return {
        "rank": hvd.rank(),
        "started": started,
        "sizes": state.sizes,
        "entries": state.entries,
        "resets": state.resets,
    }


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1], **json.loads(sys.argv[2]))))

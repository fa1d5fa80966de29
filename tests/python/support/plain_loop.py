"""A fit whose global batches are known, and torch's own loop over those."""

import torch

RATE, BATCH = 0.05, 4


def in_order(model, **changes):
    """Keywords with which each of two ranks takes its half of the rows in order."""
    return {
        "model": model,
        "optimizer": lambda net: torch.optim.SGD(net.parameters(), lr=RATE),
        "loss": torch.nn.functional.mse_loss,
        "label_cols": ["y"],
        "batch_size": BATCH,
        "epochs": 2,
        "shuffle": False,
        "scale_lr": False,
        "num_proc": 2,
        "verbose": 0,
    } | changes


def train_plainly(model, rows, loss_of, optimizers=None, epochs=2, update=None):
    """`loss_of` takes the numbers of a global batch's rows. `update(loss)` replaces backward and the step."""
    assert rows % (2 * BATCH) == 0
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), lr=RATE)]
    for _ in range(epochs):
        for start in range(0, rows // 2, BATCH):
            model.zero_grad()
            loss = loss_of([half + start + i for half in (0, rows // 2) for i in range(BATCH)])
            if update:
                update(loss)
                continue
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()

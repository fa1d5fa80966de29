"""A fit that divides the optimizer's update gives the bits of one that does not."""

import sys

import pytest
import torch
from torch import nn

import roundel
from support.estimators import make_rows
from support.plain_loop import in_order

ROWS = make_rows(120)


class Wide(nn.Module):
    def __init__(self, may_share):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 1100), nn.Tanh(), nn.Linear(1100, 999), nn.Linear(999, 1))
        self.may_share = may_share

    def forward(self, x):
        return self.layers(x)


def counting_shares(net):
    """Make a worker count its divided updates."""
    shares = sys.modules["roundel.torch._shares"].Shares
    step, shares.count = shares.step, 0

    def counted(*args):
        shares.count += 1
        return step(*args)

    shares.step = counted
    if not net.may_share:
        sys.modules["roundel._frameworks.torch.sharing"].FEWEST_UPDATES = 10**9
    return torch.optim.AdamW(net.parameters(), 1e-3)


def report(net, entry):
    print("divided updates:", sys.modules["roundel.torch._shares"].Shares.count)


def fit(may_share, capsys, **changes):
    given = {"optimizer": counting_shares, "callbacks": [report], "batch_size": 2, "epochs": 2} | changes
    fitted = roundel.TorchEstimator(**in_order(Wide(may_share), feature_cols=["x"], **given)).fit(ROWS)
    return fitted, int(capsys.readouterr().out.split()[-1])


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize(
    ("changes", "divided"),
    [
        ({"num_proc": 2}, 2 * 30 - 3),  # all but the first, and each epoch's last
        ({"num_proc": 3}, 2 * 20 - 3),
        pytest.param({"num_proc": 2, "clip_grad_norm": 0.1}, 2 * 30 - 3, marks=pytest.mark.exhaustive),
    ],
)
def test_the_weights_and_the_state_are_the_same(capsys, changes, divided):
    (shared, count), (whole, none) = fit(True, capsys, **changes), fit(False, capsys, **changes)
    assert (count, none) == (divided, 0)
    same = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(shared.getModel().state_dict(), whole.getModel().state_dict(), **same)
    torch.testing.assert_close(
        *(each.getOptimizer().state_dict()["state"] for each in (shared, whole)), **same
    )
    assert shared.getHistory() == whole.getHistory()


def test_a_checkpoint_within_an_epoch_holds_the_whole_state(capsys, tmp_path):
    def stop_after_checkpoint(batch):
        if batch["y"][0] == pytest.approx(ROWS["y"][40]) and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyError("stopped")
        return batch

    run = {"num_proc": 2, "epochs": 1, "store": str(tmp_path), "checkpoint_every_n_steps": 16}
    run["augment"] = stop_after_checkpoint
    with pytest.raises(roundel.WorkerError, match="stopped"):
        fit(True, capsys, **run, run_id="a")
    resumed, count = fit(True, capsys, **run, run_id="a")
    whole, _ = fit(False, capsys, **run, run_id="b")
    assert count == 30 - 16 - 2
    torch.testing.assert_close(resumed.getModel().state_dict(), whole.getModel().state_dict(), rtol=0, atol=0)


def test_an_optimizer_that_a_hook_watches_stays_whole(capsys):
    def watched(net):
        optimizer = counting_shares(net)
        optimizer.register_step_post_hook(
            lambda *_: optimizer.state[net.layers[2].weight]["exp_avg"].mul_(0.9)
        )
        return optimizer

    assert fit(True, capsys, optimizer=watched, num_proc=2, epochs=1)[1] == 0

"""`virtual_workers` on local processes: what it equals, what it refuses, and how its work is divided."""

import collections
import copy
import os
import signal
import time

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

import roundel
from roundel._fit.virtual.division import Holder, Pace, keepers, moves_for
from support import noisy
from support.estimators import assert_same_weights, settings
from support.many_fits import fit_all

ROWS = noisy.make_rows(61).assign(
    kind=lambda rows: rows["id"] % 3 - (rows["id"] % 7 == 0) * (100 + rows["id"] % 3)
)


class Net(nn.Module):
    """It has a sparse table, a weight that only some batches use, and one that none does."""

    def __init__(self, outputs=1, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.line = nn.Embedding(61, 3, sparse=sparse), nn.Linear(3, outputs)
        self.rare, self.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
        self.steps, self.seen = 0, []

    def forward(self, ids, x):
        self.steps += self.training
        self.seen.append((self.steps, ids))
        output = self.line(x + self.table(ids))
        return output + self.rare * (ids == 5)[:, None] if (ids == 5).any() else output


def clipped(net):
    net.line.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return net


def classes(output, label):
    return F.cross_entropy(output, label.long(), torch.tensor([1.0, 2, 5]))


# The model, the label, the plain loop's loss, and the estimator's own settings.
CASES = {
    "plain": (Net(), "y", None, {"metrics": {"r2": torchmetrics.R2Score(), "mae": F.l1_loss}}),
    "sparse": (Net(sparse=True), "y", None, {}),
    "a hook": (clipped(Net()), "y", None, {}),
    "clipped": (Net(), "y", None, {"clip_grad_norm": 0.5}),
    "accumulated": (Net(), "y", None, {"backward_passes_per_step": 3}),
    "fp16": (Net(), "y", None, {"precision": "fp16"}),
    "classes": (Net(3), "kind", classes, {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))}),
}
COLUMNS = {"feature_cols": ["id", "x"], "input_shapes": None, "input_dtypes": {"id": "int64"}}


def estimator(net, label="y", **changes):
    given = {"optimizer": torch.optim.SGD(net.parameters(), 0.01), "label_cols": [label], "random_seed": 1}
    return roundel.TorchEstimator(
        **settings(net, **COLUMNS | given | {"virtual_workers": 5, "batch_size": 3} | changes)
    )


@pytest.mark.parametrize("label", ["y", "kind"])
def test_a_fit_equals_plain_torch_on_the_same_global_batches(label):
    cases = {name: case for name, case in CASES.items() if case[1] == label}
    estimators = {name: estimator(net, label, epochs=2, **own) for name, (net, _, _, own) in cases.items()}
    for name, future in fit_all(estimators, ROWS).items():
        (given, _, loss, own), fitted = cases[name], future.result()
        plain, model = copy.deepcopy(given), fitted.getModel()
        plain = clipped(plain) if name == "a hook" else plain
        optimizer, passes = torch.optim.SGD(plain.parameters(), 0.05), own.get("backward_passes_per_step", 1)
        batches = [[int(i) for at, ids in model.seen if at == step for i in ids] for step in range(1, 11)]
        outputs = []
        assert model.steps == 10
        assert sorted(np.concatenate(batches[5:])) == list(range(61))
        for step, batch in enumerate(batches):
            output = plain(torch.tensor(batch), torch.tensor(ROWS["x"][batch].tolist()))
            target = torch.tensor(ROWS[label][batch].tolist())
            ((loss(output, target) if loss else F.mse_loss(output[:, 0], target)) / passes).backward()
            outputs.append(output.detach()[:, 0])
            if step % 5 == 4 or (step % 5 + 1) % passes == 0:
                if "clip_grad_norm" in own:
                    nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        if name != "fp16":
            assert_same_weights(model, plain)
        else:  # whose first steps overflow, and are left out
            assert not model.line.weight.equal(given.line.weight)
        if "metrics" in own:
            output, target = (
                torch.cat(outputs[5:]),
                torch.tensor(ROWS["y"][np.concatenate(batches[5:])].tolist()),
            )
            figures = fitted.getHistory()[1]["train"]
            assert figures["r2"] == pytest.approx(
                torchmetrics.functional.r2_score(output, target).item(), 1e-4
            )
            assert figures["mae"] == pytest.approx(F.l1_loss(output, target).item(), 1e-5)


def test_a_checkpoint_from_mid_epoch_resumes_on_other_workers_and_only_with_as_many_virtual_ones(tmp_path):
    def fails(batch):
        seen.append(None)
        assert len(seen) < 4 * 8
        return batch

    rows, seen, run = (
        noisy.make_rows(),
        [],
        {"store": tmp_path, "run_id": "run", "checkpoint_every_n_steps": 2},
    )
    with pytest.raises(roundel.WorkerError):
        noisy.torch_estimator(num_proc=2, augment=fails, **run).fit(rows)
    with pytest.raises(ValueError, match="virtual_workers was 8, and is now 4"):
        noisy.torch_estimator(num_proc=1, virtual_workers=4, **run).fit(rows)
    resumed = noisy.torch_estimator(num_proc=3, **run).fit(rows[::-1])
    assert noisy.bits(resumed) == noisy.bits(noisy.torch_estimator(num_proc=1).fit(rows))


class Stateful(Net):
    """Each kind of state changes what it returns."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(()), persistent=False)
        self.mean, self.total, self.counts = torch.zeros(()), 0.0, np.zeros(2)
        self.stats, self.recent = (
            {"steps": 0, "rows": collections.defaultdict(list)},
            collections.deque(maxlen=2),
        )
        kinds = torchmetrics.SpearmanCorrCoef, torchmetrics.KendallRankCorrCoef
        self.figures = torchmetrics.MetricCollection([kind() for kind in kinds])

    def forward(self, ids, x):
        if not x.is_meta:
            self.stats["rows"][self.training].append(len(x))
        if self.training and not x.is_meta:
            for each in (self.cache, self.mean):
                each.mul_(0.5).add_(x.mean())
            self.total += x.mean()
            self.counts += 1
            self.stats["steps"] += 1
            self.recent.append(x.mean().item())
            self.figures.update(x[:, 0], x[:, 1])
        counted = self.counts[0] + self.stats["steps"] + sum(self.stats["rows"].get(True, [0])[:3])
        return (
            super().forward(ids, x) + self.cache + self.mean + self.total + sum(self.recent) + counted / 100
        )


def test_what_steps_change_in_place_is_the_same_on_any_processes_and_after_a_restart(tmp_path):
    shared = {"epochs": 2, "validation": 0.2}
    calm = estimator(Stateful(), num_proc=1, **shared).fit(ROWS)
    strike = noisy.Strike(tmp_path, {1: (12, signal.SIGKILL)})
    restarts = {"augment": strike, "max_restarts": 1, "checkpoint_every_n_steps": 1}
    struck = estimator(Stateful(), num_proc=2, **shared, **restarts).fit(ROWS)
    assert len(strike.ran()) == 4
    assert noisy.bits(struck) == noisy.bits(calm)
    for model in (calm.getModel(), struck.getModel()):
        assert (model.stats["steps"], model.counts.tolist()) == (8, [8, 8])
        assert {side: sum(rows) for side, rows in model.stats["rows"].items()} == {
            True: 2 * 49,
            False: 2 * 12,
        }
        assert [len(torch.cat(each.preds)) for each in model.figures.values()] == [2 * 49] * 2


def test_a_slow_process_sheds_work_and_the_bits_stay(tmp_path):
    def slow(batch):
        time.sleep(0.009 if os.environ["RANK"] == "1" else 0.001)
        (tmp_path / f"{os.environ['RANK']} {roundel.torch.rank()}").touch()
        return batch

    rows, shared = noisy.make_rows(), {"epochs": 10, "validation": None}
    fitted = noisy.torch_estimator(num_proc=2, augment=slow, **shared).fit(rows)
    assert (tmp_path / "1 4").exists()
    assert (tmp_path / "0 4").exists()
    assert noisy.bits(fitted) == noisy.bits(noisy.torch_estimator(num_proc=1, **shared).fit(rows))


def test_only_a_process_that_stays_slower_sheds():
    pace = Pace([6, 6])
    for seconds in [(0.06, 0.12), (0.06, 0.065), (0.06, 0.12)]:
        for _ in range(10):
            pace.note(seconds)
    assert pace.better is None
    for _ in range(10):
        pace.note((0.06, 0.12))
    assert pace.better.counts == [8, 4]


def test_a_second_copy_lies_on_another_host_and_moves_only_if_it_must():
    holders = [Holder(0, {0, 1}), Holder(0, {0, 2}), Holder(1, {3}), Holder(2, {1, 2, 3})]
    kept = keepers([range(1), range(1, 3), range(3, 4), range(4, 4)], holders, twice=True)
    assert kept == [{0, 3}, {1, 2}, {0, 1, 2, 3}, set()]
    assert moves_for(kept, holders) == [(3, 2, 0), (1, 0, 1), (0, 0, 2), (1, 0, 2), (2, 1, 2)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shuffle": False}, "shuffle cannot be False"),
        ({"train_minibatch_fn": print}, "cannot be used with train_minibatch_fn"),
        (
            {"gradient_compression": roundel.torch.Compression.fp16},
            "cannot be used with gradient_compression",
        ),
        ({"num_proc": 6}, "virtual_workers is 5, so num_proc cannot be 6"),
        ({"num_proc": (3, 2)}, "the least and the most"),
        ({"virtual_workers": 0}, "virtual_workers must be at least 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        estimator(Net(), **changes).fit(ROWS)


class Meddling(Net):
    def __init__(self, meddle):
        super().__init__()
        self.meddle, self.cache = meddle, torch.ones(10**5)

    def forward(self, ids, x):
        if roundel.torch.is_initialized():
            self.meddle(self, x)
        return super().forward(ids, x)


def test_steps_that_cannot_work_are_refused():
    def differs(model, entry):
        model.rare.data += roundel.torch.rank()

    net = Net()
    net.table.max_norm = 1
    cases = {
        "cannot call a collective": estimator(Meddling(lambda net, x: roundel.torch.allreduce(x))),
        "changes the parameter 'rare'": estimator(Meddling(lambda net, x: net.rare.data.add_(1))),
        "large tensor 'cache'": estimator(Meddling(lambda net, x: net.cache.add_(1))),
        "max_norm does in 'table'": estimator(net),
        "such as LBFGS": estimator(Net(), optimizer=lambda net: torch.optim.LBFGS(net.parameters())),
        "of PearsonCorrCoef is not": estimator(Net(), metrics={"r": torchmetrics.PearsonCorrCoef()}),
        "there are 61 training row": estimator(Net(), virtual_workers=62),
        "processes have different weights": estimator(Net(), callbacks=[differs]),
    }
    for message, future in fit_all(cases, ROWS).items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            future.result()

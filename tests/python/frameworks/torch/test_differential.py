"""Each case is trained by an estimator and by a plain loop. An epoch is one step on all the rows."""

import functools
import inspect
import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing import assert_close

import roundel
from support.many_fits import fit_all
from support.torch_cases import CASES, FOR_ONE_WORKER, NOT_RESUMED, keywords

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|weight_norm)")

SEED, EPOCHS = 3, 4
X = torch.linspace(-1, 1, 33).reshape(3, 11).T.pow(torch.tensor([1, 2, 3]))  # the workers get 6 and 5 rows
Y = X @ torch.tensor([[1.0], [-2.0], [0.5]])
ROWS = pd.DataFrame({"x": X.tolist(), "y": Y.flatten().tolist()})
SHARED = {
    "feature_cols": ["x"],
    "input_shapes": [[-1, 3]],
    "label_cols": ["y"],
    "batch_size": len(X),
    "shuffle": False,
    "scale_lr": False,
    "random_seed": SEED,
    "verbose": 0,
}
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
FOR_WORKERS = {1: list(CASES), 2: [name for name in CASES if name not in FOR_ONE_WORKER]}
ALL = [(name, workers) for workers, names in FOR_WORKERS.items() for name in names]


def step(model, optimizer, loss):
    """Return the loss before the step."""
    losses = []

    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        losses.append(loss(model(X), Y))
        losses[-1].backward()
        return losses[-1]

    if inspect.signature(optimizer.step).parameters["closure"].default is None:
        closure()
        optimizer.step()
    else:
        optimizer.step(closure)
    return losses[0].item()


def plain_loop(name):
    """Return the case's keywords after training, and each epoch's loss."""
    made, losses = keywords(name), []
    model, scheduler = made["model"], made.get("lr_scheduler")
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(SEED)
    if not model.training:
        model.train()
    for _ in range(EPOCHS):
        losses.append(step(model, made["optimizer"], made["loss"]))
        if scheduler is not None:
            scheduler.step(*losses[-1:] if isinstance(scheduler, ReduceLROnPlateau) else ())
        for callback in made.get("callbacks", ()):
            callback(model, None)
    model.eval()
    return made, losses


def estimator(name, **changes):
    return roundel.TorchEstimator(**keywords(name) | SHARED | changes)


def losses_of(fitted):
    return [entry["train"]["loss"] for entry in fitted.getHistory()]


def classes_in(model):
    """torch makes a class for each parametrized layer, and for each script or graph."""
    own = [
        each
        for each in model.modules()
        if not isinstance(each, torch.jit.ScriptModule | torch.fx.GraphModule)
    ]
    kinds = [type(each) for each in (*own, *model.parameters())]
    return [kind if kind.__module__.startswith("support.") else kind.__name__ for kind in kinds]


def assert_same(fitted, made):
    ours, theirs = fitted.getModel(), made["model"]
    assert classes_in(ours) == classes_in(theirs)
    assert_close(dict(ours.state_dict()), dict(theirs.state_dict()), **CLOSE)
    assert [w.requires_grad for w in ours.parameters()] == [w.requires_grad for w in theirs.parameters()]
    assert_close(torch.tensor(fitted.transform(ROWS)["y__output"]).float(), theirs(X).flatten(), **CLOSE)


@pytest.fixture(scope="module")
def fits():
    @functools.cache
    def on(workers):
        names = FOR_WORKERS[workers]
        return fit_all({name: estimator(name, num_proc=workers, epochs=EPOCHS) for name in names}, ROWS)

    return on


@pytest.fixture(scope="module")
def resumed_fits(tmp_path_factory):
    @functools.cache
    def on(workers):
        names = sorted(FOR_ONE_WORKER if workers == 1 else set(FOR_WORKERS[2]) - NOT_RESUMED)
        run = {"store": tmp_path_factory.mktemp("store"), "num_proc": workers, "epochs": EPOCHS // 2}
        return [
            fit_all({name: estimator(name, run_id=str(i), **run) for i, name in enumerate(names)}, ROWS)
            for _ in range(2)
        ]

    return on


@pytest.mark.parametrize(("name", "workers"), ALL)
def test_a_fit_equals_a_plain_loop(fits, tmp_path, name, workers):
    fitted, (made, losses) = fits(workers)[name].result(), plain_loop(name)

    assert losses_of(fitted) == pytest.approx(losses, rel=1e-4)
    assert_same(fitted, made)
    if workers == 1:
        fitted.save(tmp_path / "model.zip")
        fitted = roundel.TorchModel.load(tmp_path / "model.zip")
        assert_same(fitted, made)

    # Ties, hooks and the optimizer's state have come back if both go on alike.
    step(fitted.getModel(), fitted.getOptimizer(), torch.nn.functional.l1_loss)
    step(made["model"], made["optimizer"], torch.nn.functional.l1_loss)
    assert_same(fitted, made)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_RESUMED])
def test_a_resumed_fit_equals_a_plain_loop(resumed_fits, name):
    first, second = (each[name].result() for each in resumed_fits(1 if name in FOR_ONE_WORKER else 2))
    made, losses = plain_loop(name)

    assert losses_of(first) + losses_of(second) == pytest.approx(losses, rel=1e-4)
    assert_same(second, made)

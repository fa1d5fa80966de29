"""`sharded=True`, against one process that takes the mean of every rank's gradients."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn, optim

import roundel.torch as hvd
from roundel.torch import _overlap, _shares
from support.ranks import on_ranks, run_ranks

OPTIMIZERS = [
    *(functools.partial(kind, lr=0.01) for kind in _shares.ELEMENTWISE),
    functools.partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1),
    functools.partial(optim.Adam, amsgrad=True, foreach=True),
    functools.partial(optim.AdamW, fused=True),
    functools.partial(optim.RMSprop, centered=True, momentum=0.5),
]


def network():
    """Two weights of odd sizes are divided, the first into several pieces. The rest is too small."""
    _shares._PIECE = 1 << 14
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(331, 277), nn.Tanh(), nn.Linear(277, 101), nn.Linear(101, 1))


def loss_of(model, rank, step):
    rows = torch.randn(3, 331, generator=torch.Generator().manual_seed(100 * step + rank))
    return (model(rows.to(model[0].weight.dtype)) - 1).pow(2).mean()


class Twins:
    def __init__(self, make=optim.Adam, model=None, **options):
        self.model = model or network()
        self.reference = copy.deepcopy(self.model)
        self.optimizer = hvd.DistributedOptimizer(make(self.model.parameters()), sharded=True, **options)
        self.plain = make(self.reference.parameters())
        self.steps = 0

    def backward(self, loss=loss_of):
        self.optimizer.zero_grad()
        self.plain.zero_grad()
        loss(self.model, hvd.rank(), self.steps).backward()
        for rank in range(hvd.size()):
            (loss(self.reference, rank, self.steps) / hvd.size()).backward()
        self.steps += 1

    def train(self, steps, loss=loss_of):
        for _ in range(steps):
            self.backward(loss)
            self.optimizer.step()
            self.plain.step()

    def check(self):
        """Two terms have one sum, so two ranks give the very bits."""
        tolerance = {"rtol": 0, "atol": 0} if hvd.size() <= 2 else {}
        torch.testing.assert_close(self.model.state_dict(), self.reference.state_dict(), **tolerance)
        self.optimizer.consolidate_state_dict()
        states = (each.state_dict()["state"] for each in (self.optimizer, self.plain))
        torch.testing.assert_close(*states, **tolerance)


@on_ranks(1, 2, 3)
def test_every_allowed_optimizer_equals_itself_in_one_process(rank, size):
    for make in OPTIMIZERS:
        twins = Twins(make, network().double() if size == 3 else None)
        for _ in range(2):  # it goes on after its state was whole
            twins.train(3)
            twins.check()


@on_ranks(3)
def test_a_rank_holds_a_third_of_the_state(rank, size):
    twins = Twins()
    twins.train(2)
    held = sum(own["exp_avg"].untyped_storage().nbytes() for own in twins.optimizer.state.values())
    assert held / sum(each.nbytes for each in twins.model.parameters()) == pytest.approx(1 / 3, abs=0.02)


def saved_after(rank, size, steps, earlier):
    model = network().double()
    optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters()), sharded=True)
    for step in range(4):  # loading replaces shares that exist already
        if step == 2 and earlier:
            model.load_state_dict(earlier[0])
            optimizer.load_state_dict(earlier[1])
        optimizer.zero_grad()
        loss_of(model, 0, steps[step]).backward()
        optimizer.step()
    optimizer.consolidate_state_dict()
    return model.state_dict(), optimizer.state_dict()


def test_a_state_dict_goes_on_with_any_number_of_ranks():
    first = run_ranks(saved_after, 2, [0, 1, 2, 3], None)[1]
    second = run_ranks(saved_after, 3, [9, 9, 4, 5], first)[2]
    threads, piece = torch.get_num_threads(), _shares._PIECE
    optimizer = optim.Adam((model := network().double()).parameters())
    torch.set_num_threads(threads)
    _shares._PIECE = piece
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model, 0, step).backward()
        optimizer.step()
    torch.testing.assert_close(second[0], model.state_dict())
    torch.testing.assert_close(second[1]["state"], optimizer.state_dict()["state"])


@on_ranks(2)
def test_a_share_is_never_taken_for_the_whole(rank, size):
    twins = Twins()
    twins.train(2)
    assert twins.model[0].weight.grad is None
    for save in (twins.optimizer.state_dict, functools.partial(pickle.dumps, twins.optimizer)):
        with pytest.raises(RuntimeError, match=r"call optimizer.consolidate_state_dict\(\) on every rank"):
            save()
    hvd.broadcast_optimizer_state(twins.optimizer, 1)
    assert type(copy.deepcopy(twins.optimizer)) is optim.Adam
    twins.train(1)
    twins.check()


@on_ranks(2)
def test_clipping_closures_hooks_and_schedulers_see_whole_tensors(rank, size):
    twins = Twins()
    pairs = (twins.model, twins.optimizer), (twins.reference, twins.plain)
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for _, optimizer in pairs]
    twins.train(2)
    twins.backward()
    twins.optimizer.synchronize()
    with twins.optimizer.skip_synchronize():
        for (model, optimizer), scheduler in zip(pairs, schedulers, strict=True):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()

    twins.optimizer.step(twins.backward)
    twins.plain.step()

    seen = []
    for model, optimizer in pairs:
        optimizer.register_step_pre_hook(
            lambda *_, m=model: nn.utils.clip_grad_value_(m[0].weight, float(m[0].weight.grad.max()) / 9)
        )
        optimizer.register_step_post_hook(lambda *_, m=model: seen.append(m[0].weight.clone()))
    twins.train(1)
    assert len(seen) == 2 and torch.equal(*seen)
    twins.check()


@on_ranks(2)
def test_weights_that_are_unused_frozen_or_moved(rank, size):
    def first_layer_only(model, rank, step):
        return loss_of(model[:1], rank, step) if rank or step == 3 else loss_of(model, rank, step)

    twins = Twins()
    twins.train(5, first_layer_only)
    for model in (twins.model, twins.reference):
        model[0].weight.data = model[0].weight.data.clone()
        model[2].weight.data = model[2].weight.data.T.contiguous().T
    twins.train(2)
    for model in (twins.model, twins.reference):
        model[0].weight.requires_grad_(False)
    twins.train(2)
    torch.testing.assert_close(twins.model.state_dict(), twins.reference.state_dict())


@on_ranks(2)
def test_sparse_gradients_and_half_weights(rank, size):
    def embedded(model, rank, step):
        return model[1](model[0](torch.tensor([rank, step + 5]))).pow(2).mean()

    torch.manual_seed(0)
    twins = Twins(optim.Adagrad, nn.Sequential(nn.Embedding(999, 64, sparse=True), nn.Linear(64, 500)))
    with torch.sparse.check_sparse_tensor_invariants():
        twins.train(3, embedded)
    twins.check()
    twins = Twins(model=network().bfloat16())
    twins.train(3)
    twins.check()


@pytest.mark.parametrize("overlaps", [False, True])
@on_ranks(2, env={"ROUNDEL_TRANSPORT": "tcp"})
def test_over_tcp(rank, size, overlaps):
    _overlap.worthwhile, _overlap.BUCKET_BYTES = lambda params, ranks: overlaps, 1000
    twins = Twins()
    twins.train(3)
    twins.check()


@on_ranks(2)
def test_a_rank_cannot_join_while_it_holds_a_share(rank, size):
    twins = Twins()
    twins.train(2)
    if rank == 0:
        with pytest.raises(
            hvd.HorovodInternalError, match="is sharded and needs every rank, but rank 1 has joined"
        ):
            twins.train(1)
    hvd.join()
    assert torch.equal(*hvd.allgather(twins.model[0].weight[None]))


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused(rank, size):
    class Own(optim.Adam):
        pass

    weights = list(network().parameters())
    for kind in (optim.LBFGS, optim.Adafactor, Own):
        with pytest.raises(ValueError, match=f"each element by itself, which {kind.__name__} is not known"):
            hvd.DistributedOptimizer(kind(weights), sharded=True)
    with pytest.raises(ValueError, match="op=Adasum"):
        hvd.DistributedOptimizer(optim.Adam(weights), op=hvd.Adasum, sharded=True)

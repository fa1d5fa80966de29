"""DistributedOptimizer around an optimizer that holds another."""

import torch

import roundel.torch as hvd
from support.ranks import on_ranks
from support.twins import assert_twins, loss_of, mean_loss, momentum, network, take_step, twins


class Lookahead(torch.optim.Optimizer):
    """Goes half as far as the inner optimizer. It has a state of its own, and skips `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = {"steps": 0}

    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        for param in params:
            self.state.setdefault(param, {"slow": param.detach().clone()})
        loss = self.inner.step(closure)
        self.state["steps"] += 1
        for param in params:
            param.data.copy_(self.state[param]["slow"].lerp_(param.data, 0.5 / self.state["steps"]))
        return loss

    def zero_grad(self):
        self.inner.zero_grad()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Forwarding(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, closure=None):
        return self.inner.step(closure)


class Duck:
    """It has an optimizer's methods, but not its class."""

    def __init__(self, inner):
        self.inner = inner

    param_groups = property(lambda self: self.inner.param_groups)

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


@on_ranks(2)
def test_an_optimizer_may_wrap_another(rank, size):
    for outer in (Lookahead, Forwarding, Duck):
        model, reference = network(), network()
        original, plain = outer(momentum(model)), outer(momentum(reference))
        take_step(plain, loss_of(reference, 0, 9))
        if rank == 0:  # as if it alone had read a checkpoint
            take_step(original, loss_of(model, 0, 9))
        optimizer = hvd.DistributedOptimizer(original, model.named_parameters())
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        for step in range(2):
            take_step(optimizer, loss_of(model, rank, step))
            take_step(plain, mean_loss(reference, range(size), step))
        assert_twins(model, reference)
        for each in (original, optimizer) if outer is Lookahead else ():
            each.load_state_dict(plain.inner.state_dict())
            assert optimizer.param_groups is original.param_groups is original.inner.param_groups


@on_ranks(2)
def test_a_line_search_inside_another_optimizer_follows_the_mean_loss(rank, size):
    def search(model):
        return Forwarding(torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe"))

    def evaluate(model, ranks):
        model.zero_grad()
        loss = mean_loss(model, ranks, 0)
        loss.backward()
        return loss

    model, optimizer, reference, plain = twins(search)
    optimizer.step(lambda: evaluate(model, [rank]))
    plain.step(lambda: evaluate(reference, range(size)))
    assert_twins(model, reference)

"""The states and the sampler of Horovod's elastic API, in a job of fixed size."""

import random

import pytest
import torch

import roundel.torch as hvd
from roundel.torch.elastic import state as handlers
from support.ranks import on_ranks


@on_ranks(2)
def test_a_sync_is_saved_and_a_restore_undoes_changes_in_place(rank, size):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, rank + 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, seen=[rank])

    @hvd.elastic.run
    def train(state, by):
        for _ in range(2):
            model(torch.ones(1)).backward()
            optimizer.step()
            scheduler.step()
            state.seen.append(by)
            assert (model.weight.item(), optimizer.param_groups[0]["lr"], state.seen) == (0, 0.5, [0, by])
            state.restore()
        return state.scheduler is scheduler, scheduler.last_epoch, model.weight.item(), state.seen

    assert train(state, by=7) == (True, 0, 1, [0])


@on_ranks(2)
def test_a_mismatch_passes_through(rank, size):
    with pytest.raises(hvd.HorovodInternalError, match="shape"):
        hvd.elastic.run(lambda _: hvd.allreduce(torch.ones(rank + 1)))(hvd.elastic.TorchState())


@on_ranks(3)
def test_the_sampler_divides_what_is_left(rank, size):
    sampler, order = hvd.elastic.ElasticSampler(range(7), seed=4), list(range(7))
    sampler.set_epoch(2)
    random.Random(6).shuffle(order)
    assert list(sampler) == [*order, *order[:2]][rank::3]
    sampler.record_batch(0, 2)
    hvd.elastic.TorchState(sampler=sampler).sync()
    assert (list(sampler), len(sampler), sampler.processed_num) == ([order[6]], 1, 6)


@on_ranks(1)
def test_the_first_handler_that_matches_keeps_an_object(rank, size):
    class Keeping(handlers.StateHandler):
        def save(self):
            saved.append(self.value)

    saved, first, second = [], torch.nn.ReLU(), torch.nn.ReLU()
    handlers.set_handler_registry([(torch.nn.ReLU, Keeping), *handlers.get_handler_registry()])
    state = hvd.elastic.TorchState(first)
    state.model = second
    assert saved == [first, second]

"""DistributedOptimizer, against one process that sees every rank's batches."""

import copy
import gc
import itertools
import pickle
import warnings

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from roundel.torch import _overlap
from support.ranks import on_ranks, run_ranks
from support.twins import (
    assert_twins,
    both_modes,
    loss_of,
    mean_loss,
    momentum,
    network,
    take_step,
    twins,
    use,
)


@both_modes
@on_ranks(1, 3)
def test_training_equals_one_process_on_the_mean_loss(rank, size, mode):
    use(mode)
    for make, options in [
        (momentum, {}),
        (lambda model: torch.optim.Adam(model.parameters(), fused=True), {"gradient_predivide_factor": 3}),
        (momentum, {"groups": 2, "gradient_predivide_factor": 0.5}),
        (momentum, {"groups": 100}),
        (momentum, {"op": hvd.Sum}),
    ]:
        model, optimizer, reference, plain = twins(make, **options)
        for step in range(3):
            take_step(optimizer, loss_of(model, rank, step))
            take_step(plain, mean_loss(reference, range(size), step) * (size if "op" in options else 1))
        assert_twins(model, reference)
        torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)


@both_modes
@on_ranks(2)
def test_listed_groups_and_compression(rank, size, mode):
    use(mode)
    model = network()
    groups = [[model[0].weight, model[3].bias], [model[2].bias]]
    _, optimizer, reference, plain = twins(model=model, groups=groups, compression=hvd.Compression.fp16)
    take_step(optimizer, loss_of(model, rank, 0))
    take_step(plain, mean_loss(reference, range(size), 0))
    assert_twins(model, reference, rtol=0, atol=2e-4)
    assert all(torch.equal(param.grad, param.grad.half().double()) for param in model.parameters())
    with pytest.warns(DeprecationWarning, match="num_groups"):
        twins(num_groups=2)


@both_modes
@on_ranks(2)
def test_accumulation_adds_up_and_a_remainder_is_applied_by_an_early_step(rank, size, mode):
    use(mode)
    model, optimizer, reference, plain = twins(backward_passes_per_step=2)
    batches = [5, 4]  # for each rank, in each epoch
    for _epoch in range(2):
        for first in range(0, batches[rank], 2):
            take_step(
                optimizer, *(loss_of(model, rank, i) for i in range(first, min(first + 2, batches[rank])))
            )
        last = hvd.join()
        hvd.broadcast_parameters(model.state_dict(), last)
        hvd.broadcast_optimizer_state(optimizer, last)
        for first in range(0, 5, 2):
            made = [(other, i) for other in range(size) for i in range(first, min(first + 2, batches[other]))]
            take_step(plain, *(loss_of(reference, *each) / size for each in made))
    assert_twins(model, reference)


@both_modes
@on_ranks(2)
def test_one_pass_too_many_raises(rank, size, mode):
    use(mode)
    model, optimizer, _, _ = twins()
    with pytest.raises(AssertionError, match=r"gradient of 3\.\w+ .* backward_passes_per_step=1"):
        take_step(optimizer, *(loss_of(model, rank, step) for step in range(2)))
    optimizer.set_backward_passes_per_step(2)
    take_step(optimizer, *(loss_of(model, rank, step) for step in range(2)))
    assert optimizer.backward_passes_per_step == 2
    del optimizer
    gc.collect()
    take_step(momentum(model), *(loss_of(model, rank, step) for step in range(3)))


@both_modes
@on_ranks(2)
def test_ranks_may_take_different_branches(rank, size, mode):
    use(mode)
    torch.manual_seed(0)
    branches = nn.ModuleList(nn.Linear(4, 1) for _ in range(4)).double()
    branches[3].requires_grad_(False)
    model, optimizer, reference, plain = twins(model=branches)
    for step in range(3):
        take_step(optimizer, loss_of(model[rank], rank, step))
        take_step(plain, sum(loss_of(reference[other], other, step) for other in range(size)) / size)
    assert_twins(model, reference)
    assert model[2].weight.grad is None
    assert model[3].weight.grad is None


@both_modes
@on_ranks(2)
def test_parameters_that_are_unfrozen_or_added_later_are_reduced(rank, size, mode):
    use(mode)
    start = network()
    start[0].requires_grad_(False)
    model, optimizer, reference, plain = twins(lambda model: momentum(model[:3]), start)
    for step in range(4):
        for each, its_optimizer in ((model, optimizer), (reference, plain)):
            each.zero_grad()
            if step == 1:
                each[0].requires_grad_(True)
            if step == 2:
                its_optimizer.add_param_group({"params": each[3].parameters()})
        take_step(optimizer, loss_of(model, rank, step))
        take_step(plain, mean_loss(reference, range(size), step))
    assert_twins(model, reference)


@both_modes
@on_ranks(2)
def test_discarded_and_edited_gradients_count_as_they_stand_at_the_step(rank, size, mode):
    use(mode)
    model, optimizer, reference, plain = twins()
    discards = [optimizer.zero_grad, lambda: optimizer.zero_grad(set_to_none=False), model.zero_grad]
    for step, discard in enumerate(
        [*discards, lambda: optimizer.load_state_dict(optimizer.state_dict()) or model.zero_grad()]
    ):
        _overlap._CAUTIOUS_STEPS = 0
        optimizer.zero_grad(set_to_none=True)
        assert model[0].weight.grad is None
        if rank == 1:
            loss_of(model, rank, 99).backward()
            discard()
        loss_of(model, rank, step).backward()
        model[2].bias.grad *= rank
        optimizer.step()

        plain.zero_grad()
        (loss_of(reference, 0, step) / size).backward()
        reference[2].bias.grad.zero_()
        (loss_of(reference, 1, step) / size).backward()
        plain.step()
    assert_twins(model, reference)


@both_modes
@on_ranks(2)
def test_optimizers_with_the_same_names_do_not_mix(rank, size, mode):
    use(mode)
    if rank == 0:
        hvd.DistributedOptimizer(momentum(nn.Linear(1, 1)))
    pairs = [twins(), twins()]
    for step in range(2):
        for i in (rank, 1 - rank):
            pairs[i][1].zero_grad()
            loss_of(pairs[i][0], rank, step + 10 * i).backward()
        for i, (_, optimizer, reference, plain) in enumerate(pairs):
            optimizer.step()
            take_step(plain, mean_loss(reference, range(size), step + 10 * i))
    for model, _, reference, _ in pairs:
        assert_twins(model, reference)


@on_ranks(2)
def test_a_bare_step_after_synchronize_warns_and_reduces_again(rank, size):
    model, optimizer, _, _ = twins(op=hvd.Sum)
    model[3].bias.sum().backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match="skip_synchronize"):
        optimizer.step()
    assert model[3].bias.grad == 4


@both_modes
@pytest.mark.parametrize("lbfgs", [False, True])
@on_ranks(2)
def test_gradients_are_reduced_after_a_closure(rank, size, mode, lbfgs):
    use(mode)

    def line_search(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        return loss

    model, optimizer, reference, plain = twins(line_search if lbfgs else momentum)
    expected = (mean_loss(model, range(size), 0) if lbfgs else loss_of(model, rank, 0)).item()
    assert optimizer.step(lambda: closure(optimizer, loss_of(model, rank, 0))).item() == pytest.approx(
        expected
    )
    plain.step(closure=lambda: closure(plain, mean_loss(reference, range(size), 0)))
    assert_twins(model, reference)


@both_modes
@pytest.mark.parametrize("sparse_as_dense", [False, True])
@on_ranks(2)
def test_sparse_gradients_with_unused_tables_and_a_joined_rank(rank, size, mode, sparse_as_dense):
    use(mode)

    def loss(model, rank, step):
        # Rank 0 starts with the second table and rank 1 with the first, which have one shape.
        return model[2](model[(1 + rank + step) % 2](torch.tensor([rank, step, step]))).pow(2).mean()

    torch.manual_seed(0)
    tables = nn.ModuleList([*(nn.Embedding(5, 4, sparse=True) for _ in range(2)), nn.Linear(4, 1)])
    model, optimizer, reference, plain = twins(
        lambda model: torch.optim.SGD(model.parameters(), 0.1), tables, sparse_as_dense=sparse_as_dense
    )
    for step in range(2 + rank):
        take_step(optimizer, loss(model, rank, step))
        assert model[0].weight.grad.is_sparse
    hvd.broadcast_parameters(model.named_parameters(), hvd.join())
    for step in range(3):
        take_step(
            plain, sum(loss(reference, other, step) for other in range(size) if step < 2 + other) / size
        )
    assert_twins(model, reference)


@on_ranks(3, init=False)
def test_a_process_set_trains_apart(rank, size):
    pair = hvd.ProcessSet([0, 2])
    hvd.init(process_sets=[pair])
    model, optimizer, reference, plain = twins(process_set=pair)
    take_step(optimizer, loss_of(model, rank, 0))
    take_step(plain, mean_loss(reference, pair.ranks if pair.included() else [rank], 0))
    assert_twins(model, reference)


@on_ranks(2)
def test_adasum_combines_the_changes_of_local_steps(rank, size):
    model, optimizer, reference, plain = twins(op=hvd.Adasum)
    starts = copy.deepcopy(list(model.parameters()))
    take_step(plain, loss_of(reference, rank, 0))
    loss_of(model, rank, 0).backward()
    optimizer.synchronize()
    assert torch.equal(model[0].weight.grad, reference[0].weight.grad)
    optimizer.step()
    for param, start, local in zip(model.parameters(), starts, reference.parameters(), strict=True):
        torch.testing.assert_close(param, start + hvd.allreduce((local - start).detach(), op=hvd.Adasum))
    with pytest.raises(AssertionError, match="Adasum"):
        optimizer.skip_synchronize()


@on_ranks(2)
def test_the_result_is_the_same_kind_of_optimizer_with_the_same_state(rank, size):
    model = network()
    original = torch.optim.Adam(
        [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[2].parameters()}]
    )
    before = torch.optim.lr_scheduler.ExponentialLR(original, 0.5)
    take_step(original, loss_of(model, 0, 0))
    steps = []
    original.register_step_post_hook(lambda *_: steps.append(1))
    optimizer = hvd.DistributedOptimizer(original)
    assert isinstance(optimizer, torch.optim.Adam)
    assert (type(optimizer).__name__, optimizer is original) == ("Adam", False)
    optimizer.load_state_dict(optimizer.state_dict())
    after = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with warnings.catch_warnings(action="error"):
        take_step(optimizer, loss_of(model, rank, 1))
        before.step()
        after.step()
    assert (optimizer.state[model[0].weight]["step"], steps) == (2, [1])
    assert optimizer.param_groups[0]["lr"] == original.param_groups[0]["lr"] == 0.125
    assert torch.equal(*hvd.allgather(model[0].weight.detach()[None]))
    restored = pickle.loads(pickle.dumps(optimizer))
    assert type(restored) is torch.optim.Adam
    torch.testing.assert_close(restored.state_dict()["state"], optimizer.state_dict()["state"])


@on_ranks(1)
def test_bad_arguments_are_named(rank, size):
    model = network()
    named = list(model.named_parameters())
    for words, options in {
        "tuples": {"named_parameters": model.parameters()},
        r"repeats the names \['0.weight'\]": {"named_parameters": [*named, named[0]]},
        r"lacks .* positions \[0\]": {"named_parameters": named[1:]},
        "backward_passes_per_step": {"backward_passes_per_step": 0},
        "gradient_predivide_factor": {"gradient_predivide_factor": 2, "op": hvd.Sum},
        "groups must be .* 0": {"groups": 0},
        "groups must be .*'two'": {"groups": "two"},
        "groups must be": {"groups": [model[0].weight]},
        "more than once": {"groups": [[model[0].weight]] * 2},
        "not registered": {"process_set": hvd.ProcessSet([0])},
    }.items():
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(momentum(model), **options)
    wrapped = hvd.DistributedOptimizer(momentum(model), [*named, ("extra", torch.ones(1))])
    with pytest.raises(ValueError, match="already"):
        hvd.DistributedOptimizer(wrapped)


def test_a_large_model_on_several_hosts_reduces_during_backward(hosts):
    def started_early(rank, size):
        model = nn.ModuleList(nn.Linear(1200, 1200, bias=False) for _ in range(3))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0))
        sum(layer.weight.sum() * rank for layer in model).backward()
        overlap = optimizer._gradients._overlap
        started = overlap and len(overlap._guesses)
        optimizer.step()
        assert all((layer.weight.grad == 0.5).all() for layer in model)
        return started

    assert run_ranks(started_early, 2, hosts=hosts[:2]) == [3, 3]
    assert run_ranks(started_early, 2) == [None, None]


@both_modes
@on_ranks(2)
def test_edits_that_torch_does_not_track_count_too(rank, size, mode):
    use(mode)
    _overlap._CAUTIOUS_STEPS = 0
    param = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([param], 1))
    for edit, expected in ((lambda: param.grad.data.mul_(2), 3), (lambda: hvd.broadcast_(param.grad, 0), 1)):
        optimizer.zero_grad()
        (param * (rank + 1)).backward()
        edit()
        optimizer.step()
        assert param.grad == expected


@on_ranks(2)
def test_loading_into_the_original_reaches_the_wrapped_optimizer(rank, size):
    original = momentum(network())
    optimizer = hvd.DistributedOptimizer(original)
    original.load_state_dict(torch.optim.SGD(network().parameters(), lr=7).state_dict())
    assert optimizer.param_groups[0]["lr"] == 7
    assert len(set(optimizer._parameter_names.values())) == 6


@both_modes
@on_ranks(3)
def test_a_gradient_that_no_rank_has_stays_none(rank, size, mode):
    """Of four layers, all ranks use one, rank 1 another, and none the third. The last is frozen midway."""
    use(mode)

    def loss(model, rank, step):
        return sum(loss_of(model[i], rank, step) for i in ([3, 0, 1] if rank == 1 else [3, 0]))

    for options, combine in [
        ({}, torch.mean),
        ({"groups": 2, "gradient_predivide_factor": 4}, torch.mean),
        ({"compression": hvd.Compression.fp16}, torch.mean),
        ({"op": hvd.Sum}, torch.sum),
        ({"op": hvd.Min}, torch.amin),
        ({"op": hvd.Max}, torch.amax),
        ({"op": hvd.Product}, torch.prod),
    ]:
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(4, 1) for _ in range(4)).double()
        model, optimizer, reference, plain = twins(model=layers, **options)
        for step in range(3):
            for each in (model, reference):
                each[3].requires_grad_(step == 0)
            take_step(optimizer, loss(model, rank, step))
            used = [*reference[:2].parameters(), *(reference[3].parameters() if step == 0 else [])]
            found = [
                torch.autograd.grad(loss(reference, other, step), used, materialize_grads=True)
                for other in range(size)
            ]
            plain.zero_grad()
            for param, grads in zip(used, zip(*found, strict=True), strict=True):
                param.grad = combine(torch.stack(grads), 0)
            plain.step()
        assert_twins(model, reference, **({"atol": 2e-3, "rtol": 0} if "compression" in options else {}))
        assert [layer.weight.grad is None for layer in model] == [False, False, True, True]


@both_modes
@on_ranks(2)
def test_unused_parameters_beside_sparse_gradients_a_joined_rank_and_adasum(rank, size, mode):
    use(mode)
    for options in [{}, {"sparse_as_dense": True}, {"op": hvd.Min}, {"op": hvd.Adasum}]:
        tables = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.ones(2, 2), False, sparse=True) for _ in "ab"
        )
        idle = nn.Parameter(torch.ones(2))
        groups = [{"params": tables.parameters()}, {"params": [idle], "weight_decay": 0.5}]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(groups, 1), **options)
        take_step(optimizer, *(table(torch.tensor([0])).sum() for table in tables))
        if rank == 0:
            take_step(optimizer, tables[0](torch.tensor([1])).sum())
            assert (tables[1].weight.grad, idle.grad, idle.tolist()) == (None, None, [1, 1])
            assert tables[0].weight[:, 0].tolist() == [0, 0 if "op" in options else 0.5]
        hvd.join()


@both_modes
@on_ranks(2)
def test_parameters_are_reduced_however_they_enter_the_optimizer(rank, size, mode):
    use(mode)
    first, thawed, by_hand, added, appended, swapped = (nn.Parameter(torch.zeros(40)) for _ in range(6))
    original = torch.optim.SGD([first, thawed.requires_grad_(False), by_hand.requires_grad_(False)], 1)
    optimizer = hvd.DistributedOptimizer(original)

    def step(*params):
        optimizer.zero_grad()
        sum(param.requires_grad_().sum() * (1 + 4 * rank) for param in params).backward()
        thawed.requires_grad_(False)
        by_hand.grad = torch.full_like(by_hand, 2 * rank)
        optimizer.step()

    step(first, thawed)
    original.add_param_group({"params": [added]})
    step(added)
    optimizer.param_groups[0]["params"].append(appended)
    step(appended)
    optimizer.param_groups[0]["params"][0] = swapped
    step(first, swapped)
    found = [set(param.tolist()) for param in (first, thawed, added, appended, swapped, by_hand)]
    assert found == [{-3}] * 5 + [{-4}]


@both_modes
@on_ranks(2)
def test_a_pass_that_the_model_discards_does_not_count(rank, size, mode):
    use(mode)
    layers = [
        lambda: nn.GRU(4, 2),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)).eval(),
        lambda: nn.Linear(4, 2),
    ]
    for make, set_to_none, passes in itertools.product(layers, (True, False), (1, 2)):
        torch.manual_seed(0)
        model, optimizer, reference, plain = twins(model=make().double(), backward_passes_per_step=passes)

        def loss(model, rank, step):
            return loss_of(lambda rows: model(rows)[0], rank, step)

        for step in range(2):
            for _ in range(rank + 1):
                model.zero_grad(set_to_none)
                loss(model, rank, 99).backward()
            model.zero_grad(set_to_none)
            for i in range(passes):
                loss(model, rank, step + i).backward()
            optimizer.step()
            kept = itertools.product(range(size), range(passes))
            take_step(plain, sum(loss(reference, other, step + i) for other, i in kept) / size)
        assert_twins(model, reference)
        with pytest.raises(AssertionError, match="backward_passes_per_step"):
            take_step(optimizer, *(loss(model, rank, i) for i in range(passes + 1)))

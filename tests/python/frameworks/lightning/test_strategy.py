"""The strategy in a user's own Trainer."""

import lightning as L
import numpy as np
import pyarrow as pa
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import roundel
import roundel.lightning
import roundel.pytorch_lightning
from support.estimators import RATE, assert_same_weights, make_rows
from support.lit import QUIET, Line, Steps, as_batch, run_ranks, train_alone


def trainer(**arguments):
    return L.Trainer(**{"strategy": roundel.lightning.RoundelStrategy(), "max_epochs": 1} | QUIET | arguments)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = as_batch(rows)

    def __iter__(self):
        return ({"x": x, "y": y} for x, y in zip(*self.rows.values(), strict=True))


@pytest.mark.parametrize("split", [10, 0])
def test_streams_of_different_lengths_train_as_one_process_on_all_rows(split):
    rows = make_rows(30)
    shards = [rows[:split], rows[split:]]

    def work(rank, size):
        model = Line()
        with torch.no_grad():
            model.layer.bias += rank  # rank 0's weights are the start
        trainer(max_epochs=2, gradient_clip_val=1.5).fit(model, DataLoader(Stream(shards[rank]), 4))
        return model

    first, second = run_ranks(work)
    steps = [[i for shard in shards for i in shard.index[at : at + 4]] for at in range(0, 30 - split, 4)]
    assert_same_weights(first, train_alone(Line(), [as_batch(rows.loc[ids]) for ids in steps * 2], RATE, 1.5))
    assert_same_weights(first, second, rtol=0, atol=0)


def test_the_other_package_finds_it_by_name_and_shares_out_a_data_loader():
    class Old(Steps, pl.LightningModule):
        pass

    rows = make_rows(8)

    def work(rank, size):
        model, own = Old(), pl.Trainer(strategy="roundel", max_epochs=1, accumulate_grad_batches=2, **QUIET)
        own.fit(model, DataLoader(list(Stream(rows)), 2))
        assert isinstance(own.strategy, roundel.pytorch_lightning.RoundelStrategy)
        assert (own.global_rank, own.world_size, own.global_step) == (rank, size, 1)
        assert own.train_dataloader.batch_size == 2
        assert len(own.predict(model, DataLoader(torch.zeros(8, 3), 2))) == 2
        return model.layer

    for layer in run_ranks(work):
        assert_same_weights(layer, train_alone(Line(), [as_batch(rows)], RATE).layer)


def test_a_sparse_embedding_and_checkpoints_work_while_a_rank_has_no_rows_left(tmp_path):
    class Table(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.zeros(5, 1), freeze=False, sparse=True)

        def training_step(self, ids):
            return self.table(ids).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def work(rank, size):
        saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        batches = list(torch.tensor([[[0], [1]], [[2], [3], [4]]][rank]))
        trainer(callbacks=[saver], enable_checkpointing=True).fit(model := Table(), iter(batches))
        return model.table.weight.flatten().tolist()

    assert run_ranks(work) == [[-0.5, -0.5, -0.5, -0.5, -1]] * 2
    assert torch.load(tmp_path / "step=3.ckpt")["state_dict"]["table.weight"][4] == -1


@pytest.mark.parametrize("size", [1, 2, 3])
def test_logged_values_are_exact_and_the_same_everywhere(size):
    class Judge(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.mean, self.seen = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
            self.losses = []

        def validation_step(self, batch):
            losses = batch["loss"]
            self.log("loss", losses.mean())
            self.log("synced", losses.mean(), sync_dist=True, on_step=True, on_epoch=True)
            self.log("count", float(len(losses)), reduce_fx="sum")
            self.log("least", losses.min(), reduce_fx="min")
            if losses.max() == 10:
                self.log("rare", 7.0)
            self.mean(losses)
            self.seen.update(losses)
            self.log("stateful", self.mean)
            self.losses.append(losses)

        def on_validation_epoch_end(self):
            self.log("seen", float(len(self.seen.compute())))
            self.log("late", torch.cat(self.losses).mean())
            if self.trainer.is_global_zero:
                self.log("first", self.trainer.callback_metrics["loss"], rank_zero_only=True)

    def work(rank, size):
        shard = roundel.Shard(pa.table({"loss": [0.0, 0, 0, 0, 10]})[: 0 if rank else 5])
        loader = shard.loader(2, columns=["loss"])
        return trainer().validate(Judge(), loader, verbose=False)

    means = dict.fromkeys(["loss", "synced_epoch", "stateful", "late", "first"], 2)
    for (result,) in run_ranks(work, size):
        assert result == pytest.approx(means | {"count": 5, "seen": 5, "least": 0, "rare": 7})


def test_a_stand_in_counts_for_nothing():
    class Counter(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()

        def test_step(self, batch, batch_idx, dataloader_idx):
            self.total.update(batch)
            self.log("sum", batch.sum(), reduce_fx="sum")
            self.log("mean", batch.mean())

        def on_test_epoch_end(self):
            self.log("total", self.total.compute())

    def work(rank, size):
        loaders = [[[[1.0], [2.0, 3.0]], [[4.0]]], [[[6.0]], []]][rank]
        loaders = [DataLoader(list(map(torch.tensor, each)), None) for each in loaders]
        return trainer(use_distributed_sampler=False).test(Counter(), loaders, verbose=False)

    first = {"sum/dataloader_idx_0": 12, "mean/dataloader_idx_0": 3, "total": 16}
    second = {"sum/dataloader_idx_1": 4, "mean/dataloader_idx_1": 4, "total": 16}
    assert run_ranks(work) == [[first, second]] * 2


def test_ranks_stop_together_on_one_global_metric():
    class Split(Line):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.current_epoch * [-1.0, 3.0][self.global_rank])

        def on_train_epoch_end(self):
            self.log("late", self.current_epoch * [3.0, -1.0][self.global_rank])

    class Impatient(L.Callback):
        def on_train_batch_end(self, trainer, module, output, batch, index):
            trainer.should_stop = trainer.global_rank == 1 and trainer.global_step == 3

    def work(rank, size):
        stoppers = [L.pytorch.callbacks.EarlyStopping(name, patience=1) for name in ("val_loss", "late")]
        steps, batches = [], DataLoader(Stream(make_rows(8)), 4)
        for callback in (*stoppers, Impatient()):
            (own := trainer(max_epochs=9, callbacks=[callback])).fit(Split(), batches, batches)
            steps.append(own.global_step)
        return steps, [stopper.wait_count for stopper in stoppers]

    assert run_ranks(work) == [([4, 4, 3], [1, 1])] * 2


def test_manual_optimization_with_two_optimizers_and_a_scheduler():
    class Manual(Line):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(self.loss(batch))
                    self.clip_gradients(optimizer, 0.5, "norm")
                    optimizer.step()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD([each], lr=self.rate) for each in self.parameters()]
            return optimizers, [torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: 0.5**step)]

    rows = make_rows(10)

    def work(rank, size):
        model, mine = Manual(), [[rows[:5], rows[5:]], [rows[:2], rows[5:]], [rows[2:5]]][size - 1 + rank]
        model.rate = 0.2 / size
        own = trainer(strategy=roundel.lightning.RoundelStrategy(scale_lr=True))
        own.fit(model, iter([as_batch(part) for part in mine]))
        assert own.optimizers[1].param_groups[0]["lr"] == model.rate
        assert type(own.lr_scheduler_configs[0].scheduler) is torch.optim.lr_scheduler.LambdaLR
        return model

    (alone,) = run_ranks(work, 1)
    for model in run_ranks(work, 2):
        assert_same_weights(model, alone)


@pytest.mark.oldest
def test_a_rate_that_a_step_works_out_from_the_last_is_multiplied_once():
    def last_rate(change):
        class Decaying(Line):
            def training_step(self, batch):
                group = self.optimizers().param_groups[0]
                self.log("rate", group["lr"])
                group["lr"] = change(group["lr"])
                return self.loss(batch)

        own = trainer(strategy=roundel.lightning.RoundelStrategy(scale_lr=True))
        own.fit(Decaying(), iter([as_batch(make_rows(2))] * 3))
        return own.optimizers[0].param_groups[0]["lr"]

    changes = [
        lambda rate: np.maximum(rate / 2, 1e-5).item(),
        lambda rate: np.float64(0.5) * rate,
        lambda rate: max(rate / 2, 0.7 * RATE),
        lambda rate: round(rate**2, 12),
        lambda rate: 0.3,
    ]

    def work(rank, size):
        rates = list(map(last_rate, changes))
        with pytest.raises(ValueError, match="leave out float"):
            last_rate(lambda rate: float(rate / 2))
        return rates

    assert run_ranks(work) == [pytest.approx([each(each(each(RATE))) for each in changes])] * 2


def test_lbfgs_takes_the_same_turns_on_every_rank():
    class Searching(Line):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), line_search_fn="strong_wolfe")

    def work(rank, size):
        rows = make_rows(11)
        trainer().fit(model := Searching(), iter([as_batch(rows[3:] if rank else rows[:3])]))
        return model.layer.weight.flatten().tolist()

    first, second = run_ranks(work)
    assert first == second == pytest.approx([1, -2, 0.5], abs=1e-3)


def test_collectives_and_refusals():
    def work(rank, size):
        strategy = trainer().strategy
        mine = torch.tensor([rank + 1.0], requires_grad=True)
        strategy.all_gather(mine, sync_grads=True).sum().backward()
        assert mine.grad.item() == size
        assert not (gathered := strategy.all_gather(mine[0])).requires_grad
        assert gathered.tolist() == [1, 2]
        ops = ["mean", "SUM", torch.distributed.ReduceOp.MAX]
        assert [strategy.reduce(mine.detach(), reduce_op=op).item() for op in ops] == [1.5, 3, 2]
        assert [strategy.reduce_boolean_decision(rank == 0, all=each) for each in (True, False)] == [
            False,
            True,
        ]
        assert strategy.broadcast(rank, 1) == 1
        with pytest.raises(ValueError, match="reduce_op must be one of"):
            strategy.reduce(mine, reduce_op="median")
        with pytest.raises(ValueError, match=r"roundel\.torch\.SyncBatchNorm"):
            trainer(sync_batchnorm=True).fit(Line(), iter([]))

    run_ranks(work)


def test_scale_lr_multiplies_the_rate_of_a_group_that_is_added_later_once():
    class Thawing(L.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.first)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.first, optimizer, initial_denom_lr=10)

    class Sliding(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.last = (nn.Embedding.from_pretrained(torch.zeros(1, 1), False) for _ in "ab")

        def training_step(self, batch):
            return -(self.first.weight + self.last.weight).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.last.parameters(), lr=1)

    def work(rank, size):
        strategy, model = roundel.lightning.RoundelStrategy(scale_lr=True), Sliding()
        trainer(strategy=strategy, max_epochs=3, callbacks=[Thawing()]).fit(model, [torch.zeros(1)])
        return model.first.weight.item(), model.last.weight.item()

    assert run_ranks(work) == [pytest.approx((2 * 2 * 0.1, 3 * 2 * 1))] * 2


def test_batches_are_weighed_by_their_rows_whatever_comes_first_in_them():
    class Nested(Line):
        def training_step(self, batch):
            return self.loss(batch[1])

    rows = make_rows(8)

    def work(rank, size):
        own = as_batch([rows[:2], rows[2:]][rank])
        trainer().fit(model := Nested(), iter([(torch.empty(0), own)]))
        return model.layer

    for layer in run_ranks(work):
        assert_same_weights(layer, train_alone(Line(), [as_batch(rows)], RATE).layer)


def test_one_rank_may_skip_a_step():
    class Choosy(Line):
        def training_step(self, batch):
            return self.loss(batch) if self.global_rank == 0 else None

    rows = make_rows(8)

    def work(rank, size):
        trainer().fit(model := Choosy(), iter([as_batch(rows[4 * rank : 4 * rank + 4])]))
        return model.layer

    for layer in run_ranks(work):
        assert_same_weights(layer, train_alone(Line(), [as_batch(rows[:4])], RATE / 2).layer)

"""Things that train in Lightning. Each case makes a module, and the arguments of its `Trainer`."""

import collections
import functools
import sys
import types

import cloudpickle
import lightning as L
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn, optim
from torch.nn.functional import mse_loss

from support import torch_cases
from support.torch_cases import keywords, mlp

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as the classes of a main program go

CASES = {}
FOR_ONE_WORKER = set()
NOT_RESUMED = set()  # they count the epochs that a fit is given, or have state that no checkpoint holds


def add(name, make, one_worker=False, resumes=True):
    CASES[name] = make
    FOR_ONE_WORKER.update([name] if one_worker else [])
    NOT_RESUMED.update([] if resumes else [name])


def case(kind=None, **options):
    if kind is None:
        return functools.partial(case, **options)
    add(kind.__name__, lambda: (kind(), {}), **options)
    return kind


def make(name):
    torch.manual_seed(0)
    return CASES[name]()


class Net(L.LightningModule):
    def __init__(self, model=None, optimizer=None, lr_scheduler=None, loss=mse_loss):
        super().__init__()
        self.net, self.criterion, self.lr = mlp() if model is None else model, loss, 0.05
        self.given = optimizer and {"optimizer": optimizer}
        if lr_scheduler:
            self.given["lr_scheduler"] = {"scheduler": lr_scheduler, "monitor": "loss"}

    def forward(self, x):
        return self.net(x.float())

    def loss(self, batch):
        return self.criterion(self(batch["x"]), batch["y"].float().view(-1, 1))

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch["y"]))
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), batch_size=len(batch["y"]))

    def configure_optimizers(self):
        return self.given or optim.SGD(
            [w for w in self.parameters() if w.requires_grad], self.lr, momentum=0.5
        )


# What torch has


def _of_torch(name):
    return Net(**keywords(name)), {}


for _name in (
    *("Adam", "LBFGS", "SparseAdam", "a wrapper with a closure", "hooks on the optimizer"),
    *("ReduceLROnPlateau", "SequentialLR", "LambdaLR with an object", "a scheduler that holds another"),
    *("lazy", "a part in eval mode", "an unused layer", "an expert that one row uses", "extra state"),
    *("tied memory", "a hook that clips a gradient", "a forward hook", "weight_norm", "pruned"),
    *("a loss with a parameter", "Dropout", "a loss that draws"),
):
    add(_name, functools.partial(_of_torch, _name), one_worker=_name in torch_cases.FOR_ONE_WORKER)


# The Trainer's arguments

for _name, _arguments in {
    "accumulation": {"accumulate_grad_batches": 2},
    "clipping": {"gradient_clip_val": 0.1},
    "clipping by value": {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
    "some batches": {"limit_train_batches": 2},
    "overfitting": {"overfit_batches": 2},
    "validation within epochs": {"val_check_interval": 2, "num_sanity_val_steps": 1},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
    "anomaly detection": {"detect_anomaly": True},
}.items():
    add(_name, lambda arguments=_arguments: (Net(), dict(arguments)))
add("max_steps", lambda: (Net(), {"max_steps": 5}), resumes=False)
add("bf16", lambda: (Net(), {"precision": "bf16-mixed"}), one_worker=True)
add("a compiled part", lambda: (Net(torch.compile(mlp(), backend="eager")), {}))


class Silent(Net):
    """torch cannot compile Lightning's `log`."""

    def training_step(self, batch, index):
        return self.loss(batch)

    validation_step = training_step


add("torch.compile", lambda: (torch.compile(Silent(), backend="eager"), {}))


# Lightning's callbacks


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer, initial_denom_lr=2)


def _with_backbone():
    module = Net()
    module.backbone = module.net[0]
    return module, {"callbacks": [callbacks.BackboneFinetuning(1, verbose=False)]}


def _pruning(**options):
    return callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2, **options)


def _logging(callback):
    return Net(), {"callbacks": [callback], "logger": True, "log_every_n_steps": 1}


def _called_back(callback, module=Net):
    return module(), {"callbacks": [callback()]}


def _averaging():
    return callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2, annealing_epochs=2, device=None)


def _with_batch_norm():
    return Net(mlp(nn.BatchNorm1d(4)))


def _halving(trainer, module):
    module.net[0].bias.data.mul_(0.5)


for _name, _callback in {
    "BaseFinetuning": Thawing,
    "EarlyStopping": lambda: callbacks.EarlyStopping("val_loss", min_delta=10, patience=2),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({1: 2, 3: 3}),
    "LambdaCallback": lambda: callbacks.LambdaCallback(on_train_epoch_end=_halving),
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint(monitor="loss", mode="max"),
    "ModelCheckpoint without a monitor": lambda: callbacks.ModelCheckpoint(every_n_epochs=3),
    "ModelPruning with masks": lambda: _pruning(
        make_pruning_permanent=False, use_lottery_ticket_hypothesis=False
    ),
    "ModelSummary": callbacks.ModelSummary,
    "TQDMProgressBar": callbacks.TQDMProgressBar,
    "Timer": lambda: callbacks.Timer("00:01:00:00"),
}.items():
    add(_name, functools.partial(_called_back, _callback))
add("SpikeDetection", lambda: _called_back(callbacks.SpikeDetection), resumes=False)  # nor in Lightning
add("BackboneFinetuning", _with_backbone)
add("LearningRateMonitor", lambda: _logging(callbacks.LearningRateMonitor()))
add("DeviceStatsMonitor", lambda: _logging(callbacks.DeviceStatsMonitor(cpu_stats=False)))
if not L.__version__.startswith("2.4."):  # there it fails by itself on a short last batch
    add("ThroughputMonitor", lambda: _logging(callbacks.ThroughputMonitor(lambda batch: len(batch["y"]))))
add("ModelPruning", lambda: _called_back(_pruning), resumes=False)
add("StochasticWeightAveraging", lambda: _called_back(_averaging), resumes=False)
add("averaging with batch norm", lambda: _called_back(_averaging, _with_batch_norm), True, resumes=False)
add(
    "LearningRateFinder",
    lambda: _called_back(lambda: callbacks.LearningRateFinder(1e-3, 0.1, 20, early_stop_threshold=None)),
)
if hasattr(callbacks, "EMAWeightAveraging"):
    add("EMAWeightAveraging", lambda: _called_back(lambda: callbacks.EMAWeightAveraging(decay=0.5)))


class Remembering(L.Callback):
    """Its state is not plain."""

    def __init__(self):
        self.past = types.SimpleNamespace(norms=collections.deque(maxlen=3), draws=np.random.default_rng(0))

    def on_train_epoch_end(self, trainer, module):
        self.past.norms.append(module.net[0].weight.norm().item())
        module.net[2].bias.data += np.mean(self.past.norms) * self.past.draws.random() / 10

    def state_dict(self):
        return {"past": self.past}

    def load_state_dict(self, state):
        self.past = state["past"]


add("a callback with objects", lambda: _called_back(Remembering))


# Hooks


@case
class BuiltInSetup(Net):
    def __init__(self):
        super().__init__(nn.Identity())

    def setup(self, stage):
        self.net = mlp()


@case
class BuiltInConfigureModel(Net):
    def configure_model(self):
        self.net.append(nn.Linear(1, 1))


@case
class BatchHooks(Net):
    def on_before_batch_transfer(self, batch, loader):
        return batch | {"x": batch["x"] * 2}

    def transfer_batch_to_device(self, batch, device, loader):
        return batch | {"y": batch["y"] + 1}

    def on_after_batch_transfer(self, batch, loader):
        return batch | {"x": batch["x"].sin()}


@case
class GradientHooks(Net):
    def backward(self, loss):
        (2 * loss).backward()

    def on_after_backward(self):
        self.net[0].weight.grad.clamp_(-0.1, 0.1)

    def on_before_optimizer_step(self, optimizer):
        self.net[2].weight.grad.sign_()

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 1.0)


@case
class OptimizerHooks(Net):
    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 + self.global_step % 4)
        optimizer.step(closure)

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)

    def on_before_zero_grad(self, optimizer):
        self.net[2].bias.data.mul_(0.9)


@case
class SchedulerHook(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            {"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        ]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(), scheduler.step()


@case
class ShortEpochs(Net):
    def on_train_batch_start(self, batch, index):
        return -1 if index == 2 else None


@case
class SkippedSteps(Net):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        return None if index == 1 else {"loss": loss, "extra": index}


@case
class Annealing(Net):
    heat = 1.0

    def on_train_epoch_end(self):
        self.heat *= 0.5

    def loss(self, batch):
        return super().loss(batch) * self.heat


@case
class OwnCheckpointEntry(Net):
    def __init__(self):
        super().__init__()
        self.seen = np.ones(2)

    def on_train_epoch_end(self):
        self.seen += 1
        self.net[2].bias.data += self.seen[0] / 10

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


@case
class LastHooks(Net):
    def on_train_end(self):
        self.net[2].weight.data.mul_(2)

    def on_fit_end(self):
        self.net[2].bias = nn.Parameter(self.net[2].bias.detach() + 1)


@case
class OwnCallbacks(Net):
    def configure_callbacks(self):
        return [callbacks.LambdaCallback(on_train_epoch_start=_halving)]


@case
class WithMetric(Net):
    def __init__(self):
        super().__init__()
        self.fit = torchmetrics.PearsonCorrCoef()

    def validation_step(self, batch, index):
        self.fit.update(self(batch["x"]).flatten(), batch["y"].float())
        self.log("correlation", self.fit)


@case
class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return optim.Adam(self.net[0].parameters(), 0.01), optim.SGD(self.net[2].parameters(), 0.05)


@case
class TakesTheIterator(Net):
    def training_step(self, dataloader_iter):
        batch, index, _ = next(dataloader_iter)
        return super().training_step(batch, index)

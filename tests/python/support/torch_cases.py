"""Things that train in plain torch. Each case makes an estimator's keywords, for three features."""

import copy
import functools
import random
import sys

import cloudpickle
import numpy as np
import torch
from torch import nn, optim
from torch.nn.functional import linear, mse_loss
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import lr_scheduler as schedulers
from torch.utils.checkpoint import checkpoint

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as the classes of a main program go

CASES = {}
FOR_ONE_WORKER = set()  # they draw numbers, or take statistics of a batch, which differ by worker
NOT_RESUMED = set()  # their state is in a closure or a new layer, which no checkpoint holds


def add(name, make, one_worker=False, resumes=True):
    CASES[name] = make
    FOR_ONE_WORKER.update([name] if one_worker else [])
    NOT_RESUMED.update([] if resumes else [name])


def case(make=None, **options):
    if make is None:
        return functools.partial(case, **options)
    return add(make.__name__.replace("_", " "), make, **options)


def keywords(name):
    torch.manual_seed(0)
    made = CASES[name]()
    made = {"model": made} if isinstance(made, nn.Module) else made
    if "optimizer" not in made:
        made["optimizer"] = sgd(made["model"].parameters())
    return {"loss": mse_loss} | made


def sgd(weights):
    return optim.SGD(weights, lr=0.05, momentum=0.5, weight_decay=0.1)


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *(middle or [nn.Tanh()]), nn.Linear(4, 1))


class Wired(nn.Module):
    """Its forward is `function(self, x)`, and its members are the keywords."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def around(layer, call):
    """Return a model in which `call(layer, hidden)` maps four values to four."""
    return mlp(Wired(lambda self, x: call(self.layer, x).reshape(-1, 4), layer=layer))


def ids_of(x):
    return (x.abs() * 3).long().clamp(max=5)


def with_table(table):
    return Wired(lambda self, x: self.table(ids_of(x)).reshape(len(x), -1).sum(1, True), table=table)


# Optimizers


def _optimized(kind, **options):
    model = mlp()
    weights = [each for each in model.parameters() if each.ndim == 2 or kind.__name__ != "Muon"]
    return {"model": model, "optimizer": kind(weights, **options)}


for _name, _kind in vars(optim).items():
    if isinstance(_kind, type) and _name not in ("Optimizer", "SparseAdam", "LBFGS"):
        add(_name, functools.partial(_optimized, _kind, lr=0.01))
add("LBFGS", lambda: _optimized(optim.LBFGS, lr=0.1, max_iter=2))
add("a line search", lambda: _optimized(optim.LBFGS, max_iter=1, max_eval=5, line_search_fn="strong_wolfe"))
add("fused", lambda: _optimized(optim.AdamW, lr=0.01, fused=True))
add("foreach", lambda: _optimized(optim.Adam, lr=0.01, foreach=True, amsgrad=True))
add("a rate in a tensor", lambda: _optimized(optim.Adam, lr=torch.tensor(0.01)))
add("maximize", lambda: _optimized(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, maximize=True))


@case
def SparseAdam():
    model = with_table(nn.Embedding(9, 2, sparse=True))
    return {"model": model, "optimizer": optim.SparseAdam(list(model.parameters()), lr=0.1)}


@case
def named_groups():
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.2, "name": "body"}, {"params": [model[2].bias]}]
    return {"model": model, "optimizer": optim.Adam(groups, lr=0.01)}


@case
def an_optimizer_with_a_past():
    made = _optimized(optim.Adam, lr=0.01)
    made["model"](torch.ones(2, 3)).sum().backward()
    made["optimizer"].step()
    return made


@case
def hooks_on_the_optimizer():
    made = _optimized(optim.SGD, lr=0.1)
    weights = list(made["model"].parameters())
    made["optimizer"].register_step_pre_hook(lambda *_: (nn.utils.clip_grad_norm_(weights, 0.5), None)[1])
    made["optimizer"].register_step_post_hook(lambda *_: weights[0].data.clamp_(-0.4, 0.4))
    return made


class Lookahead(optim.Optimizer):
    """It never calls `Optimizer.__init__`, and has state of its own beside the inner one's."""

    def __init__(self, inner):
        self.inner, self.steps = inner, 0
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults
        self.slow = {each: each.detach().clone() for group in self.param_groups for each in group["params"]}

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step(closure)
        self.steps += 1
        for weight, slow in self.slow.items() if self.steps % 3 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)


class Sharpness(optim.Optimizer):
    """It makes its inner optimizer itself, and evaluates the loss twice."""

    def __init__(self, weights, radius):
        super().__init__(weights, {"radius": radius})
        self.inner = sgd(self.param_groups)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure):
        closure()
        moves = {each: each.grad * group["radius"] for group in self.param_groups for each in group["params"]}
        for weight, move in moves.items():
            weight += move
        closure()
        for weight, move in moves.items():
            weight -= move
        self.inner.step()


@case
def a_wrapper_with_a_scheduler_inside():
    model = mlp()
    inner = optim.Adam(model.parameters(), lr=0.05)
    return {"model": model, "lr_scheduler": schedulers.StepLR(inner, 1, 0.5), "optimizer": Lookahead(inner)}


add("a wrapper with a closure", lambda: _optimized(Sharpness, radius=0.1))


# Schedulers


class WarmUp(schedulers.LRScheduler):
    def __init__(self, optimizer):
        self.later = schedulers.StepLR(optimizer, 2, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 1:
            return [rate / 2 for rate in self.base_lrs]
        self.later.step()
        return self.later.get_last_lr()


class Decay:
    def __init__(self):
        self.factor = 1.0

    def __call__(self, epoch):
        self.factor *= 0.7
        return self.factor


def _phases(optimizer):
    return [schedulers.LinearLR(optimizer, total_iters=2), schedulers.ExponentialLR(optimizer, 0.5)]


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda epoch: 1 / (1 + epoch)),
    "LambdaLR with an object": lambda o: schedulers.LambdaLR(o, Decay()),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.8),
    "StepLR": lambda o: schedulers.StepLR(o, 3),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=3),
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.5),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, power=2),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 5, 0.01),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 1, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=8),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1, threshold=0.9),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, _phases(o), [3]),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(_phases(o)),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.01, 3),
    "a scheduler that holds another": WarmUp,
}


def _scheduled(make):
    model = mlp()
    optimizer = sgd(model.parameters())
    return {"model": model, "optimizer": optimizer, "lr_scheduler": make(optimizer)}


for _name, _make in SCHEDULERS.items():
    add(_name, functools.partial(_scheduled, _make))


# Layers

add("Conv1d", lambda: around(nn.Conv1d(2, 2, 3, padding=1), lambda f, x: f(x.view(-1, 2, 2))))
add("ConvTranspose2d", lambda: around(nn.ConvTranspose2d(4, 1, 2), lambda f, x: f(x.view(-1, 4, 1, 1))))
add("LSTM", lambda: around(nn.LSTM(2, 2, 2, batch_first=True), lambda f, x: f(x.view(-1, 2, 2))[0]))
add("GRUCell", lambda: mlp(nn.GRUCell(4, 4)))
add("Bilinear", lambda: around(nn.Bilinear(4, 4, 4), lambda f, x: f(x, x)))
add("norms", lambda: mlp(nn.LayerNorm(4), nn.PReLU(), nn.GroupNorm(1, 4), nn.RMSNorm(4)))
add("BatchNorm1d", lambda: mlp(nn.BatchNorm1d(4, momentum=None)), one_worker=True)
add("Dropout", lambda: mlp(nn.Dropout(0.3), nn.RReLU()), one_worker=True)
add("Embedding", lambda: with_table(nn.Embedding(9, 2, padding_idx=0)))
add("max_norm", lambda: with_table(nn.Embedding(9, 2, max_norm=0.5)))
add("EmbeddingBag", lambda: with_table(nn.EmbeddingBag(9, 2)))
add("lazy", lambda: nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(1)))
add("a part in eval mode", lambda: mlp(nn.BatchNorm1d(4).eval(), nn.Dropout().eval()))
add("a root in eval mode", lambda: mlp(nn.BatchNorm1d(4)).eval(), one_worker=True)
add("a frozen layer", lambda: mlp(nn.Linear(4, 4).requires_grad_(False)))
add("an unused layer", lambda: around(nn.Linear(4, 4), lambda _, x: x))
add("a layer used twice", lambda: mlp(*[nn.Linear(4, 4)] * 2))
add("recomputed", lambda: around(nn.Linear(4, 4), lambda f, x: checkpoint(f, x, use_reentrant=False)))
add("TorchScript", lambda: torch.jit.script(mlp()))
add("a traced part", lambda: mlp(torch.jit.trace(nn.Linear(4, 4), torch.ones(1, 4))))
add("an fx graph", lambda: torch.fx.symbolic_trace(mlp()))


@case
def a_layer_recomputed_twice():
    again = functools.partial(checkpoint, use_reentrant=True)
    return around(nn.Linear(4, 4), lambda f, x: again(f, again(f, x)) if x.requires_grad else f(f(x)))


@case
def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True, norm_first=True)
    return around(layer, lambda f, x: f(torch.stack([x, x.cos()], 1))[:, 0])


@case
def an_expert_that_one_row_uses():
    def route(self, x):
        out, chosen = self.common(x), (x[:, 0] == -1).nonzero().flatten()
        return out.index_add(0, chosen, self.expert(x[chosen])) if len(chosen) else out

    return Wired(route, common=nn.Linear(3, 1), expert=nn.Linear(3, 1))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


add("an autograd function", lambda: around(None, lambda _, x: Reversal.apply(x)))


class Adapted(nn.Linear):
    """A low-rank adapter that is merged into the frozen weight in eval mode."""

    def __init__(self):
        super().__init__(4, 4)
        self.weight.requires_grad, self.merged = False, False
        self.down, self.up = nn.Parameter(torch.randn(1, 4)), nn.Parameter(torch.zeros(4, 1))

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.up.data @ self.down.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


add("an adapter", lambda: mlp(Adapted()))


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) / (1 + self.calls)


add("extra state", lambda: mlp(Counting(4, 4)))


# Tensors


def _typed(dtype):
    def call(layer, x):
        return linear(x.to(dtype), layer.weight, layer.bias).abs().float()

    return around(nn.Linear(4, 4, dtype=dtype), call)


add("float64", lambda: _typed(torch.float64))
add("complex", lambda: _typed(torch.complex64))
add("bfloat16", lambda: _typed(torch.bfloat16), one_worker=True)


@case
def tied_weights():
    model = mlp(nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[1].weight
    return model


@case
def tied_memory():
    model = mlp(nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight.data = model[1].weight.data.t()
    return model


@case
def views_of_one_vector():
    model = mlp()
    nn.utils.vector_to_parameters(torch.randn(21) / 2, model.parameters())
    return model


@case
def a_view_that_was_taken_once():
    layer = nn.Linear(4, 4)
    layer.turned = layer.weight.t()
    return around(layer, lambda f, x: f(x) @ f.turned)


@case
def odd_tensors():
    layer = nn.Module()
    layer.scalar, layer.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0))
    layer.register_buffer("sparse", torch.eye(4).to_sparse())
    layer.register_buffer("cache", torch.arange(4.0), persistent=False)
    layer.register_buffer("mask", torch.tensor([True, False, True, True]))
    layer.register_buffer("absent", None)
    layer.spread = torch.ones(1).expand(4)
    return around(
        layer, lambda f, x: (f.sparse @ x.T).T * f.scalar * f.mask * f.spread + f.cache + f.empty.sum()
    )


class Tagged(nn.Parameter):
    pass


@case
def a_subclass_of_parameter():
    layer = nn.Linear(4, 4)
    layer.weight = Tagged(layer.weight.data)
    layer.weight.factor = 3
    return around(layer, lambda f, x: f(x) * (f.weight.factor if type(f.weight) is Tagged else 0))


# Hooks and parametrizations


def _changed(change):
    model = mlp(nn.Linear(4, 4))
    change(model[1])
    return model


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def _halve(weight):
    weight.grad.mul_(0.5)


for _name, _change in {
    "a hook that clips a gradient": lambda f: f.weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02)),
    "a hook after accumulation": lambda f: f.bias.register_post_accumulate_grad_hook(_halve),
    "a forward hook": lambda f: f.register_forward_hook(lambda _, __, out: out * f.bias.sum()),
    "a forward pre-hook": lambda f: f.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "a backward hook": lambda f: f.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,)),
    "a hook on loading": lambda f: f.register_load_state_dict_pre_hook(lambda *_: None),
    "a replaced forward": lambda f: setattr(f, "forward", lambda x: linear(x, f.weight.exp(), f.bias)),
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "the old weight_norm": nn.utils.weight_norm,
    "the old spectral_norm": nn.utils.spectral_norm,
    "a parametrization": lambda f: parametrize.register_parametrization(f, "weight", Symmetric()),
    "pruned": lambda f: prune.l1_unstructured(f, "weight", 0.5),
}.items():
    add(_name, functools.partial(_changed, _change))


def _doubling(graph, _):
    """A compiler whose work shows in the result."""
    return lambda *inputs: [each * 2 for each in graph(*inputs)]


add("torch.compile", lambda: torch.compile(mlp(), backend="eager"))
add(
    "a compiled function",
    lambda: _changed(lambda f: setattr(f, "forward", torch.compile(torch.sin, backend="eager"))),
)


@case
def a_module_compiled_in_place():
    layer = Wired(lambda self, x: x * self.scale, scale=nn.Parameter(torch.ones(4)))
    layer.compile(backend=_doubling)
    return mlp(layer)


# Losses


class Uncertain(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.zeros(()))

    def forward(self, output, label):
        return mse_loss(output, label) / self.spread.exp() + self.spread


class Anchored:
    def __init__(self, model):
        self.model, self.start = model, copy.deepcopy(model)

    def __call__(self, output, label):
        pairs = zip(self.model.parameters(), self.start.parameters(), strict=True)
        return mse_loss(output, label) + sum((now - then).square().sum() for now, then in pairs)


@case
def a_loss_with_a_parameter():
    model, loss = mlp(), Uncertain()
    return {"model": model, "loss": loss, "optimizer": sgd([*model.parameters(), *loss.parameters()])}


@case
def a_loss_that_holds_the_model():
    model = mlp()
    return {"model": model, "loss": Anchored(model)}


@case
def a_loss_on_what_a_hook_saw():
    model, seen = mlp(), {}
    model[1].register_forward_hook(lambda _, __, out: seen.update(hidden=out))
    return {"model": model, "loss": lambda out, label: mse_loss(out, label) + seen["hidden"].abs().mean()}


@case(one_worker=True)
def a_loss_that_draws():
    def loss(output, label):
        return mse_loss(output, label + torch.rand(()) + np.random.rand() + random.random())

    return {"model": mlp(), "loss": loss}


# Models that change as they train


def _called_back(change, model=None):
    return {"model": model or mlp(), "callbacks": [lambda model, _: change(model)]}


def _prune_once(model):
    if not prune.is_pruned(model):
        prune.l1_unstructured(model[0], "weight", 0.5)


def _add_a_buffer(model):
    if not hasattr(model, "first"):
        model.register_buffer("first", model[0].weight.detach().clone())


def _replace_the_bias(model):
    model[2].bias = nn.Parameter(model[2].bias.detach() + 1)


def _parametrize_once(model):
    if not parametrize.is_parametrized(model[0]):
        parametrizations.weight_norm(model[0])


add("pruned by a callback", lambda: _called_back(_prune_once))
add("a buffer from a callback", lambda: _called_back(_add_a_buffer))
add("a weight replaced by a callback", lambda: _called_back(_replace_the_bias), resumes=False)
add("parametrized by a callback", lambda: _called_back(_parametrize_once), resumes=False)
add("a callback that freezes a part", lambda: _called_back(lambda model: model[0].requires_grad_(False)))


@case
def a_part_thawed_into_a_new_group():
    model = mlp()
    optimizer = sgd(model[2].parameters())
    model[0].requires_grad_(False)

    def thaw(model, entry):
        if len(optimizer.param_groups) == 1:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.02})

    return {"model": model, "optimizer": optimizer, "callbacks": [thaw]}


@case(resumes=False)
def a_layer_added_by_a_callback():
    model = mlp()
    optimizer = sgd(model.parameters())

    def grow(model, entry):
        model.append(layer := nn.Linear(1, 1))
        nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
        optimizer.add_param_group({"params": layer.parameters()})

    return {"model": model, "optimizer": optimizer, "callbacks": [grow]}

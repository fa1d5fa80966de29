"""The gradients of the collectives. Each is itself a collective, and can be differentiated again."""

from collections.abc import Sequence
from typing import Any

import torch

from roundel._comm import session
from roundel._comm.calls import Call, Kind, Outcome, adapter_of, run
from roundel._comm.ops import Average, Max, Min, Product, Sum
from roundel._comm.process_sets import native_of
from roundel.torch._compiling import uncompiled

Tensors = Sequence[torch.Tensor]


def run_recorded(call: Call) -> Outcome:
    splits: list[int] = []
    return Outcome(list(_Collective.apply(call, splits, *call.tensors)), splits)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, splits: list[int], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs, splits[:] = run(call._replace(tensors=tensors))
        ctx.call = call._replace(tensors=(), name=call.name and f"{call.name}.gradient")
        ctx.splits = splits
        ctx.shapes = [tensor.shape for tensor in tensors]
        if call.op in (Min, Max, Product):
            ctx.save_for_backward(*tensors)
        return tuple(outputs)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Whole numbers in a group have no gradient.
        wanted = [i for i, grad in enumerate(grads) if grad is not None and _is_continuous(grad)]
        found = _GRADIENTS[ctx.call.kind](ctx, wanted, [grads[i] for i in wanted])
        by_position = dict(zip(wanted, found, strict=True))
        return None, None, *(by_position.get(i) for i in range(len(grads)))


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _collect(like: Call, kind: int, tensors: Tensors, **fields: Any) -> list[torch.Tensor]:
    call = Call(kind, tensors, like.name, like.process_set, **fields)
    return adapter_of(tensors).run_differentiably(call).tensors


def _allreduce(ctx: Any, wanted: list[int], grads: Tensors) -> Tensors:
    call: Call = ctx.call
    if call.op not in (Min, Max, Product):
        return _collect(
            call, Kind.ALLREDUCE, grads, op=call.op, prescale=call.prescale, postscale=call.postscale
        )
    totals = _collect(call, Kind.ALLREDUCE, grads, op=Sum, postscale=call.prescale * call.postscale)
    slope = _product_slope if call.op == Product else _extreme_slope
    inputs = ctx.saved_tensors
    return [total * slope(call, inputs[i] * call.prescale) for i, total in zip(wanted, totals, strict=True)]


def _extreme_slope(call: Call, values: torch.Tensor) -> torch.Tensor:
    """Ranks that tie share the gradient equally, as elements do in `torch.amax`."""
    values = values.detach()
    wins = values == _collect(call, Kind.ALLREDUCE, [values], op=call.op)[0]
    return wins.to(values.dtype) / _collect(call, Kind.ALLREDUCE, [wins.int()], op=Sum)[0]


def _product_slope(call: Call, values: torch.Tensor) -> torch.Tensor:
    """The product of the other ranks' values, found without dividing by zero."""
    is_zero = values == 0
    nonzero = torch.where(is_zero, torch.ones_like(values), values)
    product = _collect(call, Kind.ALLREDUCE, [nonzero], op=Product)[0]
    zeros_elsewhere = _collect(call, Kind.ALLREDUCE, [is_zero.int()], op=Sum)[0] - is_zero.int()
    return torch.where(zeros_elsewhere == 0, product / nonzero, torch.zeros_like(values)).conj()


def _allgather(ctx: Any, wanted: list[int], grads: Tensors) -> Tensors:
    native = native_of(ctx.call.process_set)
    size = len(native.ranks)
    means = _collect(ctx.call, Kind.ALLREDUCE, grads, op=Average)
    return [
        mean.narrow(0, sum(ctx.splits[i * size : i * size + native.index]), ctx.shapes[i][0])
        for i, mean in zip(wanted, means, strict=True)
    ]


def _broadcast(ctx: Any, wanted: list[int], grads: Tensors) -> Tensors:
    means = _collect(ctx.call, Kind.ALLREDUCE, grads, op=Average)
    # The other ranks' zeros stay in the graph, so that all take part in a second derivative.
    is_root = torch.tensor(session.rank() == ctx.call.root, device=grads[0].device)
    return [torch.where(is_root, mean, 0) for mean in means]


def _alltoall(ctx: Any, wanted: list[int], grads: Tensors) -> Tensors:
    (returned,) = _collect(ctx.call, Kind.ALLTOALL, grads, splits=ctx.splits)
    unsent = ctx.shapes[0][0] - len(returned)
    return [torch.cat([returned, returned.new_zeros(unsent, *returned.shape[1:])]) if unsent else returned]


def _reducescatter(ctx: Any, wanted: list[int], grads: Tensors) -> Tensors:
    call: Call = ctx.call
    size = len(native_of(call.process_set).ranks)
    factor = call.prescale * call.postscale * (size if call.op == Sum else 1)
    return [gathered * factor for gathered in _collect(call, Kind.ALLGATHER, grads)]


_GRADIENTS = {
    Kind.ALLREDUCE: _allreduce,
    Kind.ALLGATHER: _allgather,
    Kind.BROADCAST: _broadcast,
    Kind.ALLTOALL: _alltoall,
    Kind.REDUCESCATTER: _reducescatter,
}
